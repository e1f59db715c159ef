"""`--dtype`, and what becomes of an FP8 release without it."""

from dataclasses import replace

from weightferry.errors import UsageError, some
from weightferry.model import Findings, Model, Weight
from weightferry.model.fp8 import Fp8, is_quantised
from weightferry.tensors import DType, Tensor
from weightferry.tensors.arithmetic import Formula, cast
from weightferry.tensors.fp8 import CODES

FP8 = DType.float8_e4m3fn

_NAMES = {
    **dict.fromkeys(("bfloat16", "bf16"), DType.bfloat16),
    **dict.fromkeys(("float16", "fp16"), DType.float16),
    **dict.fromkeys(("float32", "fp32"), DType.float32),
    **dict.fromkeys(("fp8", "float8", "float8_e4m3fn"), FP8),
}
_HOLDS_FP8 = "hf"


def named(name: str | None, target: str) -> DType | None:
    if name is None:
        return None
    if (dtype := _NAMES.get(str(name).lower().removeprefix("torch."))) is None:
        raise UsageError(f"--dtype takes bfloat16, float16, float32 or fp8, not {name!r}.")
    if dtype is FP8 and target != _HOLDS_FP8:
        raise UsageError(f"{target} has no place for the scales of --dtype fp8. Only hf has.")
    return dtype


def announce(model: Model, dtype: DType | None, findings: Findings) -> None:
    if dtype is None:
        return
    present = replace(model, weights=_castable(model)).parameters_by_dtype()
    if model.fp8:
        if scales := model.fp8.activation_scales:
            findings.leave_behind(f"activation scales: {some(scales, 1)}")
        if dtype is not FP8:
            findings.note(f"Dequantised the FP8 weights to {dtype}.")
    if dtype is FP8:
        findings.note(
            "The layers' matrices are FP8, in blocks of 128 x 128. That rounds each to 4 "
            "significant bits, unless the source had it so already."
        )
        matrices = (tensor for weight, tensor in model.weights.items() if is_quantised(weight))
        if any(size > 128 and size % 128 for matrix in matrices for size in matrix.shape):
            findings.note(
                "Some sizes are no multiple of 128. Loading with dequantize=True, as transformers "
                "does without a GPU, may reject the short blocks. To run the output on "
                "a CPU, convert it again with --dtype bfloat16."
            )
    elif others := [str(other) for other in present if other not in (dtype, *CODES)]:
        exact = dtype is DType.float32 and "float64" not in others
        findings.note(f"{'Widened' if exact else 'Rounded'} {' and '.join(others)} to {dtype}.")


def keep_unrounded(model: Model, dtype: DType | None) -> Model:
    """Give computed weights their last type before views hide them, so that they round once."""
    if dtype is None:
        return model
    wide = DType.float32 if dtype is FP8 else dtype
    computed = {
        weight: cast(tensor, wide)
        for weight, tensor in model.weights.items()
        if isinstance(tensor, Formula) and (dtype is not FP8 or is_quantised(weight))
    }
    return replace(model, weights=model.weights | computed) if computed else model


def apply(model: Model, dtype: DType | None, target: str, findings: Findings) -> Model:
    if dtype is FP8:
        return replace(model, fp8=Fp8())
    if dtype is None:
        if model.fp8 and target != _HOLDS_FP8:
            findings.refusals.append(
                f"The source is FP8, and {target} has no place for its scales. To dequantise it "
                "while converting, pass --dtype bfloat16."
            )
        return model
    weights = model.weights | {w: cast(tensor, dtype) for w, tensor in _castable(model).items()}
    recorded = {key: str(dtype) for key in ("torch_dtype", "dtype") if key in model.hf_config}
    return replace(model, weights=weights, hf_config=model.hf_config | recorded, fp8=None)


def _castable(model: Model) -> dict[Weight, Tensor]:
    """Router biases differ by less than 16 bits can tell apart."""
    return {w: tensor for w, tensor in model.weights.items() if w.role != "router_bias"}
