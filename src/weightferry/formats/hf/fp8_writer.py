"""The config and tensors of an FP8 folder: a release as it was, or weights newly quantised."""

from weightferry.containers.documents import Document
from weightferry.errors import RefusedError, some
from weightferry.formats.hf.quantisation import BLOCK_SCALE, KEYS
from weightferry.model import Model
from weightferry.model.fp8 import is_quantised
from weightferry.tensors import DType, Shape, Tensor
from weightferry.tensors.arithmetic import cast
from weightferry.tensors.fp8 import CODES, grid, quantise, stored_dtype

_BLOCK = (128, 128)

_Stored = tuple[Document, dict[str, Tensor]]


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
            stored[name], scales = quantise(tensor, _BLOCK, _misread(tensor.shape))
            stored[name + BLOCK_SCALE] = cast(scales, DType.float32)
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
        "weight_block_size": list(_BLOCK),
        "modules_to_not_convert": skipped,  # transformers' name for the list
        "ignored_layers": skipped,  # and vLLM's
    }
    return document | {KEYS[0]: config}, stored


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
