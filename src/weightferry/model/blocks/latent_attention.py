"""DeepSeek's multi-head latent attention."""

from collections.abc import Iterator
from typing import Any, ClassVar

from msgspec.structs import replace

from weightferry.model.blocks.attention import AnyAttention
from weightferry.model.features import Feature, Size
from weightferry.model.params import Param, RopeRows
from weightferry.model.rope import RopeScaling, YarnScaling

LATENT_NORM_EPS = 1e-6  # of the bottlenecks' norms in transformers, whatever `norm_eps` is


class LatentAttention(AnyAttention, frozen=True, kw_only=True):
    """Keys and values, and perhaps queries, pass through a normed bottleneck."""

    title: ClassVar = "latent attention"
    placed_by: ClassVar = {"latent_attention": Feature(bool, False)}

    q_lora_rank: Size | None = None
    kv_lora_rank: Size
    qk_rope_head_dim: Size  # RoPE rotates this many of the last rows of a head
    v_head_dim: Size

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.qk_rope_head_dim >= self.head_dim:
            raise ValueError("with latent attention, qk_rope_head_dim must be below head_dim")

    @classmethod
    def is_in(cls, features: Any, layer: int | None) -> bool:
        return bool(features.latent_attention)

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim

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


MIXERS = [LatentAttention]
