"""The known slips: ways in which converters, and forks with private conventions, misplace weights.

Each is declared once, as its own undoing. `diff` looks for the one that makes B equal A, `check`
for the one that lowers the loss, and `--undo` applies it. A slip is spelt

    NAME[:NUMBER,...][@WHERE,...]        gate-up-per-rank:4      transposed@q,0,1

where each WHERE is a role or a layer.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from weightferry.errors import UsageError, suggestion
from weightferry.findings import Findings
from weightferry.model import Model, Weight
from weightferry.model.params import GATE_UP, QKV
from weightferry.proof.undoings import (
    Mender,
    Numbers,
    Undoing,
    count_of,
    regroup,
    reorder,
    reorder_ranks,
    shift_norms,
    swap,
    swap_rope_layout,
    transpose,
)

_RANKS = [(2,), (4,), (8,)]


class _Kind(NamedTuple):
    meaning: str
    undoing: Undoing
    takes: str = ""  # "N", or an "ORDER" that says where each item is now
    usual: Sequence[Numbers] = ((),)  # the numbers that are worth a blind try


KINDS = {
    "gate-up-swapped": _Kind("the MLP's gate and up matrices are swapped", swap(*GATE_UP)),
    "gate-up-interleaved": _Kind(
        "gate and up were fused row by row, but cut apart in the middle",
        regroup(GATE_UP, lambda _, rows: (rows, 1)),
    ),
    "gate-up-per-rank": _Kind(
        "each of N ranks held its gate rows and then its up rows, but the joined matrix was cut "
        "apart in the middle",
        regroup(GATE_UP, lambda ranks, _: (ranks, 1)),
        "N",
        _RANKS,
    ),
    "gate-up-unsharded": _Kind(
        "all gate rows came before all up rows, but each of N ranks was taken to hold both",
        regroup(GATE_UP, lambda ranks, _: (1, ranks)),
        "N",
        _RANKS[1:],  # on two ranks this is the slip above
    ),
    "rope-interleaved": _Kind(
        "the RoPE rows of q and k are interleaved in pairs, where each head should have two halves",
        swap_rope_layout(interleaved=True),
    ),
    "rope-deinterleaved": _Kind(
        "the RoPE rows of q and k were moved from interleaved pairs to halves once too often",
        swap_rope_layout(interleaved=False),
    ),
    "qkv-grouped": _Kind(
        "the fused QKV matrix was grouped by key/value head, but cut apart as all q, all k, all v",
        regroup(QKV, lambda _, heads: (heads, 1)),
    ),
    "qkv-ungrouped": _Kind(
        "the fused QKV matrix was all q, all k, all v, but taken to be grouped by key/value head",
        regroup(QKV, lambda _, heads: (1, heads)),
    ),
    "qkv-per-rank": _Kind(
        "each of N ranks held its q, k and v, but the joined QKV matrix was taken to be grouped "
        "by key/value head",
        regroup(QKV, lambda ranks, heads: (ranks, heads)),
        "N",
        _RANKS,
    ),
    "k-v-swapped": _Kind("the key and value matrices are swapped", swap("k", "v")),
    "transposed": _Kind("matrices are transposed", transpose),
    "norms-plus-one": _Kind("the norm weights are too large by one", shift_norms(-1.0)),
    "norms-minus-one": _Kind("the norm weights are too small by one", shift_norms(1.0)),
    "experts-sorted-as-text": _Kind(
        "experts are out of order, sorted as text: 0, 1, 10, 11, 2", reorder("expert")
    ),
    "layers-sorted-as-text": _Kind(
        "layers are out of order, sorted as text: 0, 1, 10, 11, 2", reorder("layer")
    ),
    "rank-order": _Kind("tensor-parallel ranks are out of order", reorder_ranks, "ORDER", ()),
    "expert-order": _Kind("experts are out of order", reorder("expert"), "ORDER", ()),
    "layer-order": _Kind("layers are out of order", reorder("layer"), "ORDER", ()),
}

_SPELLING = re.compile(
    r"([\w-]+)(?::(\d{1,9}(?:,\d{1,9})*))?(?:@(\w{1,64}(?:,\w{1,64})*))?", re.ASCII
)


class Slip(NamedTuple):
    """One known mistake of converters, and the weights that it is confined to."""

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
