"""Towers: the encoders of images or sound that feed a language model."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from weightferry.model.blocks.base import MultimodalRope
from weightferry.model.features import Bidirectional, Count, Depth, Feature, Positive, Size
from weightferry.model.params import QKV, Fusion, Param
from weightferry.tensors import Shape


class Tower(MultimodalRope, frozen=True, kw_only=True):
    """Any tower. `--text-only` leaves these out, and none of their weights is quantised."""


class OpaqueTower(Tower, frozen=True, kw_only=True):
    """A tower whose insides we do not know. Its tensors travel under their own names.

    They are the weights `Weight(OpaqueTower.role, name)`. No setting says which there should be.
    """

    title: ClassVar = "a vision tower"
    role: ClassVar = "tower"
    placed_by: ClassVar = {"tower": Feature(str | None, None)}

    tower: str  # the `model_type` in its config
    # "vision" lets the tokens of one image see each other in the language model.
    use_bidirectional_attention: Bidirectional | None = None

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return features.tower is not None

    def params(self) -> Iterator[Param]:
        yield from ()


class Vision(Struct, frozen=True, kw_only=True):
    """The settings of a `VisionTower`."""

    hidden_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    intermediate_size: Size
    image_size: Size
    patch_size: Size
    vision_output_dim: Size
    num_channels: Size = 3
    pixel_shuffle_ratio: Annotated[float, Meta(ge=0.01, le=1)] = 0.5
    rope_theta: Positive = 10000.0

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is no multiple of num_attention_heads")


class VisionTower(Tower, frozen=True, kw_only=True):
    """Llama 4's vision transformer. It is spelt out because NeMo renames and fuses its weights."""

    title: ClassVar = "a vision tower"
    placed_by: ClassVar = {"vision": Feature(Vision | None, None)}

    vision: Vision

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return features.vision is not None

    def params(self) -> Iterator[Param]:
        v = self.vision
        width, output = v.hidden_size, v.vision_output_dim
        yield _param("patches", (width, v.num_channels * v.patch_size**2))
        yield _param("class", (width,))
        yield _param("positions", ((v.image_size // v.patch_size) ** 2 + 1, width))
        yield _param("first_norm", (width,), bias=True)
        yield from _layers(v.num_hidden_layers, width, v.intermediate_size)
        yield _param("final_norm", (width,), bias=True)
        yield _param("adapter_in", (output, round(width / v.pixel_shuffle_ratio**2)))
        yield _param("adapter_out", (output, output))
        yield _param("projector", (self.hidden_size, output))


class DeepstackVision(Struct, frozen=True, kw_only=True):
    """The settings of a `DeepstackTower`, with transformers' defaults."""

    depth: Depth = 27
    hidden_size: Size = 1152
    num_heads: Size = 16
    intermediate_size: Size = 4304
    hidden_act: str = "gelu_pytorch_tanh"
    in_channels: Size = 3
    patch_size: Size = 16
    temporal_patch_size: Size = 2
    spatial_merge_size: Size = 2
    num_position_embeddings: Size = 2304
    out_hidden_size: Size = 3584
    # The output of each of these layers is merged too, and added to a layer of the language model.
    deepstack_visual_indexes: Annotated[tuple[Count, ...], Meta(max_length=256)] = (8, 16, 24)
    rope_theta: Positive = 10000.0

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_heads:
            raise ValueError("hidden_size is no multiple of num_heads")


class DeepstackTower(Tower, frozen=True, kw_only=True):
    """The vision transformer of Qwen3-VL and Qwen3.5, which Megatron renames and fuses."""

    title: ClassVar = "a vision tower"
    placed_by: ClassVar = {"deepstack_vision": Feature(DeepstackVision | None, None)}

    deepstack_vision: DeepstackVision

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return features.deepstack_vision is not None

    def params(self) -> Iterator[Param]:
        v = self.deepstack_vision
        width, merged = v.hidden_size, v.hidden_size * v.spatial_merge_size**2

        def merger(name: str, norm_size: int) -> Iterator[Param]:
            yield _param(f"{name}_norm", (norm_size,), bias=True)
            yield _param(f"{name}_up", (merged, merged), bias=True)
            yield _param(f"{name}_down", (v.out_hidden_size, merged), bias=True)

        patch = v.in_channels, v.temporal_patch_size, v.patch_size, v.patch_size
        yield _param("patches", (width, *patch), bias=True)
        yield _param("positions", (v.num_position_embeddings, width))
        yield from _layers(v.depth, width, v.intermediate_size)
        yield from merger("merger", width)
        for number in range(len(v.deepstack_visual_indexes)):
            yield from (each._replace(layer=number) for each in merger("deepstack", merged))


def _param(name: str, shape: Shape, *, bias: bool = False) -> Param:
    return Param(f"vision_{name}", shape, "plain", bias)


def _layers(depth: int, width: int, mlp_width: int) -> Iterator[Param]:
    """The layers of a vision transformer, in which everything has a bias."""
    fusion = Fusion(QKV, "vision_")
    in_each_layer = [
        _param("attention_norm", (width,)),
        *(_param(name, (width, width))._replace(fusion=fusion) for name in QKV),
        _param("attention_out", (width, width)),
        _param("mlp_norm", (width,)),
        _param("up", (mlp_width, width)),
        _param("down", (width, mlp_width)),
    ]
    for layer in range(depth):
        yield from (each._replace(bias=True, layer=layer) for each in in_each_layer)


TOWERS: list[type[Tower]] = [VisionTower, DeepstackTower, OpaqueTower]
# The features of a model that has none of them.
NO_TOWERS = {name: None for kind in TOWERS for name in kind.placed_by}
