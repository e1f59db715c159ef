"""Towers: the encoders of images or sound that feed a language model."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from msgspec import Meta, Struct

from weightferry.model.blocks.base import Block
from weightferry.model.features import Depth, Feature, Positive, Size
from weightferry.model.params import QKV, Fusion, Param
from weightferry.tensors import Shape


class Tower(Block, frozen=True, kw_only=True):
    """Any tower. `--text-only` leaves these out, and none of their weights is quantised."""


class OpaqueTower(Tower, frozen=True, kw_only=True):
    """A tower whose insides we do not know. Its tensors travel under their own names.

    They are the weights `Weight(OpaqueTower.role, name)`. No setting says which there should be.
    """

    title: ClassVar = "a vision tower"
    role: ClassVar = "tower"
    placed_by: ClassVar = {"tower": Feature(str | None, None)}

    tower: str  # the `model_type` in its config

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

        def param(name: str, shape: Shape, *, bias: bool = False) -> Param:
            return Param(f"vision_{name}", shape, "plain", bias)

        yield param("patches", (width, v.num_channels * v.patch_size**2))
        yield param("class", (width,))
        yield param("positions", ((v.image_size // v.patch_size) ** 2 + 1, width))
        yield param("first_norm", (width,), bias=True)
        fusion = Fusion(QKV, "vision_")
        in_each_layer = [
            param("attention_norm", (width,)),
            *(param(name, (width, width))._replace(fusion=fusion) for name in QKV),
            param("attention_out", (width, width)),
            param("mlp_norm", (width,)),
            param("up", (v.intermediate_size, width)),
            param("down", (width, v.intermediate_size)),
        ]
        for layer in range(v.num_hidden_layers):
            yield from (each._replace(bias=True, layer=layer) for each in in_each_layer)
        yield param("final_norm", (width,), bias=True)
        yield param("adapter_in", (output, round(width / v.pixel_shuffle_ratio**2)))
        yield param("adapter_out", (output, output))
        yield param("projector", (self.hidden_size, output))


TOWERS = [VisionTower, OpaqueTower]
