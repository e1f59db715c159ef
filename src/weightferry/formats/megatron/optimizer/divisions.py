"""How tensor ranks divided each whole tensor of a checkpoint."""

import re
from typing import NamedTuple

from weightferry.dialects.megatron.blocks import RULES
from weightferry.dialects.megatron.names import Name
from weightferry.dialects.megatron.sharding import COPIED, Sharding
from weightferry.formats.megatron.optimizer.order import prefix_in
from weightferry.model import Model
from weightferry.state_dict import StateDict
from weightferry.tensors import Tensor


class Division(NamedTuple):
    """One tensor as `ranks` different shards, of which the first rank holds `shard`."""

    shard: Tensor
    ranks: int
    sharding: Sharding
    axis: int
    rows: list[int]

    def join(self, flat_shards: list[Tensor]) -> Tensor:
        shards = [each.reshape(self.shard.shape) for each in flat_shards]
        return self.sharding.join(shards, self.axis, self.rows)


class Divisions:
    """Finds a tensor's division by the end of its name, whatever its prefix and layer.

    Some layers divide the down projections of latent attention, and norms across all heads. Others
    have `copies` of them on every rank, under the same keys.
    """

    def __init__(
        self, weights: StateDict, model: Model | None, ranks: int, *, copies: bool
    ) -> None:
        self._tensors, self._prefix = weights.tensors, prefix_in(weights)
        self._ranks, self._copies = ranks, copies
        roles = {weight.role for weight in model.weights} if model else set()
        self._shardings: dict[tuple[bool, str], Sharding] = {}
        # Some names have several rules, for weights of different roles.
        for rule in sorted(RULES, key=lambda rule: roles.isdisjoint(rule.roles)):
            for part in ("weight", "bias"):
                name = Name.parse(re.sub(r"{\w+}", "0", rule.name).replace("*", part))
                self._shardings.setdefault((name.in_experts, name.rest), rule.tp)

    def of(self, text: str) -> Division:
        name, tensor = Name.parse(text.removeprefix(self._prefix)), self._tensors[text]
        sharding = self._shardings.get(
            (name.in_experts, name.rest.removeprefix("inner_layer.")), COPIED
        )
        part = "bias" if text.endswith(".bias") else "weight"
        axis, shape, rows = sharding.axis_of(part), tensor.shape, list(tensor.shape[:1])
        down = self._tensors.get(re.sub(r"linear_fc1\.\w+$", "linear_fc2.weight", text))
        if sharding.by_sections and down and shape[0] == 2 * down.shape[-1]:
            rows = [shape[0] // 2] * 2  # the gate and the up projection
        if (
            axis is None
            or (self._copies and (sharding.engine_copies or "_layernorm." in text))
            # A tower may have the names of a layer without its division.
            or axis >= len(shape)
            or shape[axis] % (self._ranks * len(rows))
        ):
            return Division(tensor, 1, COPIED, 0, rows)
        shard = sharding.split(tensor, part, rows, self._ranks)[0]
        return Division(shard, self._ranks, sharding, axis, rows)
