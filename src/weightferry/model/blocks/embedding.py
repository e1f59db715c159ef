"""The embedding of tokens and of learned positions, and the norm after the last layer."""

from collections.abc import Iterator
from typing import ClassVar, Literal, Self

from msgspec.structs import replace

from weightferry.model.blocks.base import Block, Normed
from weightferry.model.features import Count, Depth, Positive, Size
from weightferry.model.params import Param

Positions = Literal["rope", "learned", "none"]


class Embedding(Block, frozen=True, kw_only=True):
    """Looks up a vector for each token, and for each position if those are learned."""

    title: ClassVar = "an embedding"

    vocab_size: Size
    max_position_embeddings: Size
    tie_word_embeddings: bool = False
    positions: Positions = "rope"
    embedding_scale: Positive = 1.0
    # Unless this size is zero, each layer has a small embedding of its own beside the common one.
    hidden_size_per_layer_input: Count = 0
    vocab_size_per_layer_input: Count = 0
    num_hidden_layers: Depth

    def params(self) -> Iterator[Param]:
        absorbs = None if self.tie_word_embeddings else "embedding_scale"
        yield Param("embedding", (self.vocab_size, self.hidden_size), "vocabulary", absorbs=absorbs)
        if self.positions == "learned":
            shape = self.max_position_embeddings, self.hidden_size
            yield Param("positions", shape, "plain", absorbs=absorbs)
        if width := self.hidden_size_per_layer_input:
            widths = self.num_hidden_layers * width
            yield Param("layer_embedding", (self.vocab_size_per_layer_input, widths), "plain")
            yield Param("layer_embedding_projection", (widths, self.hidden_size), "matrix")
            yield Param("layer_embedding_norm", (width,), "plain")

    def in_effect(self, length: int) -> Self:
        block = self if self.positions == "learned" else replace(self, max_position_embeddings=1)
        if self.hidden_size_per_layer_input:
            return block
        return block._with_defaults("vocab_size_per_layer_input")


class FinalNorm(Normed, frozen=True, kw_only=True):
    """The norm between the last layer and the heads."""

    title: ClassVar = "a final norm"

    def params(self) -> Iterator[Param]:
        yield self._norm("final_norm")
