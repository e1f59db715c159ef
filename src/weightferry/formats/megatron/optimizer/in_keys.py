"""Optimizer state among the keys of torch_dist, zarr and fsdp_dtensor."""

import re
from collections import defaultdict
from functools import cached_property
from math import prod

from weightferry.containers import zarr
from weightferry.containers.dcp import DistributedCheckpoint
from weightferry.containers.torch_file import TorchFile
from weightferry.errors import DamagedError, RefusedError, some
from weightferry.findings import Findings
from weightferry.formats.masters import check_of
from weightferry.formats.megatron import global_keys
from weightferry.formats.megatron.global_keys import COMMON, COMMON_STATE, Rename
from weightferry.formats.megatron.optimizer import buffers, hyperparameters, rank_buffers, run
from weightferry.formats.megatron.optimizer.stored import StoredState, as_slots
from weightferry.mapping.settings import Values
from weightferry.model import Model
from weightferry.model.training import SLOTS, Slot
from weightferry.state_dict import StateDict
from weightferry.storage import Location
from weightferry.tensors import Shape, Tensor

_CHAIN = r"(?:chained_(?P<chain>\d+)\.)?"
_BY_WEIGHT = re.compile(_CHAIN + r"optimizer\.state\.(?P<kind>\w+)\.(?P<key>.+)")
_FSDP_BY_WEIGHT = re.compile(r"optimizer\.state\.(?P<key>.+)\.(?P<kind>\w+)")
_FSDP_GROUPS = "optimizer.param_to_group_meta."
_FSDP_SCHEDULER = "opt_param_scheduler."
_RANK = _CHAIN + r"optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\."
_BUCKET = re.compile(
    _RANK + r"gbuf_idx_(?P<buffer>\d+)\.dtype_(?P<dtype>.+)"
    r"\.bucket_idx_(?P<bucket>\d+)\.(?P<kind>\w+)"
)
_GATHERED = re.compile(_RANK + r"param_state/.*")
_FIRST_RANKS_GROUPS = re.compile(_CHAIN + r"optimizer\.distributed\.dp_group_idx_0\.optimizer/.*")


class StateInKeys(StoredState):
    """The state is either under the keys of the weights, or in the flat buffers of each rank."""

    def __init__(
        self,
        weights: StateDict,
        folder: Location,
        index: DistributedCheckpoint | None,
        strip: Rename,
    ) -> None:
        super().__init__(weights, folder)
        self._index, self._strip = index, strip
        self._keys = index.keys if index else folder.names()
        self._is_fsdp = any(key.startswith(_FSDP_GROUPS) for key in self._keys)

    def _tensor(self, key: str) -> Tensor:
        if self._index:
            return self._index.tensor(key)
        return zarr.read(self.folder / key, may_be_zero="exp_avg" in key)

    def _archive(self, key: str) -> TorchFile:
        if not self._index:
            raise RefusedError(f"{self.folder}: weightferry does not read {key} from zarr.")
        return self._index.archive(key)

    @cached_property
    def _common_file(self) -> TorchFile:
        if COMMON_STATE in self._keys:
            return self._archive(COMMON_STATE)
        return TorchFile.open(self.folder / COMMON)

    @cached_property
    def common(self) -> Values:
        if self._is_fsdp:
            iteration = self._archive("iteration").content if "iteration" in self._keys else None
            return {"iteration": iteration, "opt_param_scheduler": self._under(_FSDP_SCHEDULER)}
        content = self._common_file.content
        return dict(content[0] if isinstance(content, list) else content)

    def _under(self, prefix: str) -> Values:
        """fsdp_dtensor has each value of a dictionary under a key of its own."""
        keys = (key for key in self._keys if key.startswith(prefix))
        return {key.removeprefix(prefix): self._archive(key).content for key in keys}

    def groups(self) -> list[Values]:
        if self._is_fsdp:
            return self._fsdp_groups()
        files = [self._archive(key) for key in filter(_FIRST_RANKS_GROUPS.fullmatch, self._keys)]
        if files:
            return [g for file in files for g in hyperparameters.groups_in(file.content, file)]
        return hyperparameters.groups_in(self.common.get("optimizer"), self._common_file)

    def _fsdp_groups(self) -> list[Values]:
        """Every parameter has a copy of its group's settings. A few of them tell the group."""
        keys = [key for key in self._keys if key.startswith(_FSDP_GROUPS)]
        telling: dict[str, list[object]] = defaultdict(list)
        for key in keys:
            if key.endswith((".lr", ".weight_decay", ".is_expert_parallel")):
                telling[key.rpartition(".")[0]].append(self._archive(key).content)
        one_of_each = {repr(values): parameter for parameter, values in telling.items()}
        groups = [self._under(f"{parameter}.") for parameter in one_of_each.values()]
        return hyperparameters.groups_in({"param_groups": groups}, self._archive(keys[0]))

    def slots(self, model: Model | None, findings: Findings) -> dict[Slot, StateDict]:
        pattern = _FSDP_BY_WEIGHT if self._is_fsdp else _BY_WEIGHT
        by_weight: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for match in filter(None, map(pattern.fullmatch, self._keys)):
            if match["kind"] != "step":
                by_weight[match["key"]][match["kind"]] = self._tensor(match[0])
        if by_weight:
            return self._by_weight(by_weight, findings)
        self.require_exact_weights()
        if not (by_rank := self._in_buckets() or self._gathered()):
            kind = (self.common.get("content_metadata") or {}).get("distrib_optim_sharding_type")
            raise RefusedError(
                f"{self.folder}: weightferry does not know the sharding type of its optimizer "
                f"state ({kind or 'which it does not name'})."
            )
        layout = run.layout(self.common, self.weights, self.folder)
        return rank_buffers.slots(self.weights, model, by_rank, layout, findings)

    def _in_buckets(self) -> rank_buffers.ByRank:
        """`dp_reshardable` has a key for each bucket."""
        found: dict[tuple[int, int, int, str], dict[int, dict[str, Tensor]]] = defaultdict(dict)
        for m in filter(None, map(_BUCKET.fullmatch, self._keys)):
            buckets = found[int(m["chain"] or 0), int(m["rank"]), int(m["buffer"]), m["dtype"]]
            buckets.setdefault(int(m["bucket"]), {})[m["kind"]] = self._tensor(m[0])
        by_rank: rank_buffers.ByRank = defaultdict(list)
        for (chain, rank, _, dtype), buckets in sorted(found.items()):
            in_order = [buckets[number] for number in range(len(buckets))]
            by_rank[chain, rank].append(buffers.of_buckets(dtype, in_order, self.folder))
        return by_rank

    def _gathered(self) -> rank_buffers.ByRank:
        """`dp_zero_gather_scatter` has one object for each rank."""
        by_rank = {}
        for m in filter(None, map(_GATHERED.fullmatch, self._keys)):
            file = self._archive(m[0])
            by_rank[int(m["chain"] or 0), int(m["rank"])] = buffers.joined(file.content[0], file)
        return by_rank

    def _by_weight(
        self, stored: dict[str, dict[str, Tensor]], findings: Findings
    ) -> dict[Slot, StateDict]:
        by_slot: dict[Slot, dict[str, Tensor]] = {slot: {} for slot in SLOTS}
        keys, flattened = set(self._keys), []
        for key, tensors in stored.items():
            slots = as_slots(tensors, key, self.folder)
            weight = self._tensor(key) if key in keys else None
            if weight and weight.shape != slots["exp_avg"].shape:
                slots = {s: self._unflattened(t, weight.shape, key) for s, t in slots.items()}
                flattened += [check_of(slots["master"], weight, key, self.folder)]
            for slot, tensor in slots.items():
                by_slot[slot][key] = tensor
        if flattened:
            self.require_exact_weights()
            findings.checks += flattened
        states = {
            slot: global_keys.unstacked(tensors, self.folder, self._strip)
            for slot, tensors in by_slot.items()
        }
        if unknown := sorted(states["exp_avg"].tensors.keys() - self.weights.tensors.keys()):
            raise DamagedError(
                self.folder, f"the optimizer has state for no weight: {some(unknown)}"
            )
        return states

    def _unflattened(self, tensor: Tensor, shape: Shape, key: str) -> Tensor:
        """`fully_sharded_model_space` stores a grid of shards, each of which is flat."""
        grid, rank = tensor.shape[:-1], len(shape)
        part = tuple(size // count for size, count in zip(shape, grid, strict=False))
        if len(grid) != rank or prod(grid + part) != tensor.size or tensor.size != prod(shape):
            raise DamagedError(
                self.folder,
                f"the optimizer has the shape {list(tensor.shape)} for {key}, which is "
                f"{list(shape)}",
            )
        order = (axis + side for axis in range(rank) for side in (0, rank))
        return tensor.reshape(grid + part).permute(*order).reshape(shape)
