"""Joins the shards in Meta's `consolidated.NN.pth`, one file for each model-parallel rank."""

from collections.abc import Iterator

from weightferry.dialects.megatron.tensors import check_copies
from weightferry.dialects.native import names
from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.model import Architecture
from weightferry.state_dict import Shard, StateDict
from weightferry.tensors import Tensor, concat

_FIRST_QUERIES = "layers.0.attention.wq.weight"
_MOST_RANKS = 1000
_BY_COLUMNS = (".wo.weight", ".w2.weight")
_KEYS_AND_VALUES = (".wk.weight", ".wv.weight")


def file_name(rank: int) -> str:
    return f"consolidated.{rank:02}.pth"


def require_all(state: StateDict, a: Architecture) -> None:
    """Nothing records the number of ranks, but each has an equal share of the queries."""
    shards = state.shards.get(_FIRST_QUERIES)
    if not shards or not shards[0].tensor.size or len(shards[0].tensor.shape) != 2:
        return  # the check of every tensor says what is wrong with it
    rows, share = a.num_attention_heads * a.head_dim, shards[0].tensor.shape[0]
    count = rows // share
    could_be_ranks = not rows % share and count <= min(a.num_attention_heads, _MOST_RANKS)
    if count == len(shards) or not could_be_ranks or not str(shards[0].file).endswith(".pth"):
        return
    problem = f"each file has {share:,} of the {rows:,} query rows, so there are {count} ranks"
    if count < len(shards):
        surplus = some(map(file_name, range(count, len(shards))))
        way_out = "Move away the files that belong to another checkpoint."
        raise DamagedError(state.where, f"{problem}, but it also holds {surplus}", way_out)
    absent = some(map(file_name, range(len(shards), count)))
    raise DamagedError(state.where, f"{problem}, but these are missing: {absent}")


def joined(state: StateDict, a: Architecture, findings: Findings) -> Iterator[tuple[str, Tensor]]:
    for name, shards in state.shards.items():
        first = shards[0].tensor
        if len(first.shape) != 2:  # every rank has the whole of a norm
            if not name.endswith(names.BUFFERS) and not findings.drops(name):
                check_copies(name, shards, findings)
            yield name, first
            continue
        if name.endswith(_KEYS_AND_VALUES) and first.shape[0] == a.head_dim:
            shards = _without_repeated_heads(name, shards, a.num_key_value_heads, findings)
        # Llama 1 and 2 divide the embedding by columns, and Llama 3 by rows.
        is_narrow = name == names.EMBEDDING and first.shape[1] != a.hidden_size
        axis = 1 if is_narrow or name.endswith(_BY_COLUMNS) else 0
        yield name, concat([shard.tensor for shard in shards], axis)


def _without_repeated_heads(
    name: str, shards: list[Shard], heads: int, findings: Findings
) -> list[Shard]:
    """With more ranks than key heads, as for Llama 3.1 405B on 16, neighbours share a head."""
    if len(shards) % heads:
        return shards
    repeats = len(shards) // heads
    for start in range(0, len(shards), repeats):
        check_copies(name, shards[start : start + repeats], findings)
    return shards[::repeats]
