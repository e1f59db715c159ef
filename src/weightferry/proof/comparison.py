"""Whether two checkpoints are the same model, and if not, where and why they differ."""

from typing import Any

import msgspec
import numpy as np

from weightferry.engine import Progress
from weightferry.formats.interface import Source
from weightferry.model import Model, Weight
from weightferry.model.comparing import differences_in_use
from weightferry.proof import tokens
from weightferry.proof.aligning import align
from weightferry.proof.explaining import explain
from weightferry.proof.passes import Pass
from weightferry.proof.values import Gap, Tolerance, gaps
from weightferry.tensors import DType, Tensor
from weightferry.tensors.arithmetic import Formula

# The most that rounding to a type changes a value, the coarsest first.
_ROUNDING = {
    DType.bfloat16: "--rtol 0.004 --atol 3e-8",
    DType.float16: "--rtol 0.0005 --atol 3e-8",
    DType.float32: "--rtol 3e-7",
}


class SettingDifference(msgspec.Struct, frozen=True):
    name: str
    a: Any
    b: Any


class WeightDifference(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    role: str
    layer: int | None
    problem: str | None = None  # why there are no values to compare
    values: int = 0
    differing: int = 0  # values outside the tolerance
    largest_error: float | None = None  # None where one side has a NaN or an infinity
    at: tuple[int, ...] = ()
    slip: str | None = None


class FoundSlip(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    meaning: str
    weights: int  # how many of the differing weights it explains
    undo: str | None  # for `--undo`, unless that would change other weights of B too


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """What `diff` found."""

    same: bool
    a: str
    b: str
    settings: list[SettingDifference]
    tokenizer: list[str]  # with the stop tokens
    weights: list[WeightDifference]
    slips: list[FoundSlip]
    layers: int
    weights_compared: int
    parameters_compared: int
    largest_tolerated_error: float
    notes: list[str]


def compare(
    a: Source, b: Source, tolerance: Tolerance, reading: Pass, progress: Progress | None = None
) -> Comparison:
    notes: list[str] = []
    first, second = align(a, b, reading, notes)
    tokenizer = tokens.differences(first, second, notes)
    pairs = paired(first, second)
    found = gaps(pairs, tolerance, reading, progress)
    reading.finish()

    differing = [weight for weight, gap in found.items() if gap.beyond]
    explanations = explain(first, second, differing)
    slip_of = {weight: slip.name for slip, weights, _ in explanations for weight in weights}
    weights = [
        _of_values(weight, pairs[weight][0], found[weight], slip_of.get(weight))
        if weight in pairs
        else _unpaired(weight, first, second)
        for weight in first.weights | second.weights
        if weight not in pairs or found.get(weight, Gap()).beyond
    ]
    unexplained = [weight for weight in differing if weight not in slip_of]
    if unexplained and bool(a.model.fp8) != bool(b.model.fp8):
        notes.append("Only one side is FP8. --rtol 0.07 --atol 1e-4 allows for quantising it.")
    else:
        notes += _on_dtypes(pairs, unexplained)
    ours, theirs = first.architecture, second.architecture
    settings = [
        SettingDifference(name, getattr(ours, name), getattr(theirs, name))
        for name in differences_in_use(ours, theirs)
    ]
    return Comparison(
        same=not (settings or tokenizer or weights),
        a=str(a.folder),
        b=str(b.folder),
        settings=settings,
        tokenizer=tokenizer,
        weights=weights,
        slips=[
            FoundSlip(
                name=slip.name,
                meaning=slip.meaning,
                weights=len(explained),
                undo=str(slip) if exact else None,
            )
            for slip, explained, exact in explanations
        ],
        layers=max(ours.num_hidden_layers, theirs.num_hidden_layers),
        weights_compared=len(pairs),
        parameters_compared=sum(tensor.size for tensor, _ in pairs.values()),
        largest_tolerated_error=max(
            (g.largest for g in found.values() if not g.beyond), default=0.0
        ),
        notes=notes,
    )


def paired(first: Model, second: Model) -> dict[Weight, tuple[Tensor, Tensor]]:
    return {
        weight: (tensor, other)
        for weight, tensor in first.weights.items()
        if (other := second.weights.get(weight)) and other.shape == tensor.shape
    }


def _of_values(weight: Weight, tensor: Tensor, gap: Gap, slip: str | None) -> WeightDifference:
    return WeightDifference(
        name=str(weight),
        role=_role(weight),
        layer=weight.layer,
        values=tensor.size,
        differing=gap.beyond,
        largest_error=gap.largest if np.isfinite(gap.largest) else None,
        at=tuple(map(int, np.unravel_index(gap.at, tensor.shape))),
        slip=slip,
    )


def _unpaired(weight: Weight, first: Model, second: Model) -> WeightDifference:
    ours, theirs = first.weights.get(weight), second.weights.get(weight)
    problem = f"only in {'A' if ours else 'B'}"
    if ours and theirs:
        problem = f"{list(ours.shape)} in A, {list(theirs.shape)} in B"
    return WeightDifference(
        name=str(weight), role=_role(weight), layer=weight.layer, problem=problem
    )


def _role(weight: Weight) -> str:
    return weight.role if weight.part == "weight" else f"{weight.role}.{weight.part}"


def _on_dtypes(pairs: dict[Weight, tuple[Tensor, Tensor]], differing: list[Weight]) -> list[str]:
    casts = dict.fromkeys((a.dtype, b.dtype) for a, b in pairs.values() if a.dtype is not b.dtype)
    notes = ["Some weights are {} in A and {} in B.".format(*types) for types in casts]
    rounded = {
        tensor.dtype
        for a, b in map(pairs.__getitem__, differing)
        if a.dtype is not b.dtype or isinstance(a, Formula) or isinstance(b, Formula)
        for tensor in (a, b)
    }
    if flags := next((flags for dtype, flags in _ROUNDING.items() if dtype in rounded), None):
        notes.append(f"Weights that differ were cast or scaled. {flags} allows for that rounding.")
    return notes
