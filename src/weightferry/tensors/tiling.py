"""Joins the chunks of a sharded tensor, and proves that they cover it exactly once."""

from collections import defaultdict
from collections.abc import Sequence

from weightferry.tensors.tensor import Shape, Tensor, concat, spliced

Chunk = tuple[Shape, Tensor]  # its corner in the whole, and its data


class CoverageError(ValueError):
    """The chunks leave a hole, overlap or reach outside."""


def grid(shape: Shape, tile: Shape) -> Shape:
    """How many equal tiles cover each axis. The last along an axis may be short."""
    return tuple(-(-size // step) for size, step in zip(shape, tile, strict=True))


def assemble(shape: Shape, chunks: Sequence[Chunk]) -> Tensor:
    return _assemble((0,) * len(shape), shape, [chunk for chunk in chunks if chunk[1].size])


def _assemble(corner: Shape, shape: Shape, chunks: Sequence[Chunk]) -> Tensor:
    """Cut the box wherever no chunk is in the way, then assemble each slice."""
    if not chunks:
        raise CoverageError(f"no chunk covers {_describe(corner, shape)}")
    if len(chunks) == 1 and chunks[0][0] == corner and chunks[0][1].shape == shape:
        return chunks[0][1]
    for axis, (first, size) in enumerate(zip(corner, shape, strict=True)):
        slices = _slices(chunks, axis, first, first + size)
        if slices[0][0] < first or slices[-1][1] > first + size:
            raise CoverageError(f"a chunk reaches outside {_describe(corner, shape)}")
        if len(slices) > 1:
            parts = [
                _assemble(spliced(corner, axis, start), spliced(shape, axis, stop - start), inside)
                for start, stop, inside in slices
            ]
            return concat(parts, axis)
    raise CoverageError(f"chunks overlap or interlock in {_describe(corner, shape)}")


def _slices(
    chunks: Sequence[Chunk], axis: int, first: int, last: int
) -> list[tuple[int, int, list[Chunk]]]:
    """The ranges of `axis` that no chunk crosses, each with its chunks. A hole has none."""
    by_start = defaultdict(list)
    for chunk in chunks:
        by_start[chunk[0][axis]].append(chunk)
    slices: list[tuple[int, int, list[Chunk]]] = []
    reached = first
    for start, group in sorted(by_start.items()):
        stop = start + max(tensor.shape[axis] for _, tensor in group)
        if start > reached:
            slices.append((reached, start, []))
        elif slices and start < reached:
            start, _, earlier = slices.pop()
            earlier += group
            stop, group = max(stop, reached), earlier
        slices.append((start, stop, group))
        reached = stop
    if reached < last:
        slices.append((reached, last, []))
    return slices


def _describe(corner: Shape, shape: Shape) -> str:
    return f"[{', '.join(f'{a}:{a + n}' for a, n in zip(corner, shape, strict=True))}]"
