"""The kinds of block that models are made of.

A module here lists its kinds as `MIXERS`, `FEED_FORWARDS`, `HEADS` or `TOWERS`, and is found by
itself.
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
HEADS, TOWERS = _kinds("HEADS"), _kinds("TOWERS")

KINDS: Kinds = (
    Embedding,
    *MIXERS[::-1],
    *FEED_FORWARDS[::-1],
    FinalNorm,
    *HEADS,
    PredictionInput,
    PredictionNorm,
    *TOWERS,
)
