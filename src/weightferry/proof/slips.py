"""The known slips: ways in which converters, and forks with private conventions, misplace weights.

Each is declared once, as its own undoing. `diff` looks for the one that makes B equal A, `check`
for the one that lowers the loss, and `--undo` applies it. A slip is spelt

    NAME[:NUMBER,...][@WHERE,...]        gate-up-per-rank:4      transposed@q,0,1

where each WHERE is a role or a layer.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from weightferry.errors import UsageError, suggestion
from weightferry.model import Architecture, Findings, Model, Weight
from weightferry.model.restating import restate
from weightferry.model.rules import fuse, unfuse
from weightferry.tensors import Tensor, concat
from weightferry.tensors.arithmetic import offset

Numbers = tuple[int, ...]
# A weight as it should be, or None where the slip leaves it alone.
Mender = Callable[[Weight], Tensor | None]
Undoing = Callable[[Model, Numbers], Mender]

_MLP = ("gate", "up")
_QKV = ("q", "k", "v")
_RANKS = [(2,), (4,), (8,)]


def _fellows(model: Model, weight: Weight, roles: Sequence[str]) -> tuple[list[Tensor], int] | None:
    """The tensors that are stored fused with this weight, and its place among them."""
    prefix, separator, role = weight.role.rpartition("_")
    fellows = [weight._replace(role=prefix + separator + other) for other in roles]
    if role not in roles or not all(fellow in model.weights for fellow in fellows):
        return None
    tensors = [model.weights[fellow] for fellow in fellows]
    alike = len({(tensor.dtype, tensor.shape[1:]) for tensor in tensors}) == 1
    return (tensors, roles.index(role)) if alike else None


def _swap(*roles: str) -> Undoing:
    def undoing(model: Model, numbers: Numbers) -> Mender:
        def mend(weight: Weight) -> Tensor | None:
            found = _fellows(model, weight, roles)
            return found[0][1 - found[1]] if found else None

        return mend

    return undoing


def _regroup(roles: Sequence[str], groups: Callable[[int, int], tuple[int, int]]) -> Undoing:
    """A fused matrix was cut apart as if it had another number of groups than it had.

    `groups` takes the slip's number and the natural one, and gives the true and the assumed.
    """

    def undoing(model: Model, numbers: Numbers) -> Mender:
        def mend(weight: Weight) -> Tensor | None:
            if not (found := _fellows(model, weight, roles)):
                return None
            tensors, place = found
            rows = [tensor.shape[0] for tensor in tensors]
            natural = model.architecture.num_key_value_heads if roles == _QKV else rows[0]
            true, assumed = groups(numbers[0] if numbers else 0, natural)
            if true == assumed or not true * assumed or any(n % true or n % assumed for n in rows):
                return None
            return unfuse(fuse(tensors, assumed), rows, true)[place]

        return mend

    return undoing


def _rope(*, interleaved: bool) -> Undoing:
    def undoing(model: Model, numbers: Numbers) -> Mender:
        actual = structs.replace(model.architecture, rope_interleaved=interleaved)
        wanted = structs.replace(actual, rope_interleaved=not interleaved)
        moved = restate(replace(model, architecture=actual), wanted, Findings()).weights
        return {w: tensor for w, tensor in moved.items() if tensor is not model.weights[w]}.get

    return undoing


def _transpose(model: Model, numbers: Numbers) -> Mender:
    def mend(weight: Weight) -> Tensor | None:
        tensor = model.weights[weight]
        if weight.layer is None or len(tensor.shape) != 2 or 1 in tensor.shape:
            return None
        return tensor.reshape(tensor.shape[::-1]).permute(1, 0)

    return mend


def _shift_norms(amount: float) -> Undoing:
    return lambda model, _: lambda w: offset(model.weights[w], amount) if w.is_norm_gain else None


def rank_axis(weight: Weight) -> int | None:
    """The axis along which tensor-parallel ranks divide a weight."""
    if weight.role.endswith(("attention_out", "down")) and weight.role not in ("q_down", "kv_down"):
        return 1 if weight.part == "weight" else None
    return 0 if weight.role.rpartition("_")[2] in (*_QKV, *_MLP, "embedding", "head") else None


def _reorder_ranks(model: Model, order: Numbers) -> Mender:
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


def _reorder(field: str) -> Undoing:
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


class _Kind(NamedTuple):
    meaning: str
    undoing: Undoing
    takes: str = ""  # "N", or an "ORDER" that says where each item is now
    usual: Sequence[Numbers] = ((),)  # the numbers that are worth a blind try


KINDS = {
    "gate-up-swapped": _Kind("the MLP's gate and up matrices are swapped", _swap(*_MLP)),
    "gate-up-interleaved": _Kind(
        "gate and up were fused row by row, but cut apart in the middle",
        _regroup(_MLP, lambda _, rows: (rows, 1)),
    ),
    "gate-up-per-rank": _Kind(
        "each of N ranks held its gate rows and then its up rows, but the joined matrix was cut "
        "apart in the middle",
        _regroup(_MLP, lambda ranks, _: (ranks, 1)),
        "N",
        _RANKS,
    ),
    "gate-up-unsharded": _Kind(
        "all gate rows came before all up rows, but each of N ranks was taken to hold both",
        _regroup(_MLP, lambda ranks, _: (1, ranks)),
        "N",
        _RANKS[1:],  # on two ranks this is the slip above
    ),
    "rope-interleaved": _Kind(
        "the RoPE rows of q and k are interleaved in pairs, where each head should have two halves",
        _rope(interleaved=True),
    ),
    "rope-deinterleaved": _Kind(
        "the RoPE rows of q and k were moved from interleaved pairs to halves once too often",
        _rope(interleaved=False),
    ),
    "qkv-grouped": _Kind(
        "the fused QKV matrix was grouped by key/value head, but cut apart as all q, all k, all v",
        _regroup(_QKV, lambda _, heads: (heads, 1)),
    ),
    "qkv-ungrouped": _Kind(
        "the fused QKV matrix was all q, all k, all v, but taken to be grouped by key/value head",
        _regroup(_QKV, lambda _, heads: (1, heads)),
    ),
    "qkv-per-rank": _Kind(
        "each of N ranks held its q, k and v, but the joined QKV matrix was taken to be grouped "
        "by key/value head",
        _regroup(_QKV, lambda ranks, heads: (ranks, heads)),
        "N",
        _RANKS,
    ),
    "k-v-swapped": _Kind("the key and value matrices are swapped", _swap("k", "v")),
    "transposed": _Kind("matrices are transposed", _transpose),
    "norms-plus-one": _Kind("the norm weights are too large by one", _shift_norms(-1.0)),
    "norms-minus-one": _Kind("the norm weights are too small by one", _shift_norms(1.0)),
    "experts-sorted-as-text": _Kind(
        "experts are out of order, sorted as text: 0, 1, 10, 11, 2", _reorder("expert")
    ),
    "layers-sorted-as-text": _Kind(
        "layers are out of order, sorted as text: 0, 1, 10, 11, 2", _reorder("layer")
    ),
    "rank-order": _Kind("tensor-parallel ranks are out of order", _reorder_ranks, "ORDER", ()),
    "expert-order": _Kind("experts are out of order", _reorder("expert"), "ORDER", ()),
    "layer-order": _Kind("layers are out of order", _reorder("layer"), "ORDER", ()),
}

_SPELLING = re.compile(
    r"([\w-]+)(?::(\d{1,9}(?:,\d{1,9})*))?(?:@(\w{1,64}(?:,\w{1,64})*))?", re.ASCII
)


class Slip(NamedTuple):
    name: str
    numbers: Numbers = ()
    roles: tuple[str, ...] = ()  # none means all
    layers: Numbers = ()

    @classmethod
    def parse(cls, text: str) -> "Slip":
        match = _SPELLING.fullmatch("".join(text.lower().split()))
        name = match[1].replace("_", "-") if match else text
        if not match or name not in KINDS:
            raise UsageError(
                f"--undo {text} names no slip.{suggestion(name, KINDS)} "
                f"The slips are {', '.join(KINDS)}."
            )
        numbers = tuple(map(int, match[2].split(","))) if match[2] else ()
        takes = KINDS[name].takes
        fits, example = {
            "": (not numbers, name),
            "N": (len(numbers) == 1, f"{name}:4"),
            "ORDER": (numbers and sorted(numbers) == list(range(len(numbers))), f"{name}:1,0,2"),
        }[takes]
        if not fits:
            raise UsageError(f"--undo {text} has the wrong numbers. Write it like {example}.")
        places = match[3].split(",") if match[3] else []
        roles = tuple(place for place in places if not place.isdecimal())
        return cls(name, numbers, roles, tuple(int(p) for p in places if p.isdecimal()))

    def __str__(self) -> str:
        numbers = ",".join(map(str, self.numbers))
        places = ",".join(map(str, (*self.roles, *self.layers)))
        return self.name + (numbers and f":{numbers}") + (places and f"@{places}")

    @property
    def meaning(self) -> str:
        meaning = KINDS[self.name].meaning
        return meaning.replace(" N ", f" {self.numbers[0]} ") if self.numbers else meaning

    def mender(self, model: Model) -> Mender:
        mend = KINDS[self.name].undoing(model, self.numbers)
        return lambda weight: mend(weight) if self.covers(weight) else None

    def covers(self, weight: Weight) -> bool:
        return weight.role in (self.roles or [weight.role]) and (
            not self.layers or weight.layer in self.layers
        )


def usual() -> Iterator[Slip]:
    return (Slip(name, numbers) for name, kind in KINDS.items() for numbers in kind.usual)


def undo(model: Model, spellings: Iterable[str], findings: Findings) -> Model:
    for slip in map(Slip.parse, spellings):
        _require_places(slip, model)
        mend = slip.mender(model)
        mended = {weight: tensor for weight in model.weights if (tensor := mend(weight))}
        if not mended:
            raise UsageError(f"--undo {slip} fits no weight of this model. Leave it out.")
        findings.note(f"Undid {slip} in {len(mended):,} weights.")
        model = replace(model, weights=model.weights | mended)
    return model


def _require_places(slip: Slip, model: Model) -> None:
    roles = dict.fromkeys(weight.role for weight in model.weights)
    layers = {weight.layer for weight in model.weights}
    for place in (*slip.roles, *slip.layers):
        if place not in roles and place not in layers:
            raise UsageError(
                f"--undo {slip}: this model has no role or layer {place}. It has "
                f"{model.architecture.num_hidden_layers} layers and the roles {', '.join(roles)}."
            )
    field = slip.name.removesuffix("-order")
    if field in ("layer", "expert") and len(slip.numbers) != count_of(field, model.architecture):
        raise UsageError(
            f"--undo {slip} must list all {count_of(field, model.architecture)} {field}s."
        )
