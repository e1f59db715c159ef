"""Whether two models are the same, and if not, where and why they differ."""

from msgspec.structs import replace

from weightferry.engine import Progress
from weightferry.model import Model, Weight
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
    if ours.tower and theirs.tower:  # no feature states what is inside it
        from weightferry.dialects.hf.spelling import tower_settings

        settings += config_differences(
            tower_settings(first.hf_config), tower_settings(second.hf_config)
        )
    one_is_fp8 = a.is_quantised != b.is_quantised
    result = summary(
        sides, settings, tokenizer, weights, pairs, found, notes, one_is_fp8=one_is_fp8
    )
    return replace(
        result, slips=slips, layers=max(ours.num_hidden_layers, theirs.num_hidden_layers)
    )


def _role_and_layer(weight: Weight) -> tuple[str, int | None]:
    return weight.role + (".bias" if weight.part == "bias" else ""), weight.layer
