"""An architecture is a set of features, not a family name. The defaults describe Llama.

Features have transformers' names where it has one, because users type them after `--set` and
`--accept`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import fields

from weightferry.model.rope import RopeScaling

MOST_LAYERS = 4096
MOST_EXPERTS = 1_000_000  # in all layers together; Kimi K2 has 23,040
LATENT_NORM_EPS = 1e-6  # in transformers, whatever `norm_eps` is

Size = Annotated[int, Meta(ge=1, lt=2**40)]
Count = Annotated[int, Meta(ge=0, le=MOST_EXPERTS)]
Depth = Annotated[int, Meta(ge=1, le=MOST_LAYERS)]
Positive = Annotated[float, Meta(gt=0)]
Layers = tuple[int, ...]  # layer numbers from 0, ascending
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]

# The features that multiply by a constant, and the roles of the weights that can do so instead.
SCALES = {
    "embedding_scale": ("embedding", "positions"),
    "residual_scale": ("attention_out", "down", "expert_down", "shared_down"),
    "logit_scale": ("head",),
    "attention_scale": ("k",),
}


class Vision(Struct, frozen=True, kw_only=True):
    """A vision transformer with 2-D RoPE, whose patches are merged and projected into tokens."""

    hidden_size: Size
    num_hidden_layers: Depth
    num_attention_heads: Size
    intermediate_size: Size
    image_size: Size
    patch_size: Size
    vision_output_dim: Size
    num_channels: Size = 3
    pixel_shuffle_ratio: Annotated[float, Meta(ge=0.01, le=1)] = 0.5
    rope_theta: Positive = 10000.0

    def __post_init__(self) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size is no multiple of num_attention_heads")


class Architecture(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Depth
    max_position_embeddings: Size
    tie_word_embeddings: bool = False
    has_head: bool = True  # false for a bare, untied LlamaModel
    embedding_scale: Positive = 1.0
    residual_scale: Positive = 1.0  # of what attention and the MLP each add
    logit_scale: Positive = 1.0
    final_logit_softcapping: Positive | None = None
    # Multi-token prediction. These layers are numbered on from the last, and are of its kind.
    num_nextn_predict_layers: Annotated[int, Meta(ge=0, le=64)] = 0
    vision: Vision | None = None

    # Attention
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    qkv_bias: bool = False
    attention_out_bias: bool = False
    qk_norm: bool = False  # learned, on each head
    attention_scale: Positive | None = None  # of its logits; None is head_dim ** -0.5
    attn_logit_softcapping: Positive | None = None
    sliding_window: Size | None = None  # tokens seen, the current one included
    full_attention_layers: Layers = ()  # those that ignore the window
    qk_l2_norm_layers: Layers = ()  # those that norm queries and keys without weights
    attention_chunk_size: Size | None = None  # layers with RoPE see only their own chunk
    attn_temperature_floor: Size | None = None  # where layers without RoPE begin to scale queries
    attn_temperature_scale: float = 0.1

    # Latent attention. The last `qk_rope_head_dim` of a head's `head_dim` rows are rotated.
    latent_attention: bool = False
    q_lora_rank: Size | None = None
    kv_lora_rank: Size | None = None
    qk_rope_head_dim: Size | None = None
    v_head_dim: Size | None = None

    # Positions
    positions: Literal["rope", "learned"] = "rope"
    rope_theta: Positive = 10000.0
    rope_scaling: RopeScaling | None = None
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    rope_interleaved: bool = False  # rotates neighbouring rows, not the two halves of a head
    layers_without_rope: Layers = ()

    # Norms
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: Annotated[float, Meta(ge=0)]
    zero_centered_norms: bool = False  # the gain is one plus the weight
    post_norms: bool = False  # also after attention and after the MLP

    # The MLP
    intermediate_size: Size
    hidden_act: Activation = "silu"
    gated_mlp: bool = True
    mlp_bias: bool = False

    # Experts
    num_experts: Count = 0
    dense_layers: Layers = ()  # those that have the plain MLP in their place
    moe_intermediate_size: Size | None = None
    shared_expert_intermediate_size: Size | None = None
    shared_expert_gate: bool = False
    num_experts_per_tok: Count = 0
    router_score: Literal["softmax", "sigmoid"] = "softmax"
    norm_topk_prob: bool = True  # the chosen experts' scores sum to one
    routed_scaling_factor: Positive = 1.0
    router_bias: bool = False  # added to the scores for choosing only
    router_scales_input: bool = False  # of an expert, and not its output
    n_group: Size = 1  # experts are chosen from the best `topk_group` of these groups,
    topk_group: Size = 1
    experts_scored_per_group: Count = 2  # ranked by the sum of this many of their scores

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) is no multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        latent = self.kv_lora_rank, self.qk_rope_head_dim, self.v_head_dim
        if self.latent_attention and (None in latent or self.rotary_dim >= self.head_dim):
            raise ValueError("latent attention lacks kv_lora_rank, qk_rope_head_dim or v_head_dim")
        if self.positions == "rope" and self.rotary_dim % 2:
            raise ValueError(f"RoPE cannot rotate {self.rotary_dim} rows of a head, an odd number")
        if self.num_experts * self.num_hidden_layers > MOST_EXPERTS:
            raise ValueError(f"num_experts in all layers is past the limit of {MOST_EXPERTS:,}")
        if self.num_experts and not self.moe_intermediate_size:
            raise ValueError("there are experts but no moe_intermediate_size")
        if self.num_experts and not 0 < self.num_experts_per_tok <= self.num_experts:
            raise ValueError("num_experts_per_tok must be between 1 and num_experts")

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim or int(self.head_dim * self.partial_rotary_factor)

    @property
    def prediction_layers(self) -> range:
        return range(self.num_hidden_layers, self.num_hidden_layers + self.num_nextn_predict_layers)

    @property
    def plain_attention_length(self) -> int | None:
        """Up to this many tokens, attention in chunks and its temperature make no difference."""
        limits = [self.attention_chunk_size] if self.attention_chunk_size else []
        if self.attn_temperature_floor and self.layers_without_rope:
            limits.append(self.attn_temperature_floor - 1)
        return min(limits, default=None)

    def scale(self, name: str) -> float:
        """One of the `SCALES` as a number."""
        return float(getattr(self, name) or self.head_dim**-0.5)

    def has_experts(self, layer: int) -> bool:
        return (
            self.num_experts > 0 and min(layer, self.num_hidden_layers - 1) not in self.dense_layers
        )


_FIELDS = fields(Architecture)  # once: it takes half a millisecond
FEATURES = tuple(field.name for field in _FIELDS)
TYPES = {field.name: field.type for field in _FIELDS}
DEFAULTS = {field.name: field.default for field in _FIELDS if not field.required}
