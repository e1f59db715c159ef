"""Softmax attention with RoPE, grouped queries and windows."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

from msgspec.structs import replace

from weightferry.model.blocks.base import Residual
from weightferry.model.blocks.embedding import Positions
from weightferry.model.features import (
    Bidirectional,
    ByLayer,
    Count,
    Fraction,
    HasBias,
    Positive,
    Size,
)
from weightferry.model.params import GATED_QKV, QKV, Fusion, Param, RopeRows
from weightferry.model.rope import RopeScaling, YarnScaling

_ROPE = "rope_theta", "rope_scaling", "partial_rotary_factor", "rope_interleaved", "has_rope"
_OF_FULL_LAYERS = {
    "global_head_dim": "head_dim",
    "num_global_key_value_heads": "num_key_value_heads",
}


class AnyAttention(Residual, frozen=True, kw_only=True):
    """What ordinary and latent attention share: heads, positions, and which tokens are seen."""

    norm_roles: ClassVar = "attention_norm", "attention_out_norm"
    layer_lists: ClassVar = {
        "full_attention_layers": {"sliding_window": None},
        "qk_l2_norm_layers": {"qk_l2_norm": True},
        "layers_without_rope": {"has_rope": False},
    }

    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    qkv_bias: HasBias = False
    attention_out_bias: HasBias = False
    qk_norm: bool = False  # a learned norm on each head's query and key
    qk_l2_norm: ByLayer = False  # the same without weights
    attention_scale: Positive | None = None  # multiplies the logits; None is head_dim ** -0.5
    attn_logit_softcapping: Positive | None = None
    sliding_window: Size | None = None  # tokens seen, the current one included
    attention_chunk_size: Size | None = None  # with RoPE, a token sees only its own chunk
    attn_temperature_floor: Size | None = None  # without RoPE, queries grow from this position on
    attn_temperature_scale: float = 0.1

    positions: Positions = "rope"
    has_rope: ByLayer = True
    rope_theta: Positive = 10000.0
    rope_scaling: RopeScaling | None = None
    partial_rotary_factor: Fraction = 1.0
    rope_interleaved: bool = False  # rotates neighbouring rows, not the two halves of a head

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) is no multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.positions == "rope" and self.rotary_dim % 2:
            raise ValueError(f"RoPE cannot rotate {self.rotary_dim} rows of a head, an odd number")

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.partial_rotary_factor)

    def multiplier(self, name: str) -> float:
        is_default = name == "attention_scale" and not self.attention_scale
        return float(self.head_dim**-0.5) if is_default else super().multiplier(name)

    def in_effect(self, length: int) -> Self:
        idle = list(_ROPE) if self.positions != "rope" else []
        if (self.sliding_window or length) >= length:
            idle.append("sliding_window")
        if (self.attention_chunk_size or length) >= length or not self.has_rope:
            idle.append("attention_chunk_size")
        if (self.attn_temperature_floor or length + 1) > length or self.has_rope:
            idle += "attn_temperature_floor", "attn_temperature_scale"
        plain = replace(
            super().in_effect(length),
            attention_scale=self.multiplier("attention_scale"),
            rope_scaling=self._scaling_in_effect(),
        )
        return plain._with_defaults(*idle)

    def _scaling_in_effect(self) -> RopeScaling | None:
        if isinstance(scaling := self.rope_scaling, YarnScaling):
            amplitude = float(f"{scaling.amplitude:.9g}")  # its formulas differ in the last digits
            return replace(scaling, attention_factor=amplitude, mscale=None, mscale_all_dim=None)
        return None if scaling is None or scaling.has_no_effect() else scaling


class Attention(AnyAttention, frozen=True, kw_only=True):
    """Projects its input to queries, keys and values. Several queries may share a key."""

    title: ClassVar = "attention"
    layer_lists: ClassVar = {**AnyAttention.layer_lists, "kv_shared_layers": {"shares_kv": True}}
    also_set_by: ClassVar = dict.fromkeys(
        ("rope_local_base_freq", "attention_k_eq_v", *_OF_FULL_LAYERS),
        ("sliding_window", "full_attention_layers"),
    )

    attention_output_gate: bool = False  # the sigmoid of one more projection multiplies each head
    attention_sinks: bool = False  # each head has a learned logit that only takes attention away
    qk_norm_across_heads: bool = False  # `qk_norm` takes all the heads as one vector
    value_norm: bool = False  # each head's value is normed, without weights
    post_norm_eps: Positive | None = None  # of the norm after the branch; None is `norm_eps`
    # Ministral 3 multiplies a query by 1 + beta * log(1 + position // length).
    llama_4_scaling_beta: float | None = None
    llama_4_scaling_length: Size | None = None
    # It takes the keys and values of the last layer that has the same window and its own keys.
    shares_kv: ByLayer = False
    omits_shared_kv: bool = False  # otherwise such a layer stores their weights all the same
    # Whether tokens also see later ones: all of them, or those of the same image.
    use_bidirectional_attention: Bidirectional | None = None

    # Layers with a window rotate whole heads with this base and no scaling, if it is set.
    rope_local_base_freq: Positive | None = None
    # These three are for the layers without a window.
    global_head_dim: Size | None = None
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False  # the projection of the keys gives the values too

    # The fields of `MultimodalRope`. They are here so that a model without a tower can state them.
    mrope_section: tuple[Count, ...] | None = None
    mrope_interleaved: bool = False

    @classmethod
    def in_layer(
        cls, values: dict[str, Any], lists: tuple[str, ...], features: Any
    ) -> dict[str, Any]:
        """A field for one kind of layer stays set only in the layers that it changes."""
        changed: dict[str, Any] = dict.fromkeys(["rope_local_base_freq", *_OF_FULL_LAYERS])
        if values["sliding_window"] is None:
            for source, field in _OF_FULL_LAYERS.items():
                if values[source] not in (None, values[field]):
                    changed[source] = changed[field] = values[source]
            return values | changed
        base = values["rope_local_base_freq"]
        local = {"rope_theta": base, "rope_scaling": None, "partial_rotary_factor": 1.0}
        if base and values | local != values:
            changed |= local | {"rope_local_base_freq": base}
        return values | changed | {"attention_k_eq_v": False}

    def in_effect(self, length: int) -> Self:
        # The first two act only on a tower's tokens, and its block compares them.
        idle = ["mrope_section", "mrope_interleaved", "omits_shared_kv"]
        if self.use_bidirectional_attention == "vision":
            idle.append("use_bidirectional_attention")
        if not self.llama_4_scaling_beta or (self.llama_4_scaling_length or length) >= length:
            idle += "llama_4_scaling_beta", "llama_4_scaling_length"
        if not self.qk_norm:
            idle.append("qk_norm_across_heads")
        return super().in_effect(length)._with_defaults(*idle)

    @property
    def can_reorder_rope(self) -> bool:
        return not self.attention_k_eq_v  # the values would be reordered with the keys

    def _branch(self) -> Iterator[Param]:
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        rope = RopeRows(self.head_dim, 0, self.rotary_dim)
        # A norm on the keys would cancel a scale in them. As values they would pass it on.
        absorbs = (
            None if self.qk_norm or self.qk_l2_norm or self.attention_k_eq_v else "attention_scale"
        )
        omitted = self.shares_kv and self.omits_shared_kv
        absent = ("k", "v") if omitted else ("v",) if self.attention_k_eq_v else ()
        usual = GATED_QKV if self.attention_output_gate else QKV
        fusion = Fusion(tuple(role for role in usual if role not in absent))

        def projection(role: str, rows: int) -> Param:
            shape = rows, self.hidden_size
            return Param(role, shape, "matrix", self.qkv_bias, fusion=fusion)

        projections = [
            projection("q", queries)._replace(rope=rope),
            projection("q_gate", queries),
            projection("k", keys)._replace(rope=rope, absorbs=absorbs, unused=self.shares_kv),
            projection("v", keys)._replace(unused=self.shares_kv),
        ]
        yield from (param for param in projections if param.role in fusion.roles)
        if self.qk_norm:
            q, k = self._norm("q_norm", self.head_dim), self._norm("k_norm", self.head_dim)
            if self.qk_norm_across_heads:
                q, k = self._norm("q_all_norm", queries), self._norm("k_all_norm", keys)
            yield q._replace(rope=rope)
            if not omitted:
                yield k._replace(rope=rope, unused=self.shares_kv)
        if self.attention_sinks:
            yield Param("sinks", (self.num_attention_heads,), "plain")
        yield self._output("attention_out", queries, bias=self.attention_out_bias)


MIXERS = [Attention]
