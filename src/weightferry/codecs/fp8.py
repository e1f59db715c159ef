"""FP8: its `quantization_config`, and the scales that are stored beside its weights."""

from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from msgspec import Struct, ValidationError, convert

from weightferry.containers.documents import Document
from weightferry.errors import DamagedError, RefusedError, show, some
from weightferry.findings import Findings
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.features import Size
from weightferry.plan import Check
from weightferry.tensors import DType, Shape, Tensor, Zeros
from weightferry.tensors.arithmetic import cast
from weightferry.tensors.dtypes import FLOATS
from weightferry.tensors.fp8 import CODES, Dequantised, grid, quantise

__all__ = ["CODES"]

_BLOCK = (128, 128)  # of what we write, as in DeepSeek-V3

_ALL = 0  # as the side of a block: the whole axis
_PER_TENSOR, _PER_CHANNEL = (_ALL, _ALL), (1, _ALL)
# Despite its name, `weight_scale_inv` multiplies too.
_SCALE, _BLOCK_SCALE = "_scale", "_scale_inv"
_ACTIVATION_SCALES = (
    *(".input_scale", ".input_scale_ub", ".input_zero_point", ".output_scale", "activation_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_output_scale"),
)


class Scheme(NamedTuple):
    """What a config says of the scales."""

    blocks: frozenset[Shape]  # the rows and columns that may share a scale


class _Weights(Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str = "tensor"
    block_structure: tuple[Size, Size] | None = None
    group_size: int | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    weights: _Weights | None = None


class _Config(Struct):
    quant_method: str = ""
    weight_block_size: tuple[Size, Size] | None = None
    expert_dtype: str | None = None
    config_groups: dict[str, _Group] | None = None
    sparsity_config: Document | None = None
    transform_config: Document | None = None


def scheme_of(cfg: TypedConfig, key: str) -> Scheme:
    """Refuses every quantisation but FP8."""

    def refuse(what: str) -> NoReturn:
        raise RefusedError(
            f"{cfg.where}: the model is quantised in a way that weightferry cannot decode "
            f"({key} has {what}). It reads FP8 only. Convert the unquantised checkpoint."
        )

    try:
        config = convert(cfg.raw(key), _Config, strict=False)
    except ValidationError as error:
        refuse(f"the value {show(cfg.raw(key))}: {error}")
    method = config.quant_method.lower()
    if method == "fp8":
        if config.expert_dtype not in (None, "fp8"):
            refuse(f"expert_dtype {show(config.expert_dtype)}")
        blocks = {config.weight_block_size or _PER_TENSOR}
    elif method == "fbgemm_fp8":
        blocks = {_PER_CHANNEL}
    elif method in ("compressed-tensors", "compressed_tensors"):
        if config.transform_config:
            refuse("a transform_config, which rotates the weights")
        if (sparse := (config.sparsity_config or {}).get("format", "dense")) != "dense":
            refuse(f"the sparsity format {show(sparse)}")
        blocks = set()
        for w in filter(None, (group.weights for group in (config.config_groups or {}).values())):
            if (w.type.lower(), w.num_bits) != ("float", 8) or not w.symmetric:
                refuse(
                    f"{'a' * (not w.symmetric)}symmetric {w.num_bits}-bit {show(w.type)} weights"
                )
            blocks.add(_block_of(w) or refuse(f"weights scaled as {show(w)}"))
    else:
        refuse(f"quant_method {show(config.quant_method)}" if method else show(cfg.raw(key)))
    return Scheme(frozenset(blocks))


def _block_of(weights: _Weights) -> tuple[int, int] | None:
    blocks = {"tensor": _PER_TENSOR, "channel": _PER_CHANNEL, "block": weights.block_structure}
    if weights.group_size and weights.group_size > 0 and not weights.actorder:
        blocks["group"] = (1, weights.group_size)
    return blocks.get(weights.strategy.lower())


def decode(
    scheme: Scheme, stored: dict[str, Tensor], where: object, findings: Findings
) -> dict[str, Tensor]:
    """The tensors that the same model has when it is not quantised."""
    plain = {name: t for name, t in stored.items() if not name.endswith(_ACTIVATION_SCALES)}
    known: dict[tuple[Shape, Shape], tuple[Shape, Shape]] = {}  # thousands of experts are alike
    for name, codes in stored.items():
        if codes.dtype not in CODES or name.endswith("_zero_point"):
            continue
        scale_name = name + (_BLOCK_SCALE if name + _BLOCK_SCALE in plain else _SCALE)
        if (scales := plain.pop(scale_name, None)) is None or len(codes.shape) < 2:
            raise DamagedError(
                where,
                f"{name} is {codes.dtype}, but is not a matrix with a {scale_name} beside it",
            )
        if scales.dtype not in FLOATS:
            raise RefusedError(
                f"{where}: {scale_name} is {scales.dtype}, and weightferry decodes only scales "
                "that are ordinary floats. Convert the unquantised checkpoint."
            )
        shapes = codes.shape, scales.shape
        if shapes not in known:
            known[shapes] = _fit(scheme, *shapes, scale_name, where)
        block, shape = known[shapes]
        plain[name] = Dequantised(codes, scales.reshape(shape), block)
        if zero_point := plain.pop(name + "_zero_point", None):
            complaint = f"{where}: {name}_zero_point is not zero, though the scheme is symmetric."
            zeros = Zeros(zero_point.shape, zero_point.dtype)
            findings.checks.append(Check(zero_point, zeros, complaint))
    return plain


def _fit(
    scheme: Scheme, codes: Shape, scales: Shape, name: str, where: object
) -> tuple[Shape, Shape]:
    """The block that the config declares for these shapes, and the shape of its grid."""
    stack, matrix = codes[:-2], codes[-2:]
    fitting, expected = {}, []
    for declared in sorted(scheme.blocks):
        sides = (
            max(1, min(side or size, size)) for side, size in zip(declared, matrix, strict=True)
        )
        block = (1,) * len(stack) + tuple(sides)
        expected.append(shape := grid(codes, block))
        # Writers drop axes of size one from the end. Experts may be stacked as [in, out], where
        # the scales of a channel would run along the other axis.
        if shape == scales + (1,) * (len(shape) - len(scales)) and not (
            stack and declared == _PER_CHANNEL
        ):
            fitting[block] = shape
    if len(fitting) != 1:
        raise DamagedError(
            where,
            f"{name} has the shape {list(scales)}, which fits {len(fitting) or 'none'} of the "
            f"schemes in quantization_config (they give {some(map(list, expected)) or 'none'})",
            "Check that config.json belongs to these weights.",
        )
    return next(iter(fitting.items()))


def activation_scales(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(_ACTIVATION_SCALES)]


def leave_behind(activation_scales: list[str], findings: Findings) -> None:
    if activation_scales:
        findings.leave_behind(f"activation scales: {some(activation_scales, 1)}")


def weight_of(name: str) -> str:
    """The weight that a scale belongs to, if this is the name of one."""
    return name.rpartition(_SCALE)[0]


def quantised(matrix: Tensor) -> Dequantised:
    """The matrix rounded to FP8, as values that remember their codes and scales."""
    return Dequantised(*quantise(matrix, _BLOCK, _misread(matrix.shape)), _BLOCK)


def encode(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], Document]:
    """The tensors to store, and the `quantization_config` that describes them."""
    stored, skipped = {}, {"lm_head": None}  # a loader would quantise even a tied head
    for name, tensor in tensors.items():
        if isinstance(tensor, Dequantised):
            stored[name] = tensor.codes
            stored[name + _BLOCK_SCALE] = cast(tensor.scales, DType.float32)
            continue
        stored[name] = tensor
        if len(tensor.shape) > 1:
            skipped[name.removesuffix(".weight")] = None
    return stored, {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(_BLOCK),
        "modules_to_not_convert": list(skipped),  # transformers' name for the list
        "ignored_layers": list(skipped),  # and vLLM's
    }


def _misread(shape: Shape) -> Shape:
    """The axes along which transformers, when it dequantises, would put scales on the wrong codes.

    It takes 192 rows with two scales for 96 + 96, not 128 + 64. Equal scales suit both readings.
    """
    sizes = zip(shape, _BLOCK, grid(shape, _BLOCK), strict=True)
    return tuple(
        axis
        for axis, (size, side, count) in enumerate(sizes)
        if count > 1 and size % side and not size % count
    )
