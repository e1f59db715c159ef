"""A pickled DTensor: one rank's slice, and how a mesh of ranks divides the whole tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from weightferry.containers.documents import parsing
from weightferry.containers.torch_file import TorchFile
from weightferry.containers.unpickling import is_record
from weightferry.tensors import Shape, Tensor


class Cut(NamedTuple):
    """How one axis of the mesh divides a tensor."""

    axis: int
    # FSDP cuts what tensor parallelism has cut already, although its axis of the mesh comes first.
    # This is then the number of those earlier pieces.
    within: int = 1


class Slice(NamedTuple):
    """What one rank holds of a tensor. For a plain tensor that is all of it, on no mesh."""

    local: Tensor
    whole: Shape
    cuts: tuple[Cut | None, ...] = ()  # for each axis of the mesh; None where ranks hold copies
    coordinate: Shape = ()  # of the rank in the mesh


def read(file: TorchFile, value: Any, name: str) -> Slice:
    """The slice that a part of the file's content describes."""
    if not is_record(value, "_rebuild_from_type_v2") or not _is_dtensor(value):
        tensor = file.tensor(value, name, lazily=True)
        return Slice(tensor, tensor.shape)
    with parsing(file.file, f"DTensor {name}"):
        whole, state = tuple(value.arguments[2][2]), _attributes(value.arguments[3])
        spec = _attributes(state["_spec"].state)
        coordinate = tuple(_attributes(spec["mesh"].state)["_coordinate_on_dim"])
        cuts = tuple(_cut(placement, len(whole)) for placement in spec["placements"])
        if len(cuts) != len(coordinate) or any(
            type(number) is not int or number < 0 for number in (*whole, *coordinate)
        ):
            raise ValueError("its shape or its place in the mesh is malformed")
        return Slice(
            file.tensor(state["_local_tensor"], name, lazily=True), whole, cuts, coordinate
        )


def box(
    whole: Shape, cuts: Sequence[Cut | None], mesh: Shape, coordinate: Shape
) -> tuple[Shape, Shape]:
    """The corner and the sizes of the slice at a coordinate of the mesh."""
    corner, sizes, pieces = [0] * len(whole), list(whole), [1] * len(whole)
    steps = [(cut, count, at) for cut, count, at in zip(cuts, mesh, coordinate, strict=True) if cut]
    for (axis, within), count, index in sorted(steps, key=lambda step: step[0].within):
        if within not in (1, pieces[axis]):
            raise ValueError("its slices are interleaved")
        share = -(-sizes[axis] // count)  # so the last ranks get less, or nothing
        start = min(index * share, sizes[axis])
        corner[axis], sizes[axis] = corner[axis] + start, min(share, sizes[axis] - start)
        pieces[axis] *= count
    return tuple(corner), tuple(sizes)


def _is_dtensor(value: Any) -> bool:
    return len(value.arguments) == 4 and getattr(value.arguments[1], "name", None) == "DTensor"


def _attributes(state: Any) -> dict[str, Any]:
    """A class with slots pickles a pair: its dictionary, if it has one, and its slots."""
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state)


def _cut(placement: Any, axes: int) -> Cut | None:
    if is_record(placement, "Replicate"):
        return None
    if not is_record(placement, "Shard", "_StridedShard"):
        raise ValueError(f"it is placed as {placement!r}, which weightferry cannot join")
    state = _attributes(placement.state)
    axis, within = state["dim"], state.get("split_factor", state.get("_split_factor", 1))
    if type(axis) is not int or type(within) is not int or not -axes <= axis < axes:
        raise ValueError("its placement is malformed")
    return Cut(axis % axes, within)
