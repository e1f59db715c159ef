"""`--dtype`: casts a model's weights, or those of an unknown family by name."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

from weightferry import codecs
from weightferry.codecs import Quantisation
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

# The quantised forms that can be written.
Scheme = Literal["fp8", "mxfp4"]

_DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), DType.bfloat16),
    **dict.fromkeys(("float16", "fp16"), DType.float16),
    **dict.fromkeys(("float32", "fp32"), DType.float32),
}
_SCHEMES: dict[str, Scheme] = {
    "fp8": "fp8",
    "float8": "fp8",
    "float8_e4m3fn": "fp8",
    "mxfp4": "mxfp4",
}
_CAST: tuple[Use, ...] = "matrix", "vocabulary", "plain"  # the uses of the weights that are cast
_KEYS = ("torch_dtype", "dtype")  # under which a config records the type


def named(name: str | None, target: str, writer: Format) -> tuple[DType | None, Scheme | None]:
    """`--dtype` names either a type to cast to, or a scheme to quantise with."""
    if name is None:
        return None, None
    key = str(name).lower().removeprefix("torch.")
    if key in _DTYPES:
        return _DTYPES[key], None
    if key not in _SCHEMES:
        raise UsageError(f"--dtype takes bfloat16, float16, float32, fp8 or mxfp4, not {name!r}.")
    if not writer.holds_quantised:
        raise UsageError(
            f"{target} has no place for the scales of --dtype fp8 or mxfp4. Only hf can store them."
        )
    return None, _SCHEMES[key]


def announce(
    tensors: Iterable[Tensor], source: Quantisation | None, dtype: DType, findings: Findings
) -> None:
    """Say what giving these tensors the type will do to their values."""
    if source:
        source.leave_activation_scales(findings)
        findings.note(f"Dequantised the {source.title} weights to {dtype}.")
    floats = set(map(str, FLOATS)) - {str(dtype)}
    if others := [name for name in parameters_by_dtype(tensors) if name in floats]:
        exact = dtype is DType.float32 and "float64" not in others
        findings.note(f"{'Widened' if exact else 'Rounded'} {' and '.join(others)} to {dtype}.")


def before_edits(
    model: Model, source: Quantisation | None, dtype: DType, findings: Findings
) -> Model:
    """Give computed weights their last type before views hide them, so that they round once."""
    announce(model.weights_used_as(*_CAST).values(), source, dtype, findings)
    computed = {w: cast(t, dtype) for w, t in model.weights.items() if isinstance(t, Formula)}
    return replace(model, weights=model.weights | computed) if computed else model


def after_edits(model: Model, dtype: DType) -> Model:
    weights = {w: cast(tensor, dtype) for w, tensor in model.weights_used_as(*_CAST).items()}
    recorded = {key: str(dtype) for key in _KEYS if key in model.hf_config}
    return replace(model, weights=model.weights | weights, hf_config=model.hf_config | recorded)


def cast_by_name(state: StateDict, dtype: DType, findings: Findings) -> StateDict:
    """Every tensor of floats gets the type. Integers, such as ids and masks, keep theirs."""
    state, source = codecs.decode(state, Corrections(), findings)
    codes = codecs.undecoded(state.tensors)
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
