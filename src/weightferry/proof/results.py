"""What `diff` returns, and how it is put together from the gaps between tensors."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from weightferry.proof.values import Gap
from weightferry.tensors import DType, Tensor
from weightferry.tensors.arithmetic import Formula

Name = TypeVar("Name")

# The most that rounding to a type changes a value, the coarsest first.
_ROUNDING = {
    DType.bfloat16: "--rtol 0.004 --atol 3e-8",
    DType.float16: "--rtol 0.0005 --atol 3e-8",
    DType.float32: "--rtol 3e-7",
}


class SettingDifference(msgspec.Struct, frozen=True):
    """A setting, with its value on each side."""

    name: str
    a: Any
    b: Any


class WeightDifference(msgspec.Struct, frozen=True, kw_only=True):
    """A weight that differs beyond the tolerance, or that only one side has."""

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
    """A known mistake of converters that explains some of the differences."""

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
    layers: int  # 0 if the comparison was by name
    weights_compared: int
    parameters_compared: int
    largest_tolerated_error: float
    notes: list[str]


def differing_weights(
    first: Mapping[Name, Tensor],
    second: Mapping[Name, Tensor],
    found: Mapping[Name, Gap],
    role_and_layer: Callable[[Name], tuple[str, int | None]],
) -> dict[Name, WeightDifference]:
    differing = {}
    for name in {**first, **second}:
        ours, theirs, gap = first.get(name), second.get(name), found.get(name, Gap())
        details: dict[str, Any]
        if not ours or not theirs:
            details = {"problem": f"only in {'A' if ours else 'B'}"}
        elif ours.shape != theirs.shape:
            details = {"problem": f"{list(ours.shape)} in A, {list(theirs.shape)} in B"}
        elif gap.beyond:
            details = {
                "values": ours.size,
                "differing": gap.beyond,
                "largest_error": gap.largest if np.isfinite(gap.largest) else None,
                "at": tuple(map(int, np.unravel_index(gap.at, ours.shape))) if ours.shape else (),
            }
        else:
            continue
        role, layer = role_and_layer(name)
        differing[name] = WeightDifference(name=str(name), role=role, layer=layer, **details)
    return differing


def summary(
    sides: tuple[object, object],
    settings: list[SettingDifference],
    tokenizer: list[str],
    weights: Mapping[Name, WeightDifference],
    pairs: Mapping[Name, tuple[Tensor, Tensor]],
    found: Mapping[Name, Gap],
    notes: list[str],
    *,
    one_is_fp8: bool = False,
) -> Comparison:
    unexplained = [pairs[n] for n, weight in weights.items() if n in pairs and not weight.slip]
    if unexplained and one_is_fp8:
        on_dtypes = ["Only one side is FP8. --rtol 0.07 --atol 1e-4 allows for quantising it."]
    else:
        on_dtypes = _on_dtypes(list(pairs.values()), unexplained)
    tolerated = (gap.largest for gap in found.values() if not gap.beyond)
    return Comparison(
        same=not (settings or tokenizer or weights),
        a=str(sides[0]),
        b=str(sides[1]),
        settings=settings,
        tokenizer=tokenizer,
        weights=list(weights.values()),
        slips=[],
        layers=0,
        weights_compared=len(pairs),
        parameters_compared=sum(tensor.size for tensor, _ in pairs.values()),
        largest_tolerated_error=max(tolerated, default=0.0),
        notes=notes + on_dtypes,
    )


def _on_dtypes(
    pairs: list[tuple[Tensor, Tensor]], differing: list[tuple[Tensor, Tensor]]
) -> list[str]:
    casts = dict.fromkeys((a.dtype, b.dtype) for a, b in pairs if a.dtype is not b.dtype)
    notes = ["Some weights are {} in A and {} in B.".format(*types) for types in casts]
    rounded = {
        tensor.dtype
        for a, b in differing
        if a.dtype is not b.dtype or isinstance(a, Formula) or isinstance(b, Formula)
        for tensor in (a, b)
    }
    if flags := next((flags for dtype, flags in _ROUNDING.items() if dtype in rounded), None):
        notes.append(f"Weights that differ were cast or scaled. {flags} allows for that rounding.")
    return notes
