"""The moves that put misplaced weights back. `slips` names them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from msgspec import structs

from weightferry.model import Architecture, Findings, Model, Weight
from weightferry.model.restating import restate
from weightferry.model.rules import fuse, unfuse
from weightferry.tensors import Tensor, concat
from weightferry.tensors.arithmetic import offset

Numbers = tuple[int, ...]
# A weight as it should be, or None where the slip leaves it alone.
Mender = Callable[[Weight], Tensor | None]
Undoing = Callable[[Model, Numbers], Mender]

MLP = ("gate", "up")
QKV = ("q", "k", "v")


def _fellows(model: Model, weight: Weight, roles: Sequence[str]) -> tuple[list[Tensor], int] | None:
    """The tensors that are stored fused with this weight, and its place among them."""
    prefix, separator, role = weight.role.rpartition("_")
    fellows = [weight._replace(role=prefix + separator + other) for other in roles]
    if role not in roles or not all(fellow in model.weights for fellow in fellows):
        return None
    tensors = [model.weights[fellow] for fellow in fellows]
    alike = len({(tensor.dtype, tensor.shape[1:]) for tensor in tensors}) == 1
    return (tensors, roles.index(role)) if alike else None


def swap(*roles: str) -> Undoing:
    def undoing(model: Model, numbers: Numbers) -> Mender:
        def mend(weight: Weight) -> Tensor | None:
            found = _fellows(model, weight, roles)
            return found[0][1 - found[1]] if found else None

        return mend

    return undoing


def regroup(roles: Sequence[str], groups: Callable[[int, int], tuple[int, int]]) -> Undoing:
    """A fused matrix was cut apart as if it had another number of groups than it had.

    `groups` takes the slip's number and the natural one, and gives the true and the assumed.
    """

    def undoing(model: Model, numbers: Numbers) -> Mender:
        def mend(weight: Weight) -> Tensor | None:
            if not (found := _fellows(model, weight, roles)):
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
        actual = structs.replace(model.architecture, rope_interleaved=interleaved)
        wanted = structs.replace(actual, rope_interleaved=not interleaved)
        moved = restate(replace(model, architecture=actual), wanted, Findings()).weights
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
    return lambda model, _: lambda w: offset(model.weights[w], amount) if w.is_norm_gain else None


def rank_axis(weight: Weight) -> int | None:
    """The axis along which tensor-parallel ranks divide a weight."""
    if weight.role.endswith(("attention_out", "down")) and weight.role not in ("q_down", "kv_down"):
        return 1 if weight.part == "weight" else None
    return 0 if weight.role.rpartition("_")[2] in (*QKV, *MLP, "embedding", "head") else None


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
    return architecture.num_hidden_layers if field == "layer" else architecture.num_experts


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
