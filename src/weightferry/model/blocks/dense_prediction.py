"""ERNIE 4.5's prediction layer, which is unlike the decoder's last layer."""

from collections.abc import Iterator
from typing import Any, ClassVar

from weightferry.model.blocks.attention import Attention
from weightferry.model.blocks.base import Normed
from weightferry.model.blocks.mlp import Mlp
from weightferry.model.blocks.prediction import PredictionInput
from weightferry.model.features import Feature, Size
from weightferry.model.params import Param


class DensePrediction(Normed, frozen=True, kw_only=True):
    """It has a dense MLP in a model of experts, and ends in the model's own final norm."""

    title: ClassVar = "a dense prediction layer"
    placed_by: ClassVar = {"dense_prediction_layer": Feature(bool, False)}

    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    intermediate_size: Size

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.dense_prediction_layer)

    def params(self) -> Iterator[Param]:
        for kind in (PredictionInput, Attention, Mlp):
            shared = kind.defaults().keys() & self.defaults().keys()
            for param in kind(**{name: getattr(self, name) for name in shared}).params():
                yield param._replace(role=f"dense_{param.role}", fusion=None, absorbs=None)


OUTSIDE_LAYERS = [DensePrediction]
