"""Fits a model to what a target can hold, or says why it would be another model."""

from dataclasses import replace

from weightferry.errors import UsageError
from weightferry.model import Architecture, Findings, Model
from weightferry.model.restating import losses, restate
from weightferry.model.stated import show
from weightferry.tensors import DType
from weightferry.tensors.arithmetic import cast

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), DType.bfloat16),
    **dict.fromkeys(("float16", "fp16"), DType.float16),
    **dict.fromkeys(("float32", "fp32"), DType.float32),
}
# Losses that --accept is not the word for.
_WAYS_OUT = {
    "has_head": "The source has no output head, and {target} needs one. If its head was tied to "
    "the embedding, pass --set tie_word_embeddings=true.",
    "vision": "{target} cannot hold this model's vision tower. To convert the language model "
    "alone, pass --text-only.",
}


def fit(
    model: Model, held: Architecture, target: str, dtype: str | None, findings: Findings
) -> Model:
    """`held` is the target's nearest architecture."""
    ours = model.architecture
    for name in losses(ours, held):
        if name in _WAYS_OUT:
            findings.refusals.append(_WAYS_OUT[name].format(target=target))
        elif name not in findings.objected_to:
            findings.object_to(
                name,
                f"The model has {name} = {show(getattr(ours, name))}, and the nearest that "
                f"{target} can hold is {show(getattr(held, name))}, which computes something else.",
            )
    if held.max_position_embeddings < ours.max_position_embeddings:
        findings.note(
            f"The length is written as {held.max_position_embeddings:,}, not "
            f"{ours.max_position_embeddings:,}: beyond that, {target} does not chunk attention and "
            "raise its temperature as the model does. Converting back restores the full length."
        )
    findings.stop_if_refused()
    model = restate(model, held, findings)
    return model if dtype is None else _cast(model, dtype, findings)


def _cast(model: Model, name: str, findings: Findings) -> Model:
    if (dtype := _DTYPES.get(name.lower().removeprefix("torch."))) is None:
        raise UsageError(f"--dtype takes bfloat16, float16 or float32, not {name!r}.")
    if others := [str(other) for other in model.parameters_by_dtype() if other is not dtype]:
        exact = dtype is DType.float32 and "float64" not in others
        findings.note(f"{'Widened' if exact else 'Rounded'} {' and '.join(others)} to {dtype}.")
    # Router biases differ by less than 16 bits can tell apart.
    weights = {
        w: t if w.role == "router_bias" else cast(t, dtype) for w, t in model.weights.items()
    }
    recorded = {key: str(dtype) for key in ("torch_dtype", "dtype") if key in model.hf_config}
    return replace(model, weights=weights, hf_config=model.hf_config | recorded)
