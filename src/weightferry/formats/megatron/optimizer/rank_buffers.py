"""Maps the flat buffers of all ranks to whole tensors, for a checkpoint that has whole weights."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from weightferry.dialects.megatron.blocks import RULES
from weightferry.dialects.megatron.blocks.embedding import EMBEDDING
from weightferry.dialects.megatron.names import Name
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.sharding import COPIED, Sharding
from weightferry.errors import DamagedError, RefusedError, some
from weightferry.findings import Findings
from weightferry.formats.megatron.optimizer import buffers, order
from weightferry.formats.megatron.optimizer.buffers import Buffer
from weightferry.formats.megatron.optimizer.places import Parameter, Place, locate
from weightferry.formats.megatron.optimizer.stored import NoFitError, check_of
from weightferry.model.training import SLOTS, Slot
from weightferry.state_dict import StateDict
from weightferry.tensors import Tensor, concat

# By the number of the chained optimizer, and the rank within its model-parallel group.
ByRank = dict[tuple[int, int], list[Buffer]]
_Stages = list[list[Buffer]]

_SHARDINGS = {
    (name.in_experts, name.rest): rule.tp
    for rule in reversed(RULES)  # the first rule for a name counts
    for part in ("weight", "bias")
    if (name := Name.parse(re.sub(r"{\w+}", "0", rule.name).replace("*", part)))
}


def slots(
    weights: StateDict, by_rank: ByRank, layout: Layout, findings: Findings
) -> dict[Slot, StateDict]:
    """Experts have the second optimizer to themselves, if there is one."""
    chains = {chain for chain, _ in by_rank}
    if chains - {0, 1}:
        raise RefusedError(
            f"{weights.where} has {max(chains) + 1} chained optimizers, and weightferry knows only "
            "the parameters of two."
        )
    states = {slot: StateDict(where=weights.where) for slot in SLOTS}
    for chain in sorted(chains):
        ranks = {rank: found for (number, rank), found in by_rank.items() if number == chain}
        optimizer = _Optimizer(
            weights, ranks, layout, of_experts=chain == 1 if 1 in chains else None
        )
        for name, state in optimizer.states():
            findings.checks.append(
                check_of(state["master"], weights.tensors[name], name, weights.where)
            )
            for slot, tensor in state.items():
                states[slot].tensors[name] = tensor
    return states


class _Division(NamedTuple):
    """How tensor ranks divide one tensor."""

    sharding: Sharding
    part: str
    rows: list[int]


class _Optimizer:
    """One of the chained optimizers. `of_experts` is None if it has all parameters."""

    def __init__(
        self,
        weights: StateDict,
        ranks: dict[int, list[Buffer]],
        layout: Layout,
        *,
        of_experts: bool | None,
    ) -> None:
        self._weights, self._of_experts = weights, of_experts
        self._tp, self._ep = (layout.etp, layout.ep) if of_experts else (layout.tp, 1)
        width = self._tp * self._ep
        # The stages of each tensor rank and expert rank.
        self._stages: list[_Stages] = [
            [ranks.get(rank + width * stage, []) for stage in range(layout.pp)]
            for rank in range(width)
        ]
        if max(ranks) >= width * layout.pp or len(set(map(buffers.sizes, self._stages))) > 1:
            raise DamagedError(
                weights.where,
                f"the optimizer's buffers of {len(ranks)} ranks do not fit TP={layout.tp}, "
                f"PP={layout.pp} and EP={layout.ep}",
            )
        experts = (Name.parse(text).expert for text in weights.tensors)
        self._local_experts = (1 + max(expert or 0 for expert in experts)) // self._ep
        self._prefix = order.prefix_in(weights)
        self._vocabulary = weights.tensors[self._prefix + EMBEDDING].shape[0]

    def states(self) -> Iterator[tuple[str, dict[Slot, Tensor]]]:
        """All ranks have their parameters at the same places as the first ones."""
        parameters, places, engine_copies = self._located()
        for names in parameters:
            if place := places.get(names[0]):
                for expert_rank in range(self._ep):
                    own = [self._on_expert_rank(name, expert_rank) for name in names]
                    yield from self._joined(own, place, expert_rank, engine_copies=engine_copies)

    def _located(self) -> tuple[list[list[str]], dict[str, Place], bool]:
        """Tries each kind of layers. In the wrong order, a matrix is soon left without a place."""
        errors, tried = [], []
        for layers in order.EVERY_CHOICE:
            in_order, anywhere = (
                [names for names in each if self._is_on_first_rank(names[0])]
                for each in order.registered(self._weights, layers)
            )
            for engine_copies in (True, False):
                first, second = (
                    [self._parameter(names, engine_copies=engine_copies) for names in each]
                    for each in (in_order, anywhere)
                )
                if (sizes := [(name, weight.size) for name, weight in first + second]) in tried:
                    continue
                tried.append(sizes)
                try:
                    places = locate(self._stages[0], first, second)
                except NoFitError as error:
                    errors.append(error)
                else:
                    return in_order + anywhere, places, engine_copies
        unknown = [name for name, *_ in anywhere if not name.endswith((EMBEDDING, "expert_bias"))]
        reason = f" weightferry does not know the place of {some(unknown, 3)}." if unknown else ""
        raise RefusedError(
            f"{self._weights.where}: the optimizer's flat buffers cannot be mapped to parameters: "
            f"{errors[0]}.{reason} Megatron names the parameters if it saves with the sharding "
            "type fully_reshardable."
        )

    def _is_on_first_rank(self, text: str) -> bool:
        name = Name.parse(text)
        is_own = self._of_experts in (None, name.in_experts)
        return is_own and (name.expert or 0) < self._local_experts

    def _on_expert_rank(self, text: str, rank: int) -> str:
        name = Name.parse(text)
        return (
            str(name._replace(expert=(name.expert or 0) + rank * self._local_experts))
            if rank
            else text
        )

    def _division(self, text: str, *, engine_copies: bool) -> _Division:
        name, shape = Name.parse(text), self._weights.tensors[text].shape
        sharding = _SHARDINGS.get((name.in_experts, name.rest.removeprefix(self._prefix)), COPIED)
        part = "bias" if text.endswith(".bias") else "weight"
        is_score = name.rest.startswith("output_layer.") and shape[0] < self._vocabulary
        if self._tp == 1 or is_score or (sharding.engine_copies and engine_copies):
            sharding = COPIED
        rows = list(shape[:1])
        down = self._weights.tensors.get(re.sub(r"linear_fc1\.\w+$", "linear_fc2.weight", text))
        if sharding.by_sections and down and shape[0] == 2 * down.shape[-1]:
            rows = [shape[0] // 2] * 2  # the gate and the up projection
        axis = sharding.axis_of(part)
        if axis is not None and (axis >= len(shape) or shape[axis] % (self._tp * len(rows))):
            sharding = COPIED  # a tower may have the names of a layer without its division
        return _Division(sharding, part, rows)

    def _shards(self, name: str, division: _Division) -> list[Tensor]:
        sharding, part, rows = division
        return sharding.split(self._weights.tensors[name], part, rows, self._tp)

    def _parameter(self, names: list[str], *, engine_copies: bool) -> Parameter:
        """As the first rank has it."""
        divisions = (self._division(name, engine_copies=engine_copies) for name in names)
        shards = (self._shards(*pair)[0] for pair in zip(names, divisions, strict=True))
        return Parameter(names[0], concat([shard.flatten() for shard in shards]))

    def _joined(
        self, names: list[str], place: Place, expert_rank: int, *, engine_copies: bool
    ) -> Iterator[tuple[str, dict[Slot, Tensor]]]:
        for name in names:
            division = self._division(name, engine_copies=engine_copies)
            shard = self._shards(name, division)[0]
            axis = division.sharding.axis_of(division.part)
            ranks = self._stages[expert_rank * self._tp :][: 1 if axis is None else self._tp]
            by_rank = [place.slots(stages, shard.size) for stages in ranks]
            pieces = {s: [state[s].reshape(shard.shape) for state in by_rank] for s in SLOTS}
            yield (
                name,
                {s: division.sharding.join(pieces[s], axis or 0, division.rows) for s in SLOTS},
            )
            place = place._replace(start=place.start + shard.size)
