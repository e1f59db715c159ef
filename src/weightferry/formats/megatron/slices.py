"""How tensor-parallel ranks divide a tensor, and its inverse."""

import re
from collections.abc import Sequence

from weightferry.tensors import Tensor, concat

_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|eh_proj|linear_(qkv|q_proj|kv|\w+_up_proj|fc1))\.(weight|bias)$"
)
_BY_COLUMNS = re.compile(r"linear_(proj|fc2)\.weight$")


def split_axis(name: str, *, engine: bool) -> int | None:
    """The axis along which tensor-parallel ranks divide a tensor. None: each has a copy."""
    if name.endswith("_down_proj.weight"):
        return None if engine else 0
    return 0 if _BY_ROWS.search(name) else 1 if _BY_COLUMNS.search(name) else None


def split(name: str, tensor: Tensor, ranks: int, *, gated: bool, engine: bool) -> list[Tensor]:
    if (axis := split_axis(name, engine=engine)) is None or ranks == 1:
        return [tensor] * ranks
    if gated and "linear_fc1" in name:  # each rank holds its gate rows, then its up rows
        gate, up = (half.chunk(0, ranks) for half in tensor.chunk(0, 2))
        return [concat(pair) for pair in zip(gate, up, strict=True)]
    return tensor.chunk(axis, ranks)


def join(name: str, shards: Sequence[Tensor], axis: int, *, gated: bool) -> Tensor:
    if gated and "linear_fc1" in name and len(shards) > 1 and shards[0].shape[0] % 2 == 0:
        halves = [shard.chunk(0, 2) for shard in shards]
        return concat([gate for gate, _ in halves] + [up for _, up in halves])
    return concat(shards, axis)
