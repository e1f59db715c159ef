"""The fourth stage: fits a model to what the target can hold, or says why it would be another."""

from dataclasses import replace

from weightferry.codecs import Quantisation
from weightferry.errors import RefusedError, show, some
from weightferry.findings import Findings
from weightferry.model import Architecture, Model, Weight
from weightferry.model.blocks import MIXERS
from weightferry.model.blocks.towers import NO_TOWERS
from weightferry.model.edits import losses, missing_kinds, needs_new_weights, with_architecture
from weightferry.pipeline.target import Target
from weightferry.pipeline.transform import dtype, heads

# Losses that have a way out of their own, in place of --accept. The first that applies is given.
_WAYS_OUT = {
    "value_head": "{target} has no place for a value head beside the language model's. To leave "
    "it out, pass --drop 'v_head.*'.",
    "num_labels": "{target} has no place for this model's score head. The formats hf and megatron "
    "have. To take the layers alone, under a random language-model head, pass --init-head.",
    "has_head": "The source has no output head, and {target} needs one. If its head was tied to "
    "the embedding, pass --set tie_word_embeddings=true; for a random one, --init-head.",
}
# The logits do not depend on these layers, so leaving them out is a real way on.
_PREDICTION_LAYERS = "num_nextn_predict_layers", "dense_prediction_layer"


def with_heads_for(model: Model, target: Target, findings: Findings) -> Model:
    if target.init_head:
        model = heads.with_random_head(model, findings)
    return target.format.dialect.without_head(model, findings) if target.headless else model


def fit(
    model: Model,
    source: Quantisation | None,
    target: Target,
    findings: Findings,
    as_read: Model | None = None,
) -> Model:
    """`source` says how the source was quantised. `as_read` is the model before `--text-only`."""
    dialect = target.format.dialect
    ours, held = model.architecture, dialect.nearest(model)
    dialect.raise_objections(model, findings)
    _object_to_losses(model, held, target, findings, as_read or model)
    if source and not target.dtype and not target.format.holds_quantised:
        findings.refusals.append(
            f"The source is {source.title}, and {target.name} has no place for its scales. To "
            "dequantise it while converting, pass --dtype bfloat16."
        )
    findings.stop_if_refused()
    if held.max_position_embeddings < ours.max_position_embeddings:
        findings.warn(
            f"max_position_embeddings is written as {held.max_position_embeddings:,}, not "
            f"{ours.max_position_embeddings:,}. Beyond that length the model chunks its attention "
            f"and raises its temperature, which {target.name} cannot do. Converting back restores "
            "the full length."
        )
    if target.dtype:
        model = dtype.before_edits(model, source, target.dtype, findings)
        unpadded = held.replace(vocab_size=min(ours.vocab_size, held.vocab_size))
        model = with_architecture(model, unpadded, findings)
        model = dtype.after_edits(model, target.dtype)
    elif target.scheme:
        from weightferry.pipeline.transform import quantise

        model = quantise.before_edits(model, source, findings)
    # After the cast, since padding is the mean of the rows as they are written.
    return with_architecture(model, held, findings)


def _object_to_losses(
    model: Model, held: Architecture, target: Target, findings: Findings, as_read: Model
) -> None:
    """`held` is the target's nearest architecture."""
    ours = model.architecture
    if not (lost := losses(ours, held)):
        return
    holder = f"{target.name} as {target.family}" if target.family else target.name
    if ours.has_tower and not NO_TOWERS.keys().isdisjoint(lost):
        # --text-only is offered only if the language model alone can be converted.
        text = replace(model, architecture=ours.replace(**NO_TOWERS))
        _object_to_losses(text, target.format.dialect.nearest(text), target, findings.copy(), text)
        findings.refusals.append(
            f"{holder} cannot hold this model's vision tower, so pass --text-only to convert the "
            "language model alone."
        )
        return

    settings = [name for name in lost if name not in _WAYS_OUT]
    if obstacle := _obstacle(ours, held, settings, holder, findings):
        if settings and findings.objected_to.keys() >= {*settings}:  # a dialect has better advice
            raise RefusedError("\n".join(findings.objected_to[name] for name in settings))
        whole = as_read.architecture
        is_text_only = whole.has_tower and not ours.has_tower
        if is_text_only and not losses(whole, target.format.dialect.nearest(as_read)):
            raise RefusedError(
                f"{holder} holds this model only with its tower, so leave --text-only out."
            )
        way_out = "leave --model out" if target.family else "choose another target"
        raise RefusedError(f"{obstacle}, so {way_out}.")
    own_way = next((text for name, text in _WAYS_OUT.items() if name in lost), None)
    if own_way:
        findings.refusals.append(own_way.format(target=holder))
    for name in settings:
        if name in _PREDICTION_LAYERS and not getattr(held, name):
            _object_to_prediction_layers(name, holder, findings)
        elif name not in findings.objected_to:  # a dialect's own advice is kept
            findings.object_to(name, _contrast(name, ours, held, holder))
    unaccepted = set(settings) - {*findings.accept, *_PREDICTION_LAYERS}
    if unaccepted and not own_way and (homeless := _weights_without_a_place(ours, held)):
        findings.refusals.append(
            f"That leaves out trained weights, which converting back cannot restore: "
            f"{some(homeless, 2)}."
        )


def _obstacle(
    ours: Architecture, held: Architecture, settings: list[str], holder: str, findings: Findings
) -> str | None:
    """Why no `--accept` is offered for these lost settings, or None if one is a real way out.

    It is none if the weights would not fit, if it takes several flags, or if it would turn the
    model's layers into another kind. A user who names every setting may still do the last two.
    """
    misfits = needs_new_weights(ours, held)
    if not misfits and set(settings) <= set(findings.accept):
        return None
    for kind in missing_kinds(ours, held):
        name = next(iter(kind.placed_by), "")
        if name in settings and (kind in MIXERS or (misfits and name not in _PREDICTION_LAYERS)):
            value = show(getattr(ours, name))
            return f"The model has {name} = {value}, and {holder} has no place for {kind.title}"
    unexplained = set(settings) - {*findings.objected_to, *_PREDICTION_LAYERS}
    if len(unexplained) > 1 or (misfits and len(settings) > 1):
        return f"The model has {some(settings)}, which {holder} cannot hold"
    if misfits and settings:
        value = show(getattr(ours, settings[0]))
        return f"The model has {settings[0]} = {value}, which {holder} cannot hold"
    return f"{holder} would need weights that the model lacks" if misfits else None


def _contrast(name: str, ours: Architecture, held: Architecture, holder: str) -> str:
    return (
        f"The model has {name} = {show(getattr(ours, name))}, and the nearest that {holder} can "
        f"hold is {show(getattr(held, name))}, which computes something else."
    )


def _object_to_prediction_layers(name: str, holder: str, findings: Findings) -> None:
    reason = f"{holder} has no place for this model's prediction layers"
    if name in findings.accept:
        findings.object_to(name, f"{reason}.")
    else:
        findings.objected_to[name] = f"{reason}."
        findings.refusals.append(
            f"{reason}, which its logits do not depend on, so pass --accept {name} to leave them "
            "out for good."
        )


def _weights_without_a_place(ours: Architecture, held: Architecture) -> list[Weight]:
    kept = held.shapes()
    return [weight for weight in ours.shapes() if weight not in kept]
