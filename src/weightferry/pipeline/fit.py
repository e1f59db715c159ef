"""The fourth stage: fits a model to what the target can hold, or says why it would be another."""

from weightferry.codecs import Quantisation
from weightferry.errors import RefusedError, show, some
from weightferry.findings import Findings
from weightferry.model import Architecture, Model, Weight
from weightferry.model.blocks.base import Block
from weightferry.model.edits import losses, missing_kinds, needs_new_weights, with_architecture
from weightferry.pipeline.target import Target
from weightferry.pipeline.transform import dtype, heads

_TOWER = (
    "{target} cannot hold this model's vision tower. To convert the language model alone, pass "
    "--text-only."
)
# Losses that have a way out of their own, in place of --accept. The first that applies is given.
_WAYS_OUT = {
    "vision": _TOWER,
    "tower": _TOWER,
    "deepstack_vision": _TOWER,
    "value_head": "{target} has no place for a value head beside the language model's. To leave "
    "it out, pass --drop 'v_head.*'.",
    "num_labels": "{target} has no place for this model's score head. The formats hf and megatron "
    "have. To take the layers alone, under a random language-model head, pass --init-head.",
    "has_head": "The source has no output head, and {target} needs one. If its head was tied to "
    "the embedding, pass --set tie_word_embeddings=true; for a random one, --init-head.",
}


def with_heads_for(model: Model, target: Target, findings: Findings) -> Model:
    if target.init_head:
        model = heads.with_random_head(model, findings)
    return target.format.dialect.without_head(model, findings) if target.headless else model


def fit(model: Model, source: Quantisation | None, target: Target, findings: Findings) -> Model:
    """`source` says how the source was quantised, if it was."""
    dialect = target.format.dialect
    ours, held = model.architecture, dialect.nearest(model)
    dialect.raise_objections(model, findings)
    _object_to_losses(ours, held, target, findings)
    if source and not target.dtype and not target.format.holds_quantised:
        findings.refusals.append(
            f"The source is {source.title}, and {target.name} has no place for its scales. To "
            "dequantise it while converting, pass --dtype bfloat16."
        )
    findings.stop_if_refused()
    if held.max_position_embeddings < ours.max_position_embeddings:
        findings.note(
            f"The length is written as {held.max_position_embeddings:,}, not "
            f"{ours.max_position_embeddings:,}: beyond that, {target.name} does not chunk "
            "attention and raise its temperature as the model does. Converting back restores the "
            "full length."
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
    ours: Architecture, held: Architecture, target: Target, findings: Findings
) -> None:
    """`held` is the target's nearest architecture."""
    lost = losses(ours, held)
    holder = f"{target.name} as {target.family}" if target.family else target.name
    contrasts = {
        name: f"The model has {name} = {show(getattr(ours, name))}, and the nearest that "
        f"{holder} can hold is {show(getattr(held, name))}, which computes something else."
        for name in lost
        if name not in _WAYS_OUT
    }
    way_out = "Leave --model out." if target.family else "Choose another target."
    misfits = bool(lost) and needs_new_weights(ours, held)
    if misfits and (lacking := _of_missing_kind(ours, missing_kinds(ours, held), lost, holder)):
        contrasts = lacking
    unaccepted = contrasts.keys() - findings.accept
    homeless = _weights_without_a_place(ours, held) if unaccepted else []
    own_way = next((text for name, text in _WAYS_OUT.items() if name in lost), None)

    # A long list of --accept flags, or one that gives up trained weights, is no real way out.
    most_flags = 1 if misfits or (homeless and not own_way) else 2
    unexplained = contrasts.keys() - findings.objected_to  # a dialect's own advice is kept
    if len(unexplained) > most_flags and (unaccepted or misfits):
        raise RefusedError(
            f"The model has {some(contrasts)}, which {holder} cannot hold. {way_out}"
        )
    if misfits:
        reasons = [findings.objected_to.get(name, text) for name, text in contrasts.items()]
        raise RefusedError(
            "\n".join([*reasons, f"No flag helps: the weights would not fit. {way_out}"])
        )
    if own_way:
        findings.refusals.append(own_way.format(target=holder))
    if own_way is _TOWER:  # the other differences may go with the tower
        return
    for name, contrast in contrasts.items():
        if name not in findings.objected_to:
            findings.object_to(name, contrast)
    if homeless and not own_way:
        findings.refusals.append(
            f"That leaves out trained weights, which converting back cannot restore: "
            f"{some(homeless, 2)}."
        )


def _weights_without_a_place(ours: Architecture, held: Architecture) -> list[Weight]:
    kept = held.shapes()
    return [weight for weight in ours.shapes() if weight not in kept]


def _of_missing_kind(
    ours: Architecture, kinds: list[type[Block]], lost: list[str], holder: str
) -> dict[str, str]:
    """Where the target lacks a whole kind of block, no other difference matters."""
    for kind in kinds:
        if (name := next(iter(kind.placed_by), "")) in lost and name not in _WAYS_OUT:
            return {
                name: f"The model has {name} = {show(getattr(ours, name))}, and {holder} has no "
                f"place for {kind.title}."
            }
    return {}
