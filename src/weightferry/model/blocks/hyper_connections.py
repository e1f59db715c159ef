"""Hyper-connections: several residual streams, which each branch reads and writes through gates."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

from weightferry.model.blocks.base import Normed
from weightferry.model.blocks.prediction import PREDICTION_PROJECTIONS, PredictionInput
from weightferry.model.features import Feature, Positive, Size
from weightferry.model.params import Param

# The gates into a branch, out of it, and from stream to stream each have a learned scale.
GATES = "pre", "post", "res"


def scale_roles(branch: str) -> list[str]:
    return [f"{branch}_streams_{gate}" for gate in GATES]


class _Streams(Normed, frozen=True, kw_only=True):
    """The weights of the gates are used in float32, so they keep their type."""

    hc_mult: Size = 4  # the number of streams
    hc_eps: Positive = 1e-6

    def _gates(self, role: str, count: int) -> Param:
        return Param(role, (count, self.hc_mult * self.hidden_size), "exact", bias=True)

    def _of_both_branches(self) -> Iterator[Param]:
        for branch in ("attention", "mlp"):
            yield self._gates(f"{branch}_streams", (2 + self.hc_mult) * self.hc_mult)
            yield from (Param(role, (1,), "exact") for role in scale_roles(branch))

    def _join(self, role: str) -> list[Param]:
        return [self._gates(role, self.hc_mult), Param(f"{role}_scale", (1,), "exact")]


class HyperConnections(_Streams, frozen=True, kw_only=True):
    """Takes the place of the residual sums around both branches of a layer."""

    title: ClassVar = "hyper-connections"
    placed_by: ClassVar = {"hyper_connections": Feature(bool, False)}

    hc_sinkhorn_iters: Size = 20

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        """A prediction layer has them only in a model that joins its streams through gates."""
        in_decoder = (layer or 0) < features.num_hidden_layers
        return bool(features.hyper_connections and (in_decoder or features.learned_stream_join))

    def params(self) -> Iterator[Param]:
        return self._of_both_branches()


class StreamJoin(_Streams, frozen=True, kw_only=True):
    """Joins the streams through gates, before the final norm. Without it they are averaged."""

    title: ClassVar = HyperConnections.title
    placed_by: ClassVar = {"learned_stream_join": Feature(bool, False)}

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.learned_stream_join)

    def params(self) -> Iterator[Param]:
        yield from self._join("stream_join")


class StreamPredictionInput(_Streams, frozen=True, kw_only=True):
    """Starts a prediction layer that works on the streams, and has the gates that join them."""

    title: ClassVar = PredictionInput.title
    placed_by: ClassVar = StreamJoin.placed_by

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return StreamJoin.is_in(features, layer)

    def params(self) -> Iterator[Param]:
        square = self.hidden_size, self.hidden_size
        yield self._norm("next_embedding_norm")
        yield self._norm("next_hidden_norm")
        yield from (Param(role, square, "matrix") for role in PREDICTION_PROJECTIONS)
        yield from self._join("next_stream_join")


class AveragedPredictionInput(_Streams, frozen=True, kw_only=True):
    """Starts a prediction layer with plain residual sums, in a model that averages its streams.

    Megatron gives such a layer hyper-connections all the same. Where their weights are zero, the
    average of the streams passes through the layer as it would through plain sums.
    """

    title: ClassVar = PredictionInput.title
    placed_by: ClassVar = HyperConnections.placed_by

    stores_prediction_gates: bool = False  # whether the checkpoint has those weights

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.hyper_connections and not features.learned_stream_join)

    def in_effect(self, length: int) -> Self:
        return self._with_defaults("stores_prediction_gates")

    def params(self) -> Iterator[Param]:
        yield self._norm("next_embedding_norm")
        yield self._norm("next_hidden_norm")
        for role in PREDICTION_PROJECTIONS:
            yield Param(role, (self.hidden_size, self.hidden_size), "plain")
        if self.stores_prediction_gates:
            yield from (param._replace(unused=True) for param in self._of_both_branches())


ADDITIONS = [HyperConnections]
OUTSIDE_LAYERS = [StreamJoin]
PREDICTION_INPUTS = [StreamPredictionInput, AveragedPredictionInput]
