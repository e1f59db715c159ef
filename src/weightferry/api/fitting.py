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


def fit(
    model: Model, held: Architecture, target: str, dtype: str | None, findings: Findings
) -> Model:
    """`held` is the target's nearest architecture."""
    ours = model.architecture
    for name in losses(ours, held):
        if name == "has_head":
            findings.refusals.append(
                f"The source has no output head, and {target} needs one. If its head was tied to "
                "the embedding, pass --set tie_word_embeddings=true."
            )
            continue
        findings.object_to(
            name,
            f"The model has {name} = {show(getattr(ours, name))}, and the nearest that {target} "
            f"can hold is {show(getattr(held, name))}, which computes something else.",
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
    weights = {weight: cast(tensor, dtype) for weight, tensor in model.weights.items()}
    recorded = {key: str(dtype) for key in ("torch_dtype", "dtype") if key in model.hf_config}
    return replace(model, weights=weights, hf_config=model.hf_config | recorded)
