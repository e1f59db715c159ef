"""Maps the flat buffers of all ranks to whole tensors, for a checkpoint that has whole weights."""

from collections.abc import Iterator

from weightferry.dialects.megatron.blocks.embedding import EMBEDDING
from weightferry.dialects.megatron.names import Name
from weightferry.dialects.megatron.parallel import Layout
from weightferry.errors import DamagedError, RefusedError, some
from weightferry.findings import Findings
from weightferry.formats.masters import check_of
from weightferry.formats.megatron.optimizer import buffers, order
from weightferry.formats.megatron.optimizer.buffers import Buffer
from weightferry.formats.megatron.optimizer.divisions import Divisions
from weightferry.formats.megatron.optimizer.places import Parameter, Place, locate
from weightferry.formats.megatron.optimizer.stored import NoFitError, Slots
from weightferry.model import Model
from weightferry.model.training import SLOTS, Slot
from weightferry.state_dict import StateDict
from weightferry.tensors import concat

# By the number of the chained optimizer, and the rank within its model-parallel group.
ByRank = dict[tuple[int, int], list[Buffer]]
_Stages = list[list[Buffer]]


def slots(
    weights: StateDict, model: Model | None, by_rank: ByRank, layout: Layout, findings: Findings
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
        of_experts = chain == 1 if 1 in chains else None
        for name, state in _Optimizer(weights, ranks, layout, of_experts=of_experts).states(model):
            weight = weights.tensors[name]
            findings.checks.append(check_of(state["master"], weight, name, weights.where))
            for slot, tensor in state.items():
                states[slot].tensors[name] = tensor
    return states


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

    def states(self, model: Model | None) -> Iterator[tuple[str, Slots]]:
        """All ranks have their parameters at the same places as the first ones."""
        parameters, places, divisions = self._located(model)
        for names in parameters:
            if (place := places.get(names[0])) is None:
                continue
            for name in names:
                division = divisions.of(name)
                for expert_rank in range(self._ep):
                    first = expert_rank * self._tp
                    ranks = self._stages[first : first + division.ranks]
                    shards = [place.slots(stages, division.shard.size) for stages in ranks]
                    whole = {s: division.join([shard[s] for shard in shards]) for s in SLOTS}
                    yield self._on_expert_rank(name, expert_rank), whole
                place = place._replace(start=place.start + division.shard.size)

    def _located(self, model: Model | None) -> tuple[list[list[str]], dict[str, Place], Divisions]:
        """Tries each kind of layers. In the wrong order, a matrix is soon left without a place."""
        errors, tried = [], []
        for layers in order.EVERY_CHOICE:
            in_order, anywhere = (
                [names for names in each if self._is_on_first_rank(names[0])]
                for each in order.registered(self._weights, layers)
            )
            for copies in (True, False):
                divisions = Divisions(self._weights, model, self._tp, copies=copies)
                first, second = (_parameters(each, divisions) for each in (in_order, anywhere))
                if (sizes := [(name, weight.size) for name, weight in first + second]) in tried:
                    continue
                tried.append(sizes)
                try:
                    return in_order + anywhere, locate(self._stages[0], first, second), divisions
                except NoFitError as error:
                    errors.append(error)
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
        if not rank:
            return text
        name = Name.parse(text)
        return str(name._replace(expert=(name.expert or 0) + rank * self._local_experts))


def _parameters(sections: list[list[str]], divisions: Divisions) -> list[Parameter]:
    """As the first rank has them."""
    return [
        Parameter(names[0], concat([divisions.of(name).shard.flatten() for name in names]))
        for names in sections
    ]
