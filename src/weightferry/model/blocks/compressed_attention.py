"""DeepSeek-V4's attention: a short window, and summaries of the blocks of tokens before it."""

from collections.abc import Iterator
from typing import Any, ClassVar

from weightferry.model.blocks.attention import AnyAttention
from weightferry.model.features import ByLayer, Count, Feature, Positive, Size
from weightferry.model.params import Param


class CompressedAttention(AnyAttention, frozen=True, kw_only=True):
    """All heads share one vector as key and value. `rope_scaling` acts only with summaries."""

    title: ClassVar = "compressed attention"
    placed_by: ClassVar = {"compressed_attention": Feature(bool, False)}
    layer_lists: ClassVar = {
        **AnyAttention.layer_lists,
        "lightly_compressed_layers": {"compresses_lightly": True},
        "heavily_compressed_layers": {"compresses_heavily": True},
    }
    decoder_only_lists: ClassVar = "lightly_compressed_layers", "heavily_compressed_layers"

    q_lora_rank: Size
    qk_rope_head_dim: Count
    o_groups: Size  # the output of each group of heads first passes through a bottleneck
    o_lora_rank: Size

    compresses_lightly: ByLayer = False  # blocks overlap, and an indexer chooses among them
    compresses_heavily: ByLayer = False  # every summary is seen
    light_compress_rate: Size = 4  # tokens in a block
    heavy_compress_rate: Size = 128
    compress_rope_theta: Positive = 160000.0
    index_topk: Size
    index_n_heads: Size
    index_head_dim: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_attention_heads * self.head_dim % self.o_groups:
            raise ValueError("o_groups must divide the size of all attention heads together")
        if self.compresses_lightly and self.compresses_heavily:
            raise ValueError("a layer cannot be both lightly and heavily compressed")

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.compressed_attention)

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

    @property
    def can_reorder_rope(self) -> bool:
        return False  # the values would be reordered with the keys

    def _branch(self) -> Iterator[Param]:
        queries, rank = self.num_attention_heads * self.head_dim, self.q_lora_rank
        yield Param("q_down", (rank, self.hidden_size), "matrix")
        yield self._norm("q_latent_norm", rank)
        yield Param("q_up", (queries, rank), "matrix")
        yield Param("kv", (self.head_dim, self.hidden_size), "matrix")
        yield self._norm("kv_latent_norm", self.head_dim)
        if self.compresses_heavily:
            yield from self._compressor("summary", self.heavy_compress_rate, self.head_dim, 1)
        if self.compresses_lightly:
            rate, heads, size = self.light_compress_rate, self.index_n_heads, self.index_head_dim
            yield from self._compressor("summary", rate, self.head_dim, 2)
            yield from self._compressor("index_summary", rate, size, 2)
            yield Param("index_q", (heads * size, rank), "matrix")
            yield Param("index_weights", (heads, self.hidden_size), "plain")
        yield Param("summary_sinks", (self.num_attention_heads,), "exact")
        width = self.o_groups * self.o_lora_rank
        yield Param("out_groups", (width, queries // self.o_groups), "matrix")
        yield self._output("attention_out", width, bias=False)

    def _compressor(self, role: str, rate: int, size: int, overlap: int) -> Iterator[Param]:
        """Each token counts towards `overlap` blocks."""
        yield Param(f"{role}_values", (overlap * size, self.hidden_size), "plain")
        yield Param(f"{role}_gate", (overlap * size, self.hidden_size), "plain")
        yield Param(f"{role}_positions", (rate, overlap * size), "exact")
        yield self._norm(f"{role}_norm", size)


MIXERS = [CompressedAttention]
