"""Qwen4's gated residual streams, which take the place of the norms before each branch."""

from collections.abc import Iterator
from typing import Any, ClassVar

from weightferry.model.blocks.base import Normed
from weightferry.model.blocks.embedding import FinalNorm
from weightferry.model.blocks.prediction import PREDICTION_PROJECTIONS, PredictionInput
from weightferry.model.features import Feature, Size
from weightferry.model.params import Param


class _Mixing(Normed, frozen=True, kw_only=True):
    """Norms each stream, and averages them through gates that a low-rank MLP computes."""

    title: ClassVar = "gated residual streams"
    placed_by: ClassVar = {"hc_lowrank": Feature(Size | None, None)}

    hc_lowrank: Size
    hc_mult: Size = 4  # the number of streams

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return features.hc_lowrank is not None

    def _mix(self, place: str) -> Iterator[Param]:
        width = self.hc_mult * self.hidden_size
        yield self._norm(f"{place}_mix_norm", width)
        yield Param(f"{place}_mix_down", (self.hc_lowrank, width), "plain")
        yield Param(f"{place}_mix_up", (width, self.hc_lowrank), "plain")


class GatedStreams(_Mixing, frozen=True, kw_only=True):
    """Mixes the input of both branches of a layer, and gates their output into each stream."""

    def params(self) -> Iterator[Param]:
        for branch in ("attention", "mlp"):
            yield from self._mix(branch)
            yield Param(
                f"{branch}_inject", (self.hc_mult, self.hc_mult * self.hidden_size), "plain"
            )


class FinalMix(_Mixing, frozen=True, kw_only=True):
    """Joins the streams after the last layer."""

    def slot(self) -> object:
        return FinalNorm

    def params(self) -> Iterator[Param]:
        yield from self._mix("final")


class MixedPredictionInput(_Mixing, frozen=True, kw_only=True):
    """Starts a prediction layer that works on the streams."""

    title: ClassVar = PredictionInput.title

    def params(self) -> Iterator[Param]:
        yield self._norm("next_embedding_norm")
        yield self._norm("next_hidden_norm", self.hc_mult * self.hidden_size)
        for role in PREDICTION_PROJECTIONS:
            yield Param(role, (self.hidden_size, self.hidden_size), "plain")


class PredictionMix(_Mixing, frozen=True, kw_only=True):
    """Joins the streams after a prediction layer."""

    title: ClassVar = PredictionInput.title

    def params(self) -> Iterator[Param]:
        yield from self._mix("next")


PREDICTION_INPUTS = [MixedPredictionInput]
PREDICTION_NORMS = [PredictionMix]
ADDITIONS = [GatedStreams]
FINAL_NORMS = [FinalMix]
