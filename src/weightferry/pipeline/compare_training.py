"""`diff --training-state`: compares the optimizer state of two sources of the same architecture."""

from msgspec import structs

from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.model.edits import losses, with_architecture
from weightferry.pipeline.input import Input
from weightferry.pipeline.slots import following
from weightferry.proof.passes import Pass
from weightferry.proof.results import Comparison, SettingDifference, differing_weights
from weightferry.proof.values import Tolerance, gaps, paired
from weightferry.tensors import Tensor

# Not `lr`: some frameworks record that of the last step, and others that of the next.
_COMPARED = (
    *("step", "iteration", "betas", "eps", "weight_decay", "clip_grad", "batch_size"),
    *("consumed_samples", "schedule"),
)


def with_state_compared(
    of_weights: Comparison, first: Input, second: Input, tolerance: Tolerance, reading: Pass
) -> Comparison:
    """Each tensor of a slot counts as one more weight. A setting that one side lacks is skipped."""
    ours, theirs = first.require_training().settings(), second.require_training().settings()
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


def _slots(found: Input, model: Model | None, reading: Pass) -> dict[str, Tensor]:
    findings = Findings()
    slots = following(found, model, findings)[0]
    reading.enforce(findings.checks)
    return {f"{slot}/{name}": t for slot, tensors in slots.items() for name, t in tensors.items()}
