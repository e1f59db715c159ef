"""FP8: 8-bit floats, with one scale for each block of them."""

from collections.abc import Collection
from dataclasses import dataclass, field

from weightferry.codecs.interface import EXPONENT_TYPES, WRONG_CONFIG, Decoded, Parts, Scheme
from weightferry.containers.documents import Document
from weightferry.errors import DamagedError, some
from weightferry.tensors import DType, Shape, Tensor
from weightferry.tensors.arithmetic import Cast
from weightferry.tensors.dtypes import FLOATS
from weightferry.tensors.fp8 import CODES, Dequantised, quantise
from weightferry.tensors.tiling import grid

_BLOCK = (128, 128)  # of what we write, as in DeepSeek-V3

_ALL = 0  # as the side of a block: the whole axis
PER_TENSOR, PER_CHANNEL = (_ALL, _ALL), (1, _ALL)
# Despite its name, `weight_scale_inv` multiplies too.
_SCALE, _BLOCK_SCALE = "_scale", "_scale_inv"


@dataclass(frozen=True)
class Fp8(Scheme):
    title = "FP8"
    blocks: frozenset[Shape]  # the rows and columns that may share a scale
    # What `_fit` found for some shapes, since thousands of experts are alike.
    _fitted: dict[tuple[Shape, Shape], tuple[Shape, Shape]] = field(default_factory=dict)

    def decode(self, name: str, stored: Parts) -> Decoded | None:
        codes = stored.tensors[name]
        if codes.dtype not in CODES or name.endswith(("weight_scale", "_zero_point")):
            return None
        scale = scale_of(name, stored)
        scales = stored.scales(name, scale, *FLOATS, *EXPONENT_TYPES)
        if (shapes := (codes.shape, scales.shape)) not in self._fitted:
            self._fitted[shapes] = _fit(self.blocks, *shapes, scale, stored.where)
        block, shape = self._fitted[shapes]
        return Decoded(name, Dequantised(codes, scales.reshape(shape), block), (scale,))


def scale_of(weight: str, stored: Parts) -> str:
    """The name of a weight's scales. DeepSeek V4 calls them `scale`."""
    names = weight + _BLOCK_SCALE, weight + _SCALE, weight.removesuffix("weight") + "scale"
    return next((name for name in names if name in stored.tensors), names[0])


def _fit(
    blocks: Collection[Shape], codes: Shape, scales: Shape, name: str, where: object
) -> tuple[Shape, Shape]:
    """The block that the config declares for these shapes, and the shape of its grid."""
    stack, matrix = codes[:-2], codes[-2:]
    fitting, expected = {}, []
    for declared in sorted(blocks):
        sides = (
            max(1, min(side or size, size)) for side, size in zip(declared, matrix, strict=True)
        )
        block = (1,) * len(stack) + tuple(sides)
        expected.append(shape := grid(codes, block))
        # Writers drop axes of size one from the end. Experts may be stacked as [in, out], where
        # the scales of a channel would run along the other axis.
        if shape == scales + (1,) * (len(shape) - len(scales)) and not (
            stack and declared == PER_CHANNEL
        ):
            fitting[block] = shape
    if len(fitting) != 1:
        raise DamagedError(
            where,
            f"{name} has the shape {list(scales)}, which fits {len(fitting) or 'none'} of the "
            f"schemes in quantization_config (they give {some(map(list, expected)) or 'none'})",
            WRONG_CONFIG,
        )
    return next(iter(fitting.items()))


def encode(
    tensors: dict[str, Tensor], matrices: Collection[str]
) -> tuple[dict[str, Tensor], Document]:
    """The tensors to store, with `matrices` quantised, and their `quantization_config`."""
    stored, skipped = {}, {"lm_head": None}  # a loader would quantise even a tied head
    for name, tensor in tensors.items():
        if name in matrices:
            stored[name], scales = quantise(tensor, _BLOCK, _ambiguous_axes(tensor.shape))
            stored[name + _BLOCK_SCALE] = _widened(scales)
            continue
        stored[name] = tensor
        if len(tensor.shape) > 1:
            skipped[_module_of(name)] = None
    return stored, {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(_BLOCK),
        "modules_to_not_convert": list(skipped),  # transformers' name for the list
        "ignored_layers": list(skipped),  # and vLLM's
    }


def _module_of(name: str) -> str:
    module = name.rpartition(".")[0]
    return module if name.endswith(".weight") or module.endswith(".experts") else name


def _widened(scales: Tensor) -> Tensor:
    return scales if scales.dtype is DType.float32 else Cast(scales, DType.float32)


def _ambiguous_axes(shape: Shape) -> Shape:
    """The axes along which transformers, when it dequantises, would put scales on the wrong codes.

    It takes 192 rows with two scales for 96 + 96, not 128 + 64. Equal scales suit both readings.
    """
    sizes = zip(shape, _BLOCK, grid(shape, _BLOCK), strict=True)
    return tuple(
        axis
        for axis, (size, side, count) in enumerate(sizes)
        if count > 1 and size % side and not size % count
    )
