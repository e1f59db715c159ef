"""Fits a model to what a target can hold, or says why it would be another model."""

from dataclasses import replace

from weightferry.api import precision
from weightferry.formats.interface import Format, WriteOptions
from weightferry.model import Architecture, Findings, Model
from weightferry.model.comparing import without_details
from weightferry.model.restating import losses, needs_new_weights, restate, untied_if_needed
from weightferry.model.stated import show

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
    writer.raise_objections(model, findings)
    held = untied_if_needed(
        model.architecture, lambda a: writer.nearest(replace(model, architecture=a), options)
    )
    return fit(model, held, target, dtype, findings)


def fit(
    model: Model, held: Architecture, target: str, dtype: str | None, findings: Findings
) -> Model:
    """`held` is the target's nearest architecture."""
    ours, wanted = model.architecture, precision.named(dtype, target)
    lost = without_details(losses(ours, held))
    hopeless = lost and needs_new_weights(ours, held)
    for name in lost:
        contrast = (
            f"The model has {name} = {show(getattr(ours, name))}, and the nearest that "
            f"{target} can hold is {show(getattr(held, name))}, which computes something else."
        )
        if name in _WAYS_OUT:
            findings.refusals.append(_WAYS_OUT[name].format(target=target))
        elif hopeless:
            findings.refusals.append(f"{contrast} Choose another target.")
        elif name not in findings.objected_to:
            findings.object_to(name, contrast)
    if held.max_position_embeddings < ours.max_position_embeddings:
        findings.note(
            f"The length is written as {held.max_position_embeddings:,}, not "
            f"{ours.max_position_embeddings:,}: beyond that, {target} does not chunk attention and "
            "raise its temperature as the model does. Converting back restores the full length."
        )
    findings.stop_if_refused()
    precision.announce(model, wanted, findings)
    model = restate(precision.keep_unrounded(model, wanted), held, findings)
    return precision.apply(model, wanted, target, findings)
