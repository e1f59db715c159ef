"""FP8 in a Hugging Face folder: `quantization_config`, and the scales that stand beside weights."""

from typing import NamedTuple, NoReturn

from msgspec import Struct, ValidationError, convert

from weightferry.containers.documents import Document
from weightferry.errors import DamagedError, RefusedError, some
from weightferry.model import Findings, Model, Weight
from weightferry.model.architecture import Size
from weightferry.model.fp8 import Fp8, is_quantised
from weightferry.model.inventory import Inventory
from weightferry.model.stated import Stated, show
from weightferry.plan import Check
from weightferry.tensors import DType, Shape, Tensor, Zeros
from weightferry.tensors.arithmetic import cast
from weightferry.tensors.dtypes import FLOATS
from weightferry.tensors.fp8 import CODES, Dequantised, grid, quantise, stored_dtype

KEYS = ("quantization_config", "compression_config")  # early compressed-tensors used the second

_WRITTEN_BLOCK = (128, 128)
_ALL = 0  # as the side of a block: the whole axis
_PER_TENSOR, _PER_CHANNEL = (_ALL, _ALL), (1, _ALL)
# Despite its name, `weight_scale_inv` multiplies too.
_SCALE, _BLOCK_SCALE = "_scale", "_scale_inv"
_ACTIVATION_SCALES = (
    *(".input_scale", ".input_scale_ub", ".input_zero_point", ".output_scale", "activation_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_output_scale"),
)

_Stored = tuple[Document, dict[str, Tensor]]


class Scheme(NamedTuple):
    config: Document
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


def scheme_of(stated: Stated) -> Scheme | None:
    """Refuses every quantisation but FP8."""
    key = next((key for key in KEYS if stated.raw(key)), None)
    if key is None:
        return None

    def refuse(what: str) -> NoReturn:
        raise RefusedError(
            f"{stated.where}: the model is quantised in a way that weightferry cannot decode "
            f"({key} has {what}). It reads FP8 only. Convert the unquantised checkpoint."
        )

    try:
        config = convert(stated.raw(key), _Config, strict=False)
    except ValidationError as error:
        refuse(f"the value {show(stated.raw(key))}: {error}")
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
        refuse(f"quant_method {show(config.quant_method)}" if method else show(stated.raw(key)))
    return Scheme(stated.raw(key), frozenset(blocks))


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


def release(
    scheme: Scheme,
    stored: dict[str, Tensor],
    inventory: Inventory,
    weights: dict[Weight, Tensor],
    findings: Findings,
) -> Fp8 | None:
    """Call this once the weights have been taken from `inventory`."""
    activation_scales = [name for name in stored if name.endswith(_ACTIVATION_SCALES)]
    if not any(tensor.dtype in CODES for tensor in stored.values()):
        findings.leave_behind("quantization_config, since no weight is quantised")
        if activation_scales:
            findings.leave_behind(f"activation scales: {some(activation_scales, 1)}")
        return None
    kept = {
        inventory.stored_name(name): tensor
        for name, tensor in stored.items()
        if name not in inventory and name.rpartition("_scale")[0] not in inventory
    }
    return Fp8(scheme.config, kept, weights, activation_scales)


def without_config(document: Document) -> Document:
    return {key: value for key, value in document.items() if key not in KEYS}


def as_released(model: Model, model_type: str, document: Document) -> _Stored:
    """The source's own codes and scales, if they still stand for this model."""
    assert model.fp8
    if model.weights != model.fp8.weights or model_type != model.family:
        raise RefusedError(
            "The source is FP8, and its codes and scales can be kept only if nothing changes its "
            "weights or their names. Pass --dtype bfloat16, or --dtype fp8 to quantise the result."
        )
    return document | {KEYS[0]: model.fp8.config}, model.fp8.tensors


def quantised(model: Model, document: Document, tensors: dict[str, Tensor]) -> _Stored:
    """With block scales, as DeepSeek-V3 has them."""
    wanted = {id(t): weight for weight, t in model.weights.items() if is_quantised(weight)}
    plain, stored, skipped = model.dtype, {}, ["lm_head"]  # a loader would quantise even a tied one
    for name, tensor in tensors.items():
        if wanted.pop(id(tensor), None):
            stored[name], scales = quantise(tensor, _WRITTEN_BLOCK, _misread(tensor.shape))
            stored[name + _BLOCK_SCALE] = cast(scales, DType.float32)
            continue
        stored[name] = cast(tensor, plain) if stored_dtype(tensor) in CODES else tensor
        if len(tensor.shape) > 1:
            skipped.append(name.removesuffix(".weight"))
    if wanted:
        raise RefusedError(
            f"--dtype fp8 cannot hold {some(wanted.values(), 1)}: this family stores them fused "
            "or transposed, which FP8 loaders do not read. Choose --dtype bfloat16."
        )
    skipped = list(dict.fromkeys(skipped))
    config = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(_WRITTEN_BLOCK),
        "modules_to_not_convert": skipped,  # transformers' name for the list
        "ignored_layers": skipped,  # and vLLM's
    }
    return document | {KEYS[0]: config}, stored


def _misread(shape: Shape) -> Shape:
    """The axes along which transformers, when it dequantises, would put scales on the wrong codes.

    It takes 192 rows with two scales for 96 + 96, not 128 + 64. Equal scales suit both readings.
    """
    sizes = zip(shape, _WRITTEN_BLOCK, grid(shape, _WRITTEN_BLOCK), strict=True)
    return tuple(
        axis
        for axis, (size, side, count) in enumerate(sizes)
        if count > 1 and size % side and not size % count
    )
