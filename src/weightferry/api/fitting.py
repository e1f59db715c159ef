"""Fits a model to what a target can hold, or says why it would be another model."""

from msgspec.structs import replace

from weightferry.api import precision
from weightferry.errors import RefusedError, some
from weightferry.formats.interface import Format, WriteOptions
from weightferry.model import Architecture, Findings, Model
from weightferry.model.comparing import without_details
from weightferry.model.restating import losses, needs_new_weights, restate
from weightferry.model.stated import show
from weightferry.model.weights import shapes

# Losses that --accept is not the word for.
_WAYS_OUT = {
    "has_head": "The source has no output head, and {target} needs one. If its head was tied to "
    "the embedding, pass --set tie_word_embeddings=true; for a random one, --init-head.",
    "vision": "{target} cannot hold this model's vision tower. To convert the language model "
    "alone, pass --text-only.",
}


def fit_to(
    writer: Format,
    target: str,
    model: Model,
    options: WriteOptions,
    dtype: str | None,
    findings: Findings,
) -> Model:
    ours, held = model.architecture, writer.nearest(model, options)
    wanted = precision.named(dtype, target)
    writer.raise_objections(model, findings)
    _object_to_losses(ours, held, target, options.model, findings)
    findings.stop_if_refused()
    if held.max_position_embeddings < ours.max_position_embeddings:
        findings.note(
            f"The length is written as {held.max_position_embeddings:,}, not "
            f"{ours.max_position_embeddings:,}: beyond that, {target} does not chunk attention and "
            "raise its temperature as the model does. Converting back restores the full length."
        )
    precision.announce(model, wanted, findings)
    unpadded = replace(held, vocab_size=min(ours.vocab_size, held.vocab_size))
    model = restate(precision.keep_unrounded(model, wanted), unpadded, findings)
    # The padding comes last, since it is the mean of the rows as they are written.
    return restate(precision.apply(model, wanted, target, findings), held, findings)


def _object_to_losses(
    ours: Architecture, held: Architecture, target: str, family: str | None, findings: Findings
) -> None:
    """`held` is the target's nearest architecture, and `family` the one that the user asked for."""
    lost = without_details(losses(ours, held))
    holder = f"{target} as {family}" if family else target
    contrasts = {
        name: f"The model has {name} = {show(getattr(ours, name))}, and the nearest that "
        f"{holder} can hold is {show(getattr(held, name))}, which computes something else."
        for name in lost
        if name not in _WAYS_OUT
    }
    if lost and needs_new_weights(ours, held):
        reasons = [findings.objected_to.get(name, text) for name, text in contrasts.items()]
        way_out = "Leave --model out." if family else "Choose another target."
        raise RefusedError(
            "\n".join([*reasons, f"No flag helps: the weights would not fit. {way_out}"])
        )

    findings.refusals += [
        _WAYS_OUT[name].format(target=target) for name in lost if name in _WAYS_OUT
    ]
    for name, contrast in contrasts.items():
        if name not in findings.objected_to:
            findings.object_to(name, contrast)
    if contrasts.keys() - findings.accept and not _WAYS_OUT.keys() & lost:
        kept = shapes(held)
        if homeless := [weight for weight in shapes(ours) if weight not in kept]:
            findings.refusals.append(
                f"That leaves out trained weights, which converting back cannot restore: "
                f"{some(homeless, 2)}."
            )
