"""`diff --training-state`: compares the optimizer state of two sources of the same architecture."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from msgspec import structs

from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.model.edits import losses, with_architecture
from weightferry.model.training import TrainingSettings
from weightferry.pipeline.input import Input
from weightferry.pipeline.slots import following
from weightferry.proof.passes import Pass
from weightferry.proof.results import Comparison, SettingDifference, differing_weights
from weightferry.proof.values import Tolerance, gaps, paired
from weightferry.tensors import DType, Tensor
from weightferry.tensors.arithmetic import cast

# Not `lr`: some frameworks record that of the last step, and others that of the next.
_COMPARED = (
    *("step", "iteration", "betas", "eps", "weight_decay", "clip_grad", "batch_size"),
    *("consumed_samples", "schedule"),
)
_HALF_PRECISION = DType.bfloat16, DType.float16


def with_rounded_masters(found: Input, other: Input) -> Input:
    """`found` with its float32 weights rounded wherever `other` has 16 bits.

    A trainer without separate masters stores them as its weights, where another stores rounded
    copies. The masters themselves are compared in full with the rest of the state.
    """

    def rounded(ours: Mapping[Any, Tensor], theirs: Mapping[Any, Tensor]) -> dict[Any, Tensor]:
        narrow = {key: t.dtype for key, t in theirs.items() if t.dtype in _HALF_PRECISION}
        return {
            key: cast(t, narrow[key]) if t.dtype is DType.float32 and key in narrow else t
            for key, t in ours.items()
        }

    if found.known_model and other.known_model:
        weights = rounded(found.model.weights, other.model.weights)
        return found.with_model(replace(found.model, weights=weights))
    state = found.source.state
    state = replace(state, tensors=rounded(state.tensors, other.source.state.tensors))
    return replace(found, source=replace(found.source, state=state))


def with_state_compared(
    of_weights: Comparison, first: Input, second: Input, tolerance: Tolerance, reading: Pass
) -> Comparison:
    """Each tensor of a slot counts as one more weight. A setting that one side lacks is skipped."""
    ours, theirs = (_in_effect(side.require_training().settings()) for side in (first, second))
    pairs = ((name, getattr(ours, name), getattr(theirs, name)) for name in _COMPARED)
    settings = [SettingDifference(*p) for p in pairs if None not in p[1:] and p[1] != p[2]]
    models: list[Model | None] = [None, None]
    if first.known_model and second.known_model:
        sides = first.model, second.model
        rows = min(side.architecture.vocab_size for side in sides)
        common = first.model.architecture.replace(vocab_size=rows)
        if losses(second.model.architecture.replace(vocab_size=rows), common):
            note = "The optimizer states were not compared, since the architectures differ."
            return structs.replace(of_weights, same=False, notes=[*of_weights.notes, note])
        models = [with_architecture(side, common, Findings()) for side in sides]
    a, b = _slots(first, models[0], reading), _slots(second, models[1], reading)
    both = paired(a, b)
    found = gaps(both, tolerance, reading)
    reading.finish()
    differing = differing_weights(a, b, found, lambda name: (name.partition("/")[0], None))
    tolerated = (gap.largest for gap in found.values() if not gap.beyond)
    return structs.replace(
        of_weights,
        same=of_weights.same and not (settings or differing),
        settings=[*of_weights.settings, *settings],
        weights=[*of_weights.weights, *differing.values()],
        largest_tolerated_error=max([of_weights.largest_tolerated_error, *tolerated]),
        notes=[*of_weights.notes, "The optimizer's masters and moments were compared too."],
    )


def _in_effect(settings: TrainingSettings) -> TrainingSettings:
    """Some frameworks record the end of a decay even for a rate that stays constant."""
    if not settings.schedule or settings.schedule.style != "constant":
        return settings
    schedule = structs.replace(settings.schedule, min_lr=0.0, decay_steps=None)
    return structs.replace(settings, schedule=schedule)


def _slots(found: Input, model: Model | None, reading: Pass) -> dict[str, Tensor]:
    findings = Findings()
    slots = following(found, model, findings)[0]
    way_out = "To compare the weights alone, leave out --training-state."
    reading.enforce([check.advising(way_out) for check in findings.checks])
    return {f"{slot}/{name}": t for slot, tensors in slots.items() for name, t in tensors.items()}
