"""DeepSeek's multi-head latent attention, over all tokens or those that an indexer chooses."""

from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from weightferry.model.blocks.attention import AnyAttention
from weightferry.model.features import ByLayer, Count, Feature, Layers, Positive, Size
from weightferry.model.params import Param, RopeRows
from weightferry.model.rope import RopeScaling, YarnScaling

LATENT_NORM_EPS = 1e-6  # of the bottlenecks' norms in transformers, whatever `norm_eps` is


class LatentAttention(AnyAttention, frozen=True, kw_only=True):
    """Keys and values, and perhaps queries, pass through a normed bottleneck."""

    title: ClassVar = "latent attention"
    placed_by: ClassVar = {"latent_attention": Feature(bool, False)}

    q_lora_rank: Size | None = None
    kv_lora_rank: Size
    qk_rope_head_dim: Count  # RoPE rotates this many of the last rows of a head
    v_head_dim: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.qk_rope_head_dim >= self.head_dim:
            raise ValueError("with latent attention, qk_rope_head_dim must be below head_dim")

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.latent_attention) and not features.indexed_attention

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

    def bottlenecks(self) -> dict[str, int]:
        """The projections that are followed by a norm, each with the number of its normed rows."""
        query = {"q_down": self.q_lora_rank} if self.q_lora_rank else {}
        return query | {"kv_down": self.kv_lora_rank}

    def _branch(self) -> Iterator[Param]:
        heads, rotated, rank = self.num_attention_heads, self.qk_rope_head_dim, self.kv_lora_rank
        plain = self.head_dim - rotated
        rope = RopeRows(self.head_dim, plain, rotated)
        if self.q_lora_rank:
            yield Param("q_down", (self.q_lora_rank, self.hidden_size), "matrix")
            yield self._norm("q_latent_norm", self.q_lora_rank)
            yield Param("q_up", (heads * self.head_dim, self.q_lora_rank), "matrix", rope=rope)
        else:
            yield Param("q", (heads * self.head_dim, self.hidden_size), "matrix", rope=rope)
        # All heads share the rotated part of the key, which follows the latent vector.
        shared = RopeRows(rank + rotated, rank, rotated)
        yield Param("kv_down", (rank + rotated, self.hidden_size), "matrix", rope=shared)
        yield self._norm("kv_latent_norm", rank)
        yield Param("kv_up", (heads * (plain + self.v_head_dim), rank), "matrix")
        yield self._output("attention_out", heads * self.v_head_dim, bias=False)

    def _scaling_in_effect(self) -> RopeScaling | None:
        """Here YaRN's `mscale_all_dim` also multiplies the logits."""
        scaling, ours = super()._scaling_in_effect(), self.rope_scaling
        if isinstance(scaling, YarnScaling) and isinstance(ours, YarnScaling):
            return replace(scaling, mscale_all_dim=ours.mscale_all_dim or None)
        return scaling


class IndexedAttention(LatentAttention, frozen=True, kw_only=True):
    """Each query sees only the tokens that a small second attention, the indexer, ranks highest."""

    title: ClassVar = "an indexer in attention"
    placed_by: ClassVar = {"indexed_attention": Feature(bool, False)}
    layer_lists: ClassVar = {
        **LatentAttention.layer_lists,
        "shared_index_layers": {"has_indexer": False},
    }
    decoder_only_lists: ClassVar = ("shared_index_layers",)

    index_topk: Size
    index_n_heads: Size
    index_head_dim: Size
    index_norm_eps: Positive = 1e-6
    index_rope_interleaved: bool = False
    index_kpool: Size = 1  # the indexer ranks pools of this many tokens
    index_kpool_always_select_tail: bool = True  # the tokens after the last whole pool are seen
    has_indexer: ByLayer = True  # a layer without one uses the choice of the layer before it

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.index_head_dim < self.qk_rope_head_dim:
            raise ValueError("index_head_dim must be at least qk_rope_head_dim")

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.indexed_attention)

    def _branch(self) -> Iterator[Param]:
        yield from super()._branch()
        if self.has_indexer:
            heads, size = self.index_n_heads, self.index_head_dim
            yield Param("index_q", (heads * size, self.q_lora_rank or self.hidden_size), "matrix")
            yield Param("index_k", (size, self.hidden_size), "matrix")
            yield self._norm("index_k_norm", size)._replace(bias=True)  # always a LayerNorm
            yield Param("index_weights", (heads, self.hidden_size), "plain")
            if self.index_kpool > 1:
                yield Param("index_pool_gate", (size, self.hidden_size), "plain")
                yield Param("index_pool_positions", (self.index_kpool, size), "exact")


def shares_index(layer: int, period: int, offset: int) -> bool:
    """Whether a layer has no indexer, where the first `offset` and then every `period`th have."""
    return max(layer + 1 - offset, 0) % max(period, 1) != 0


def sharing_period(shared: Layers) -> tuple[int, int]:
    """The period and offset that give these layers, if any do."""
    if not shared:
        return 1, 0
    run = sum(layer == shared[0] + place for place, layer in enumerate(shared))
    return run + 1, shared[0]


MIXERS = [LatentAttention, IndexedAttention]
