"""Qwen4's indexer, which chooses the blocks of tokens that ordinary attention sees."""

from collections.abc import Iterator
from typing import Any, ClassVar

from weightferry.model.blocks.base import Normed
from weightferry.model.features import Feature, Fraction, Size
from weightferry.model.params import Param, RopeRows


class BlockIndexer(Normed, frozen=True, kw_only=True):
    """Scores each block by the mean of its keys. All its heads share one key."""

    title: ClassVar = "an indexer of blocks of tokens"
    placed_by: ClassVar = {"indexer_budget": Feature(Size | None, None)}

    indexer_budget: Size  # how many tokens it chooses
    indexer_compress_ratio: Size  # the tokens in a block
    indexer_n_heads: Size
    indexer_head_dim: Size
    # It has the RoPE of attention.
    head_dim: Size
    partial_rotary_factor: Fraction = 1.0

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.indexer_budget) and layer not in features.linear_attention_layers

    def params(self) -> Iterator[Param]:
        size = self.indexer_head_dim
        rope = RopeRows(size, 0, min(size, int(self.head_dim * self.partial_rotary_factor)))
        rows = (self.indexer_n_heads + 1) * size
        yield Param("block_index_qk", (rows, self.hidden_size), "plain", rope=rope)
        yield self._norm("block_index_q_norm", size)._replace(rope=rope)
        yield self._norm("block_index_k_norm", size)._replace(rope=rope)


ADDITIONS = [BlockIndexer]
