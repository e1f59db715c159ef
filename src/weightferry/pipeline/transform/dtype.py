"""`--dtype`: casts or quantises a model's weights, or casts those of an unknown family by name."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from weightferry import codecs
from weightferry.codecs import Quantisation, fp8
from weightferry.errors import RefusedError, UsageError, some
from weightferry.findings import Findings
from weightferry.formats.interface import Format
from weightferry.mapping.typed_config import Corrections
from weightferry.model import Model, parameters_by_dtype
from weightferry.model.params import Use
from weightferry.state_dict import StateDict
from weightferry.tensors import DType, Tensor
from weightferry.tensors.arithmetic import Formula, cast
from weightferry.tensors.dtypes import FLOATS
from weightferry.tensors.fp8 import Dequantised

FP8 = DType.float8_e4m3fn

_NAMES = {
    **dict.fromkeys(("bfloat16", "bf16"), DType.bfloat16),
    **dict.fromkeys(("float16", "fp16"), DType.float16),
    **dict.fromkeys(("float32", "fp32"), DType.float32),
    **dict.fromkeys(("fp8", "float8", "float8_e4m3fn"), FP8),
}
_CAST: tuple[Use, ...] = "matrix", "vocabulary", "plain"  # the uses of the weights that are cast
_KEYS = ("torch_dtype", "dtype")  # under which a config records the type


def named(name: str | None, target: str, writer: Format) -> DType | None:
    if name is None:
        return None
    if (dtype := _NAMES.get(str(name).lower().removeprefix("torch."))) is None:
        raise UsageError(f"--dtype takes bfloat16, float16, float32 or fp8, not {name!r}.")
    if dtype is FP8 and not writer.holds_quantised:
        raise UsageError(f"{target} has no place for the scales of --dtype fp8. Only hf has.")
    return dtype


def announce(
    tensors: Iterable[Tensor], source: Quantisation | None, dtype: DType, findings: Findings
) -> None:
    """Say what giving these tensors the type will do to their values."""
    if source:
        fp8.leave_behind(source.activation_scales, findings)
    if dtype is FP8:
        findings.note(
            "The layers' matrices are FP8, in blocks of 128 x 128. A value that was not FP8 "
            "already is rounded to 4 significant bits."
        )
        return
    if source:
        findings.note(f"Dequantised the FP8 weights to {dtype}.")
    if others := [str(t) for t in parameters_by_dtype(tensors) if t not in (dtype, *fp8.CODES)]:
        exact = dtype is DType.float32 and "float64" not in others
        findings.note(f"{'Widened' if exact else 'Rounded'} {' and '.join(others)} to {dtype}.")


def before_edits(
    model: Model, source: Quantisation | None, dtype: DType, findings: Findings
) -> Model:
    """Give computed weights their last type before views hide them, so that they round once."""
    announce(model.weights_used_as(*_CAST).values(), source, dtype, findings)
    weights = model.weights_used_as("matrix") if dtype is FP8 else model.weights
    wide = DType.float32 if dtype is FP8 else dtype
    computed = {w: cast(t, wide) for w, t in weights.items() if isinstance(t, Formula)}
    return replace(model, weights=model.weights | computed) if computed else model


def after_edits(model: Model, dtype: DType, findings: Findings) -> Model:
    if dtype is FP8:
        return _quantised(model, findings)
    weights = {w: cast(tensor, dtype) for w, tensor in model.weights_used_as(*_CAST).items()}
    recorded = {key: str(dtype) for key in _KEYS if key in model.hf_config}
    return replace(model, weights=model.weights | weights, hf_config=model.hf_config | recorded)


def _quantised(model: Model, findings: Findings) -> Model:
    matrices = {w: fp8.quantised(t) for w, t in model.weights_used_as("matrix").items()}
    if any(size > 128 and size % 128 for matrix in matrices.values() for size in matrix.shape):
        findings.note(
            "Some sizes are no multiple of 128. Loading with dequantize=True, as transformers "
            "does without a GPU, may reject the short blocks. To run the output on "
            "a CPU, convert it again with --dtype bfloat16."
        )
    plain = replace(model, weights=model.weights | matrices).dtype
    others = {w: cast(t, plain) for w, t in model.weights.items() if isinstance(t, Dequantised)}
    return replace(model, weights=model.weights | others | matrices)


def cast_by_name(state: StateDict, dtype: DType, findings: Findings) -> StateDict:
    """Every tensor of floats gets the type. Integers, such as ids and masks, keep theirs."""
    state, source = codecs.decode(state, Corrections(), findings)
    codes = [
        name for name, tensor in state.tensors.items() if tensor.dtype.name.startswith("float8")
    ]
    if codes or any(file.values.get("quantization") for file in state.configs.values()):
        raise RefusedError(
            f"{state.where} is quantised in a way that weightferry cannot decode"
            f"{f' ({some(codes, 1)})' if codes else ''}. Leave --dtype out to copy it as it is."
        )
    floats = {name: tensor for name, tensor in state.tensors.items() if tensor.dtype in FLOATS}
    announce(floats.values(), source, dtype, findings)
    return replace(
        state,
        tensors=state.tensors | {name: cast(tensor, dtype) for name, tensor in floats.items()},
        configs={
            kind: file._replace(values=_recording(file.values, dtype))
            for kind, file in state.configs.items()
        },
    )


def _recording(config: dict[str, Any], dtype: DType) -> dict[str, Any]:
    """The config with the new type wherever it, or a config within it, records the old one."""
    old = [str(each) for each in FLOATS]
    return {
        key: str(dtype)
        if key in _KEYS and value in old
        else (_recording(value, dtype) if isinstance(value, dict) else value)
        for key, value in config.items()
    }
