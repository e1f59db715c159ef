"""Reads which schemes a `quantization_config` declares, and refuses any other quantisation."""

from collections.abc import Callable

from msgspec import Struct, ValidationError, convert

from weightferry.codecs import int4, mxfp4, nvfp4
from weightferry.codecs.fp8 import PER_CHANNEL, PER_TENSOR, Fp8
from weightferry.codecs.interface import Scheme
from weightferry.containers.documents import Document
from weightferry.errors import RefusedError, show
from weightferry.model.features import Size
from weightferry.tensors import Shape
from weightferry.tensors.mxfp4 import GROUP as MX_GROUP


class _UnknownSchemeError(Exception):
    """Says what the config has that no scheme decodes."""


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
    format: str | None = None


class _Layer(Struct):
    quant_algo: str | None = None


class _Config(Struct):
    quant_method: str = ""
    weight_block_size: tuple[Size, Size] | None = None
    expert_dtype: str | None = None
    # compressed-tensors
    format: str | None = None
    config_groups: dict[str, _Group] | None = None
    sparsity_config: Document | None = None
    transform_config: Document | None = None
    # ModelOpt
    quant_algo: str | None = None
    quantized_layers: dict[str, _Layer] | None = None
    quantization: "_Config | None" = None


def schemes_of(document: object, key: str, where: object) -> list[Scheme]:
    """`document` is the value of `key` in the file `where`."""
    try:
        config = convert(document, _Config, strict=False)
        config = config.quantization or config
        method = config.quant_method.lower() or ("modelopt" if config.quant_algo else "")
        if method in _METHODS:
            return _METHODS[method](config)
        what = f"quant_method {show(config.quant_method)}" if method else show(document)
    except ValidationError as error:
        what = f"the value {show(document)}: {error}"
    except _UnknownSchemeError as error:
        what = str(error)
    raise RefusedError(
        f"{where}: the model is quantised in a way that weightferry cannot decode ({key} has "
        f"{what}). It reads FP8, MXFP4, NVFP4 and compressed-tensors' symmetric INT4. Convert the "
        "unquantised checkpoint."
    )


def _fp8(config: _Config, usual: Shape = PER_TENSOR) -> list[Scheme]:
    if config.expert_dtype not in (None, "fp8", "fp4"):
        raise _UnknownSchemeError(f"expert_dtype {show(config.expert_dtype)}")
    return [Fp8(frozenset({config.weight_block_size or usual})), mxfp4.DeepSeek()]


def _compressed_tensors(config: _Config) -> list[Scheme]:
    if config.transform_config:
        raise _UnknownSchemeError("a transform_config, which rotates the weights")
    if (sparse := (config.sparsity_config or {}).get("format", "dense")) != "dense":
        raise _UnknownSchemeError(f"the sparsity format {show(sparse)}")
    fp8_blocks: set[Shape] = set()
    int4_groups: set[int | None] = set()
    fp4_groups: set[int] = set()
    for group in (config.config_groups or {}).values():
        if (weights := group.weights) is None:
            continue
        kind = weights.type.lower(), weights.num_bits
        if not weights.symmetric or kind not in (("float", 8), ("float", 4), ("int", 4)):
            symmetry = "symmetric" if weights.symmetric else "asymmetric"
            raise _UnknownSchemeError(
                f"{symmetry} {weights.num_bits}-bit {show(weights.type)} weights"
            )
        block = _block_of(weights)
        if kind == ("float", 8):
            fp8_blocks.add(block)
        elif kind == ("float", 4) and block in ((1, nvfp4.GROUP), (1, MX_GROUP)):
            fp4_groups.add(block[1])
        elif kind == ("int", 4) and block[0] == 1 and not block[1] % int4.PER_WORD:
            if (stored_as := group.format or config.format) not in (None, "pack-quantized"):
                raise _UnknownSchemeError(f"4-bit weights in the format {show(stored_as)}")
            int4_groups.add(block[1] or None)
        else:
            raise _UnknownSchemeError(f"4-bit weights scaled as {show(weights)}")
    declared: list[tuple[object, Scheme]] = [
        (MX_GROUP in fp4_groups, mxfp4.CompressedTensors()),
        (nvfp4.GROUP in fp4_groups, nvfp4.COMPRESSED_TENSORS),
        (int4_groups, int4.Int4(frozenset(int4_groups))),
        (fp8_blocks, Fp8(frozenset(fp8_blocks))),
    ]
    return [scheme for used, scheme in declared if used]


def _block_of(weights: _Weights) -> Shape:
    """The rows and columns that share a scale."""
    blocks = {"tensor": PER_TENSOR, "channel": PER_CHANNEL, "block": weights.block_structure}
    # Any other activation order stores the columns in groups that are not neighbours.
    in_order = weights.actorder in (None, False, "weight", "static")
    if weights.group_size and weights.group_size > 0 and in_order:
        blocks["group"] = blocks["tensor_group"] = (1, weights.group_size)
    if (block := blocks.get(weights.strategy.lower())) is None:
        raise _UnknownSchemeError(f"weights scaled as {show(weights)}")
    return block


def _modelopt(config: _Config) -> list[Scheme]:
    layers = (config.quantized_layers or {}).values()
    named = [layer.quant_algo for layer in layers] or [config.quant_algo]
    algorithms = {str(name).upper() for name in named}
    blocks = {"FP8": PER_TENSOR, "FP8_PER_CHANNEL_PER_TOKEN": PER_CHANNEL}
    if unknown := algorithms - {*blocks, "NVFP4", "W4A16_NVFP4"}:
        raise _UnknownSchemeError(f"quant_algo {show(min(unknown))}")
    return [nvfp4.MODELOPT, Fp8(frozenset(blocks[name] for name in algorithms & blocks.keys()))]


_METHODS: dict[str, Callable[[_Config], list[Scheme]]] = {
    "fp8": _fp8,
    "mxfp8": lambda config: _fp8(config, (1, MX_GROUP)),
    "fbgemm_fp8": lambda config: [Fp8(frozenset({PER_CHANNEL}))],
    "mxfp4": lambda config: [mxfp4.GptOss()],
    **dict.fromkeys(("compressed-tensors", "compressed_tensors"), _compressed_tensors),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), _modelopt),
}
