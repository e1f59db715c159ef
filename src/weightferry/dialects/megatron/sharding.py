"""How tensor-parallel ranks divide each tensor. Every rule states it, and there is no default."""

from collections.abc import Sequence
from typing import NamedTuple

from weightferry.mapping.rules import Fuse, Rule, Step
from weightferry.tensors import Tensor, concat


class Sharding(NamedTuple):
    """One way in which ranks divide a weight and its bias."""

    axis: int | None  # None: every rank has a copy
    # Whether each rank has its share of every weight in the tensor, one after another.
    by_sections: bool = False
    engine_copies: bool = False  # whether Transformer Engine's layers have a copy instead

    def axis_of(self, part: str) -> int | None:
        """The bias of a matrix whose columns are divided is added once, to the sum."""
        return None if self.axis == 1 and part == "bias" else self.axis

    def split(self, tensor: Tensor, part: str, rows: Sequence[int], ranks: int) -> list[Tensor]:
        """`rows` has the number of rows of each weight in the tensor."""
        if (axis := self.axis_of(part)) is None or ranks == 1:
            return [tensor] * ranks
        if not self.by_sections:
            return tensor.chunk(axis, ranks)
        sections = (section.chunk(0, ranks) for section in tensor.split(0, rows))
        return [concat(shares) for shares in zip(*sections, strict=True)]

    def join(self, shards: Sequence[Tensor], axis: int, rows: Sequence[int]) -> Tensor:
        """The inverse of `split`. Shards that do not fit `rows` give a shape that is refused."""
        shares = [count // len(shards) for count in rows]
        if not self.by_sections or len(shards) == 1 or sum(shares) != shards[0].shape[0]:
            return concat(shards, axis)
        by_section = zip(*(shard.split(0, shares) for shard in shards), strict=True)
        return concat([share for section in by_section for share in section])


COPIED = Sharding(None)
ROWS = Sharding(0)
COLUMNS = Sharding(1)
SECTIONS = Sharding(0, by_sections=True)
ROWS_IF_LOCAL = Sharding(0, engine_copies=True)


class ShardedRule(Rule):
    """A rule of Megatron's, which must say how ranks divide its tensor."""

    def __init__(
        self,
        name: str,
        *roles: str,
        tp: Sharding,
        via: Sequence[Step] = (),
        part: str = "weight",
        in_torch_dist: bool = True,
        in_rank_files: bool = True,
    ) -> None:
        super().__init__(name, *roles, via=via, part=part)
        self.tp = tp
        self.in_torch_dist = in_torch_dist
        self.in_rank_files = in_rank_files


def in_sections(name: str, keys: str, roles: Sequence[str]) -> list[ShardedRule]:
    """torch_dist has a key for each section of such a tensor. A rank holds its shares as one."""
    sections = zip(keys.split(), roles, strict=True)
    return [
        *(
            ShardedRule(f"{name}.{key}", role, tp=ROWS, in_rank_files=False)
            for key, role in sections
        ),
        ShardedRule(name, *roles, via=[Fuse()], tp=SECTIONS, in_torch_dist=False),
    ]
