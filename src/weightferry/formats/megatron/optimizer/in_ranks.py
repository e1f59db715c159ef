"""Optimizer state in `mp_rank_*` folders, whose files list the parameters in the model's order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from weightferry.containers.torch_file import TorchFile
from weightferry.errors import DamagedError, RefusedError
from weightferry.findings import Findings
from weightferry.formats.masters import check_of
from weightferry.formats.megatron.optimizer import buffers, hyperparameters
from weightferry.formats.megatron.optimizer.places import Parameter, Place, locate
from weightferry.formats.megatron.optimizer.stored import (
    NoFitError,
    Slots,
    StoredState,
    as_slots,
    rounds_to,
)
from weightferry.formats.megatron.rank_reader import OPTIMIZER_FILE, Ranks
from weightferry.mapping.settings import Values
from weightferry.model import Model
from weightferry.model.training import SLOTS, Slot
from weightferry.state_dict import Shard, StateDict
from weightferry.storage import Location
from weightferry.tensors import DType, Tensor


class StateInRanks(StoredState):
    """The distributed optimizer has a file of flat buffers. The plain one numbers its state."""

    def __init__(
        self, weights: StateDict, folder: Location, first: TorchFile, ranks: Ranks
    ) -> None:
        super().__init__(weights, folder)
        self._first, self._ranks = first, ranks
        self._places: dict[object, dict[str, Place]] = {}

    @property
    def common(self) -> Values:
        return dict(self._first.content)

    def groups(self) -> list[Values]:
        return hyperparameters.groups_in(self.common["optimizer"], self._first)

    def slots(self, model: Model | None, findings: Findings) -> dict[Slot, StateDict]:
        self.require_exact_weights()
        # Of the copies of a shard, the weights have the first. That rank also saves the state.
        used = {id(shard.tensor) for shards in self.weights.shards.values() for shard in shards}
        found: dict[int, Slots] = {}
        for (_, stage, _), chunks in self._ranks.items():
            by_kind: dict[bool, list[Parameter]] = {False: [], True: []}
            every = []
            for number, chunk in enumerate(chunks):
                for name, (shard, key) in chunk.items():
                    label = f"{key} of model{number}" if len(chunks) > 1 else key
                    every.append(Parameter(label, shard.tensor))
                    by_kind[name.in_experts].append(every[-1])
            if not (wanted := [each for each in every if id(each.weight) in used]):
                continue
            file = next(entry.shard.file for chunk in chunks for entry in chunk.values())
            assert isinstance(file, Location)
            try:
                state = self._of_rank(file, stage, every, by_kind, used)
            except NoFitError as error:
                raise RefusedError(
                    f"{file.parent}: the optimizer state cannot be mapped to parameters: {error}."
                ) from None
            for label, weight in wanted:
                if slots := state.get(label):
                    found[id(weight)] = {s: t.reshape(weight.shape) for s, t in slots.items()}
                    if master := found[id(weight)].get("master"):
                        findings.checks.append(check_of(master, weight, label, file.parent))
        return self._by_name(found)

    def _by_name(self, found: dict[int, Slots]) -> dict[Slot, StateDict]:
        states = {slot: StateDict(where=self.folder) for slot in SLOTS}
        for name, shards in self.weights.shards.items():
            by_rank = [found.get(id(shard.tensor), {}) for shard in shards]
            if any(slots.keys() != by_rank[0].keys() for slots in by_rank):
                raise DamagedError(self.folder, f"only some ranks have optimizer state for {name}")
            for slot in by_rank[0]:
                pairs = zip(by_rank, shards, strict=True)
                states[slot].shards[name] = [Shard(slots[slot], s.file) for slots, s in pairs]
        return states

    def _of_rank(
        self,
        file: Location,
        stage: int,
        every: list[Parameter],
        by_kind: dict[bool, list[Parameter]],
        used: set[int],
    ) -> dict[str, Slots]:
        """`by_kind` has `every` parameter under whether it belongs to an expert."""
        saved = hyperparameters.chained(self.common["optimizer"])
        if any("state" in optimizer.get("optimizer", optimizer) for optimizer in saved):
            return _numbered(TorchFile.open(file), every, by_kind)
        if not (file.parent / OPTIMIZER_FILE).is_file():
            raise DamagedError(
                file.parent, f"it lacks {OPTIMIZER_FILE}, which has the optimizer state"
            )
        archive, state = TorchFile.open(file.parent / OPTIMIZER_FILE), {}
        parts = [(archive.content, every)]
        if isinstance(archive.content, list):
            parts = list(zip(archive.content, by_kind.values(), strict=True))
        for content, parameters in parts:
            if not any(id(each.weight) in used for each in parameters):
                continue
            if content is None:
                raise NoFitError(f"{OPTIMIZER_FILE} has nothing for {parameters[0].name}")
            stages = [buffers.joined(content, archive)]
            # The ranks of a stage are alike, so looking at one of them is enough.
            alike = stage, buffers.sizes(stages), *((name, w.size) for name, w in parameters)
            if alike not in self._places:
                self._places[alike] = locate(stages, parameters)
            for name, weight in parameters:
                if place := self._places[alike].get(name):
                    state[name] = place.slots(stages, weight.size)
        return state


def _numbered(
    file: TorchFile, every: list[Parameter], by_kind: dict[bool, list[Parameter]]
) -> dict[str, Slots]:
    """Each group has some of the parameters, in the model's order."""
    groups = list(_numbered_groups(file))
    apart = any(of_experts for of_experts, _ in groups)
    state: dict[str, Slots] = {}
    for of_experts, members in groups:
        candidates = by_kind[of_experts] if apart else every
        state |= _matched(members, [each for each in candidates if each.name not in state])
    return state


def _numbered_groups(file: TorchFile) -> Iterator[tuple[bool, list[Slots]]]:
    for optimizer in hyperparameters.chained(file.content["optimizer"]):
        adam = optimizer.get("optimizer", optimizer)
        masters: dict[int, Any] = defaultdict(
            list, enumerate(optimizer.get("fp32_from_fp16_params", ()))
        )
        for index, group in enumerate(adam["param_groups"]):
            if len(masters[index]) not in (0, len(group["params"])):
                raise NoFitError("a group mixes parameters in float32 and in 16 bits")
            members = []
            for position, number in enumerate(group["params"]):
                values = {k: v for k, v in adam["state"].get(number, {}).items() if k != "step"}
                values |= {"param": masters[index][position]} if masters[index] else {}
                tensors = {kind: file.tensor(value, kind) for kind, value in values.items()}
                members.append(as_slots(tensors, f"parameter {number}", file.file))
            yield bool(group.get("is_expert_parallel")), members


def _matched(members: Sequence[Slots], candidates: Sequence[Parameter]) -> dict[str, Slots]:
    matched: dict[str, Slots] = {}
    for name, weight in candidates:
        count = len(matched)
        if count < len(members) and _may_be_of(members[count], weight):
            matched[name] = members[count]
        elif count and _may_be_of(members[count - 1], weight):
            other = next(reversed(matched))
            raise NoFitError(f"one state fits both {other} and {name}")
    if len(matched) < len(members):
        raise NoFitError("some of the numbered state fits no weight")
    return matched


def _may_be_of(slots: Slots, weight: Tensor) -> bool:
    if slots["exp_avg"].shape != weight.shape:
        return False
    return (
        rounds_to(slots["master"], weight) if "master" in slots else weight.dtype is DType.float32
    )
