"""Multi-token prediction: extra layers that each look one token further ahead."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from msgspec import Meta

from weightferry.model.blocks.base import Normed
from weightferry.model.features import Feature
from weightferry.model.params import Param

# A model with several residual streams has these two in place of one projection.
PREDICTION_PROJECTIONS = "next_embedding_projection", "next_hidden_projection"


class PredictionInput(Normed, frozen=True, kw_only=True):
    """Starts a prediction layer: joins the hidden state with the next token's embedding."""

    title: ClassVar = "prediction layers"
    placed_by: ClassVar = {
        "num_nextn_predict_layers": Feature(Annotated[int, Meta(ge=0, le=64)], 0)
    }

    def params(self) -> Iterator[Param]:
        yield self._norm("next_embedding_norm")
        yield self._norm("next_hidden_norm")
        yield Param("next_projection", (self.hidden_size, 2 * self.hidden_size), "plain")


class PredictionNorm(Normed, frozen=True, kw_only=True):
    """Ends a prediction layer, before the model's own head."""

    title: ClassVar = PredictionInput.title
    placed_by: ClassVar = PredictionInput.placed_by

    def params(self) -> Iterator[Param]:
        yield self._norm("next_final_norm")
