"""The kinds of block that models are made of.

A module here lists its kinds as `MIXERS`, `FEED_FORWARDS`, `ADDITIONS`, `PREDICTION_INPUTS`,
`PREDICTION_NORMS`, `FINAL_NORMS`, `OUTSIDE_LAYERS` or `TOWERS`, and is found by itself.
"""

from weightferry.model.blocks.base import Block
from weightferry.model.blocks.embedding import Embedding, FinalNorm
from weightferry.model.blocks.prediction import PredictionInput, PredictionNorm
from weightferry.plugins import declared

Kinds = tuple[type[Block], ...]


def _kinds(place: str) -> Kinds:
    """A kind that no feature places is the fallback, and so comes last."""
    return tuple(sorted(declared(__name__, place), key=lambda kind: not kind.placed_by))


# A layer has at most one block from each of these two lists: the first whose `is_in` holds.
MIXERS, FEED_FORWARDS = _kinds("MIXERS"), _kinds("FEED_FORWARDS")
# A layer also has every one of these whose `is_in` holds.
ADDITIONS = _kinds("ADDITIONS")
# A prediction layer starts with the first of these whose `is_in` holds.
PREDICTION_INPUTS: Kinds = (*_kinds("PREDICTION_INPUTS"), PredictionInput)
# It ends with the first of these.
PREDICTION_NORMS: Kinds = (*_kinds("PREDICTION_NORMS"), PredictionNorm)
# The first of these whose `is_in` holds follows the last layer.
FINAL_NORMS: Kinds = (*_kinds("FINAL_NORMS"), FinalNorm)
# A model has every one of these whose `is_in` holds: its heads, and whatever else it has only once.
OUTSIDE_LAYERS = _kinds("OUTSIDE_LAYERS")
TOWERS = _kinds("TOWERS")

KINDS: Kinds = (
    Embedding,
    *MIXERS[::-1],
    *FEED_FORWARDS[::-1],
    *ADDITIONS,
    *FINAL_NORMS[::-1],
    *OUTSIDE_LAYERS,
    *PREDICTION_INPUTS[::-1],
    *PREDICTION_NORMS[::-1],
    *TOWERS,
)
