"""MXFP4: FP4 codes, and an E8M0 scale for each 32 of them. Three sets of names are in use."""

from collections.abc import Collection
from dataclasses import dataclass

from weightferry.codecs import fp8
from weightferry.codecs.interface import EXPONENT_TYPES, SCALE_TYPES, Decoded, Parts, Scheme
from weightferry.containers.documents import Document
from weightferry.errors import RefusedError
from weightferry.tensors import DType, Tensor
from weightferry.tensors.four_bit import E2M1, FourBit, Packing
from weightferry.tensors.mxfp4 import GROUP, quantise

MODEL_TYPE = "gpt_oss"  # the only one that is written

_PACKING = Packing("mxfp4", E2M1, GROUP)
_BLOCKS, _SCALES = "_blocks", "_scales"
_EXPERTS = (".mlp.experts.gate_up_proj", ".mlp.experts.down_proj")
_NOT_CONVERTED = (
    *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
    *("model.embed_tokens", "lm_head"),
)


@dataclass(frozen=True)
class GptOss(Scheme):
    """The codes are [experts, out, groups, bytes], though plain weights are [experts, in, out]."""

    title = "MXFP4"

    def decode(self, name: str, stored: Parts) -> Decoded | None:
        blocks = stored.tensors[name]
        if not name.endswith(_BLOCKS) or len(blocks.shape) != 4:
            return None
        weight = name.removesuffix(_BLOCKS)
        scales = stored.scales(name, weight + _SCALES, *EXPONENT_TYPES)
        experts, rows, groups, _ = blocks.shape
        stored.require_dtype(name, DType.uint8)
        stored.require_shape(name, (experts, rows, groups, GROUP // 2))
        stored.require_shape(weight + _SCALES, (experts, rows, groups))
        codes = blocks.reshape((experts, rows, groups * GROUP // 2))
        return Decoded(weight, FourBit(codes, scales, _PACKING, axis=1), (weight + _SCALES,))


@dataclass(frozen=True)
class DeepSeek(Scheme):
    """The experts of an FP8 release: int8 codes, with scales that are named as those of FP8."""

    title = "MXFP4"

    def decode(self, name: str, stored: Parts) -> Decoded | None:
        if stored.tensors[name].dtype is not DType.int8 or not name.endswith("weight"):
            return None
        return _matrix(name, name, fp8.scale_of(name, stored), stored)


@dataclass(frozen=True)
class CompressedTensors(Scheme):
    title = "MXFP4"

    def decode(self, name: str, stored: Parts) -> Decoded | None:
        if stored.tensors[name].dtype is not DType.uint8 or not name.endswith("weight_packed"):
            return None
        weight = name.removesuffix("_packed")
        if weight + "_global_scale" in stored.tensors:  # NVFP4, in a checkpoint that has both
            return None
        return _matrix(name, weight, weight + "_scale", stored)


def _matrix(codes: str, weight: str, scale: str, stored: Parts) -> Decoded:
    scales = stored.scales(codes, scale, *EXPONENT_TYPES, *SCALE_TYPES)
    stored.require_groups(codes, scale, GROUP)
    return Decoded(weight, FourBit(stored.tensors[codes], scales, _PACKING), (scale,))


def is_expert_matrix(name: str) -> bool:
    return name.endswith(_EXPERTS)


def encode(
    tensors: dict[str, Tensor], matrices: Collection[str]
) -> tuple[dict[str, Tensor], Document]:
    """GPT-OSS's tensors as its releases store them, and the `quantization_config` of those."""
    stored = {}
    for name, tensor in tensors.items():
        if name not in matrices:
            stored[name] = tensor
            continue
        if len(tensor.shape) != 3 or tensor.shape[1] % GROUP:
            raise RefusedError(
                f"--dtype mxfp4 scales the inputs of each expert in groups of {GROUP}, but {name} "
                f"has the shape {list(tensor.shape)}. Choose --dtype bfloat16."
            )
        codes, scales = quantise(tensor.permute(0, 2, 1))
        stored[name + _BLOCKS] = codes.reshape((*scales.shape, GROUP // 2))
        stored[name + _SCALES] = scales
    return stored, {"modules_to_not_convert": list(_NOT_CONVERTED), "quant_method": "mxfp4"}
