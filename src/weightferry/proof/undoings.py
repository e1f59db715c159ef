"""The moves that put misplaced weights back. `slips` names them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from weightferry.findings import Findings
from weightferry.mapping.rules import fuse, unfuse
from weightferry.model import Architecture, Model, Weight
from weightferry.model.edits import with_architecture
from weightferry.model.params import QKV
from weightferry.tensors import Tensor, concat
from weightferry.tensors.arithmetic import offset

Numbers = tuple[int, ...]
# Gives a weight as it should be, or None where the slip leaves it alone.
Mender = Callable[[Weight], Tensor | None]
Undoing = Callable[[Model, Numbers], Mender]  # takes the numbers after the colon in a slip's name


def _fused_parts(
    model: Model, weight: Weight, parts: Sequence[str]
) -> tuple[list[Tensor], int] | None:
    """The tensors that are stored fused with this weight, and its place among them."""
    fusion = model.architecture.param(weight).fusion
    if not fusion or not set(parts) <= set(fusion.parts):
        return None
    members = [weight._replace(role=fusion.prefix + part) for part in parts]
    if weight not in members:
        return None
    tensors = [model.weights[member] for member in members]
    alike = len({(tensor.dtype, tensor.shape[1:]) for tensor in tensors}) == 1
    return (tensors, members.index(weight)) if alike else None


def swap(*roles: str) -> Undoing:
    def undoing(model: Model, numbers: Numbers) -> Mender:
        def mend(weight: Weight) -> Tensor | None:
            found = _fused_parts(model, weight, roles)
            return found[0][1 - found[1]] if found else None

        return mend

    return undoing


def regroup(roles: Sequence[str], groups: Callable[[int, int], tuple[int, int]]) -> Undoing:
    """A fused matrix was cut apart as if it had another number of groups than it had.

    `groups` takes the slip's number and the natural one, and gives the true and the assumed.
    """

    def undoing(model: Model, numbers: Numbers) -> Mender:
        def mend(weight: Weight) -> Tensor | None:
            if not (found := _fused_parts(model, weight, roles)):
                return None
            tensors, place = found
            rows = [tensor.shape[0] for tensor in tensors]
            natural = model.architecture.num_key_value_heads if roles == QKV else rows[0]
            true, assumed = groups(numbers[0] if numbers else 0, natural)
            if true == assumed or not true * assumed or any(n % true or n % assumed for n in rows):
                return None
            return unfuse(fuse(tensors, assumed), rows, true)[place]

        return mend

    return undoing


def swap_rope_layout(*, interleaved: bool) -> Undoing:
    def undoing(model: Model, numbers: Numbers) -> Mender:
        actual = model.architecture.replace(rope_interleaved=interleaved)
        wanted = actual.replace(rope_interleaved=not interleaved)
        moved = with_architecture(replace(model, architecture=actual), wanted, Findings()).weights
        return {w: tensor for w, tensor in moved.items() if tensor is not model.weights[w]}.get

    return undoing


def transpose(model: Model, numbers: Numbers) -> Mender:
    def mend(weight: Weight) -> Tensor | None:
        tensor = model.weights[weight]
        if weight.layer is None or len(tensor.shape) != 2 or 1 in tensor.shape:
            return None
        return tensor.reshape(tensor.shape[::-1]).permute(1, 0)

    return mend


def shift_norms(amount: float) -> Undoing:
    def undoing(model: Model, numbers: Numbers) -> Mender:
        def mend(weight: Weight) -> Tensor | None:
            is_gain = weight.part == "weight" and model.architecture.param(weight).gain
            return offset(model.weights[weight], amount) if is_gain else None

        return mend

    return undoing


def rank_axis(weight: Weight) -> int | None:
    """Ranks get out of order in Megatron, so its way to divide a weight is the one to undo."""
    from weightferry.dialects.megatron import tensors

    return tensors.rank_axis(weight)


def reorder_ranks(model: Model, order: Numbers) -> Mender:
    def mend(weight: Weight) -> Tensor | None:
        tensor, axis = model.weights[weight], rank_axis(weight)
        if axis is None or tensor.shape[axis] % len(order):
            return None
        shards = tensor.chunk(axis, len(order))
        return concat([shards[place] for place in order], axis)

    return mend


def moved(weight: Weight, field: str, number: int) -> Weight:
    """The same weight of another layer, or of another expert."""
    return weight._replace(layer=number) if field == "layer" else weight._replace(expert=number)


def count_of(field: str, architecture: Architecture) -> int:
    return int(architecture.num_hidden_layers if field == "layer" else architecture.num_experts)


def reorder(field: str) -> Undoing:
    """Without an order, the one that sorting 0, 1, 10, 11, 2 as text has brought about."""

    def undoing(model: Model, order: Numbers) -> Mender:
        as_text = sorted(range(count_of(field, model.architecture)), key=str)
        places = dict(enumerate(order)) or {number: at for at, number in enumerate(as_text)}

        def mend(weight: Weight) -> Tensor | None:
            number = getattr(weight, field)
            if places.get(number, number) == number:
                return None
            other = model.weights.get(moved(weight, field, places[number]))
            ours = model.weights[weight]
            return (
                other if other and (other.shape, other.dtype) == (ours.shape, ours.dtype) else None
            )

        return mend

    return undoing
