"""Cuts whole parameters out of the flat partitions that ZeRO gives each rank."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from weightferry.tensors import Deferred, DType, Shape, Tensor, concat

Shapes = dict[str, Shape]  # the parameters of one group, in the order in which they are stored


def from_flat_group(
    partitions: Sequence[Tensor], shapes: Shapes, gaps: Sequence[int] | None
) -> dict[str, Tensor]:
    """Stages 1 and 2 put a group's parameters end to end, and give each rank a piece of that.

    `gaps` has the padding after each parameter. The results are flat.
    """
    flat, sizes = concat(partitions), [prod(shape) for shape in shapes.values()]
    gaps = gaps or [0] * len(sizes)
    unit = 2 * len(partitions)  # the end is padded to a multiple of this, in some releases
    needed = sum(sizes) + sum(gaps)
    if min(gaps, default=0) < 0 or -(-needed // unit) != -(-flat.size // unit):
        raise ValueError(f"a group has {flat.size:,} values where its parameters have {needed:,}")
    parameters, start = {}, 0
    for name, size, gap in zip(shapes, sizes, gaps, strict=True):
        if start + size > flat.size:
            raise ValueError(f"its values end before {name} does")
        parameters[name] = flat.narrow(0, start, size)
        start += size + gap
    return parameters


def from_shares(partitions: Sequence[Tensor], shapes: Shapes) -> dict[str, Tensor]:
    """Stage 3 gives each rank an equal share of every parameter in turn. The results are flat."""
    parameters, start, count = {}, 0, len(partitions)
    for name, shape in shapes.items():
        share = share_of(shape, count)
        piece = partial(_narrowed, partitions, start, share)
        parameters[name] = joined(piece, count, shape, partitions[0].dtype)
        start += share
    for rank, partition in enumerate(partitions):
        if partition.size != start:
            raise ValueError(f"rank {rank} has {partition.size:,} values of the {start:,} expected")
    return parameters


def share_of(shape: Shape, ranks: int) -> int:
    return -(-prod(shape) // ranks)


def joined(piece: Callable[[int], Tensor], ranks: int, shape: Shape, dtype: DType) -> Tensor:
    """The ranks' pieces without the padding. They are listed only when the tensor is read."""
    size = prod(shape)
    return Deferred((size,), dtype, lambda: concat([*map(piece, range(ranks))]).narrow(0, 0, size))


def _narrowed(partitions: Sequence[Tensor], start: int, length: int, rank: int) -> Tensor:
    return partitions[rank].narrow(0, start, length)
