"""Whether two models are the same, and if not, where and why they differ."""

import dataclasses
from typing import Any

from msgspec.structs import replace

from weightferry.dialects.common import tower_settings
from weightferry.engine import Progress
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Model, Weight, parameters_by_dtype
from weightferry.model.compare import differences_in_use
from weightferry.proof import tokens
from weightferry.proof.aligning import align
from weightferry.proof.by_name import config_differences
from weightferry.proof.explaining import explain
from weightferry.proof.passes import Pass
from weightferry.proof.results import (
    Comparison,
    FoundSlip,
    SettingDifference,
    differing_weights,
    summary,
)
from weightferry.proof.values import Tolerance, gaps, paired
from weightferry.tensors import DType


def compare(
    a: Model,
    b: Model,
    sides: tuple[str, str],
    tolerance: Tolerance,
    reading: Pass,
    progress: Progress | None = None,
) -> Comparison:
    """`sides` has what the result calls the two."""
    notes: list[str] = []
    first, second = align(a, b, reading, notes)
    first, second = _without_lone_unused(first, second), _without_lone_unused(second, first)
    tokenizer = tokens.differences(
        (first.files, first.hf_config), (second.files, second.hf_config), notes
    )
    pairs = paired(first.weights, second.weights)
    found = gaps(pairs, tolerance, reading, progress)
    reading.finish()

    weights = differing_weights(first.weights, second.weights, found, _role_and_layer)
    slips = []
    for slip, explained, exact in explain(first, second, [w for w in weights if w in pairs]):
        weights |= {weight: replace(weights[weight], slip=slip.name) for weight in explained}
        undo = str(slip) if exact else None
        slips.append(
            FoundSlip(name=slip.name, meaning=slip.meaning, weights=len(explained), undo=undo)
        )
    ours, theirs = first.architecture, second.architecture
    settings = [
        SettingDifference(name, getattr(ours, name), getattr(theirs, name))
        for name in differences_in_use(ours, theirs)
    ]
    if ours.has_tower and theirs.has_tower:
        settings += config_differences(_of_tower(first, sides[0]), _of_tower(second, sides[1]))
    one_is_fp8 = _has_fp8(a) != _has_fp8(b)
    result = summary(
        sides, settings, tokenizer, weights, pairs, found, notes, one_is_fp8=one_is_fp8
    )
    return replace(
        result, slips=slips, layers=max(ours.num_hidden_layers, theirs.num_hidden_layers)
    )


def _without_lone_unused(model: Model, other: Model) -> Model:
    """A weight that the model never uses is no difference if only one side stores it."""
    lone = {
        w for w in model.weights.keys() - other.weights.keys() if model.architecture.param(w).unused
    }
    kept = {weight: tensor for weight, tensor in model.weights.items() if weight not in lone}
    return dataclasses.replace(model, weights=kept)


def _has_fp8(model: Model) -> bool:
    return str(DType.float8_e4m3fn) in parameters_by_dtype(model.weights.values())


def _of_tower(model: Model, where: str) -> dict[str, Any]:
    """The settings of a tower that no feature states."""
    return tower_settings.complete(model.architecture, TypedConfig(model.hf_config, where))


def _role_and_layer(weight: Weight) -> tuple[str, int | None]:
    return weight.role + (".bias" if weight.part == "bias" else ""), weight.layer
