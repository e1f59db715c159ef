"""Megatron's tensors to the neutral weights and back, whole or in the shards of ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from weightferry.dialects.megatron.blocks import RANK_RULES, RULES
from weightferry.dialects.megatron.blocks.embedding import EMBEDDING
from weightferry.dialects.megatron.blocks.heads import HEAD, SCORE_BIAS
from weightferry.dialects.megatron.names import Name, as_in_rules, as_stored
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.sharding import COPIED, ShardedRule, Sharding
from weightferry.errors import DamagedError
from weightferry.findings import Findings
from weightferry.mapping.inventory import Inventory
from weightferry.mapping.rules import Rule, bind, read_weights, write_weights
from weightferry.model import Architecture, Model, Weight, params
from weightferry.model.adapter import untied
from weightferry.plan import Check
from weightferry.state_dict import Shard, StateDict
from weightferry.tensors import Tensor

DRIFT = "rank_drift"  # the name for `--accept`


class _Division(NamedTuple):
    """How ranks divide one tensor."""

    sharding: Sharding
    part: str
    rows: list[int]  # of each weight in it


def read(
    state: StateDict,
    a: Architecture,
    findings: Findings,
    rules: Sequence[Rule] = RULES,
    checkpoint_version: float = 3.0,
) -> Model:
    """`a` is what the settings say. The tensors add the rows of the vocabulary."""
    model, inventory = take(
        joined(state, a, findings, RULES, checkpoint_version), a, findings, rules
    )
    inventory.close()
    return model


def joined(
    state: StateDict,
    a: Architecture,
    findings: Findings,
    rules: Sequence[ShardedRule],
    checkpoint_version: float = 3.0,
) -> StateDict:
    """`state` with whole tensors, if it has the shards of ranks."""
    if not state.shards:
        return state
    whole = dict(_joined(state, a, findings, rules, checkpoint_version))
    if a.tie_word_embeddings and a.num_nextn_predict_layers:
        # A last stage with prediction layers ties its head to their copy of the embedding. It has
        # a matrix for the head all the same, which Megatron neither fills nor trains.
        whole.pop(HEAD, None)
    return replace(state, tensors=whole)


def take(
    state: StateDict, a: Architecture, findings: Findings, rules: Sequence[Rule]
) -> tuple[Model, Inventory]:
    """The model, and the tensors that no rule has taken."""
    a = _with_what_only_tensors_say(a, state)
    names = {as_in_rules(name, a): name for name in state.tensors}
    inventory = Inventory(
        state.where,
        {name: state.tensors[stored] for name, stored in names.items()},
        findings,
        {name: state.stored_names.get(stored, stored) for name, stored in names.items()},
    )
    weights = read_weights(rules, inventory, a)
    if a.tie_word_embeddings:
        inventory.take_tied_head(HEAD, weights[params.EMBEDDING])
    return Model(a, weights, state.files), inventory


def write(model: Model, rules: Sequence[Rule] = RULES) -> dict[str, Tensor]:
    tensors = write_weights(rules, model.weights, model.architecture)
    return {as_stored(name, model.architecture): tensor for name, tensor in tensors.items()}


def write_shards(
    model: Model, layout: Layout, rules: Sequence[ShardedRule] = RANK_RULES, *, engine: bool
) -> dict[str, list[Shard]]:
    a, shards = model.architecture, {}
    divisions = _divisions(a, rules)
    for name, tensor in write(model, rules).items():
        sharding, part, rows = divisions[name]
        ranks = layout.etp if Name.parse(name).in_experts else layout.tp
        sharding = COPIED if sharding.engine_copies and engine else sharding
        shards[name] = [Shard(piece) for piece in sharding.split(tensor, part, rows, ranks)]
    return shards


def rank_axis(weight: Weight) -> int | None:
    """The axis along which tensor-parallel ranks divide a weight, if they always do."""
    sharding = next((rule.tp for rule in RULES if weight.role in rule.roles), COPIED)
    return None if sharding.engine_copies else sharding.axis_of(weight.part)


def check_copies(key: str, copies: Sequence[Shard], findings: Findings) -> None:
    """Ranks that each hold the same tensor must agree on its values."""
    original, *others = copies
    if others and DRIFT in findings.accept:
        findings.warn(f"Accepted {DRIFT}: the first rank's copy of each weight was taken.")
        return
    findings.checks += [
        Check(
            original.tensor,
            other.tensor,
            f"{key} should be the same in {original.file} and {other.file}, but differs. "
            "The ranks drifted apart in training, or come from different runs. "
            f"Convert another iteration, or pass --accept {DRIFT} to take the first copy.",
        )
        for other in others
    ]


def _with_what_only_tensors_say(a: Architecture, state: StateDict) -> Architecture:
    embedding, head = state.tensors.get(EMBEDDING), state.tensors.get(HEAD)
    if embedding is None or len(embedding.shape) != 2:
        way_out = "Only whole GPT-style models can be converted."
        raise DamagedError(state.where, f"it has no matrix {EMBEDDING}", way_out)
    rows = embedding.shape[0]
    if a.num_labels:
        return a.replace(vocab_size=rows, score_bias=SCORE_BIAS in state.tensors)
    if head and head.shape[1:] == embedding.shape[1:] and 0 < head.shape[0] < rows // 2:
        raise DamagedError(
            state.where,
            f"{HEAD} has {head.shape[0]:,} rows, and the embedding {rows:,}",
            "If that is the head of a reward model, a critic or a classifier, "
            f"pass --set num_labels={head.shape[0]}.",
        )
    return a.replace(vocab_size=rows)


def _divisions(a: Architecture, rules: Sequence[ShardedRule]) -> dict[str, _Division]:
    """By stored name. A tied head is among them, since the last pipeline stage stores it too."""
    shapes = untied(a).shapes()
    return {
        as_stored(name, a): _Division(rule.tp, held[0].part, [shapes[w][0] for w in held])
        for rule, name, (held, *_) in bind(rules, shapes)
    }


def _joined(
    state: StateDict,
    a: Architecture,
    findings: Findings,
    rules: Sequence[ShardedRule],
    version: float,
) -> Iterator[tuple[str, Tensor]]:
    divisions = _divisions(a, rules)
    for name, key, shards in _without_grouped_mlps(state, a):
        first = shards[0]
        if name not in divisions:
            yield name, first.tensor  # the inventory will name it
            continue
        sharding, part, rows = divisions[name]
        axis = sharding.axis_of(part)
        # Which layers divide these has changed between releases, so only the shape can tell.
        if axis is None or (sharding.engine_copies and first.tensor.shape[:1] == (sum(rows),)):
            check_copies(key, shards, findings)
            yield name, first.tensor
        elif len(first.tensor.shape) <= axis:
            shape = list(first.tensor.shape)
            raise DamagedError(first.file, f"{key} has the shape {shape}, which is too few axes")
        else:
            pieces = [_heads_in_order(name, shard.tensor, version, a.head_dim) for shard in shards]
            yield name, sharding.join(pieces, axis, rows)


def _without_grouped_mlps(
    state: StateDict, a: Architecture
) -> Iterator[tuple[str, str, list[Shard]]]:
    """Each name, its key in the files, and its shards.

    The old GroupedMLP has all of a rank's experts in one tensor, as [in, out], and in a shape that
    misleads. Its name has the number of the expert rank where others have that of the expert.
    """
    grouped = {
        text: name
        for text in state.shards
        if text.endswith((".weight1", ".weight2")) and (name := Name.parse(text)).in_experts
    }
    count = a.num_experts // (1 + max((name.expert or 0 for name in grouped.values()), default=0))
    for text, shards in state.shards.items():
        key, size = state.stored_names[text], shards[0].tensor.size
        if text not in grouped or not count or size % (count * a.hidden_size):
            yield text, key, shards
            continue
        name, width = grouped[text], size // (count * a.hidden_size)
        shape = (a.hidden_size, width) if name.rest == "weight1" else (width, a.hidden_size)
        by_rank = [shard.tensor.reshape((count, *shape)).unstack() for shard in shards]
        for local, matrices in enumerate(zip(*by_rank, strict=True)):
            expert, rest = (name.expert or 0) * count + local, f"linear_fc{name.rest[-1]}.weight"
            single = [Shard(m.permute(1, 0), s.file) for m, s in zip(matrices, shards, strict=True)]
            yield str(name._replace(expert=expert, rest=rest)), key, single


def _heads_in_order(name: str, shard: Tensor, version: float, head_dim: int) -> Tensor:
    """Bring one rank's fused rows from before checkpoint version 2 into [heads, 3, head_dim]."""
    parts = 3 if ".linear_qkv." in name else 2 if ".linear_kv." in name else 0
    if version >= 2 or not parts or not shard.shape or shard.shape[0] % (parts * head_dim):
        return shard
    heads, rest = shard.shape[0] // (parts * head_dim), shard.shape[1:]
    stored, order = ((parts, heads, head_dim), (1, 0, 2))
    if version >= 1:
        stored, order = (heads, head_dim, parts), (0, 2, 1)
    grid = shard.reshape(stored + rest)
    return grid.permute(*order, *range(3, len(grid.shape))).reshape(shard.shape)
