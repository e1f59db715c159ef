"""An architecture is a set of features, not a family name. The defaults describe Llama.

Features have transformers' names where it has one, because users type them after `--set` and
`--accept`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from weightferry.model.rope import RopeScaling

MOST_LAYERS = 4096
MOST_EXPERTS = 1_000_000  # in all layers together; Kimi K2 has 23,040

Size = Annotated[int, Meta(ge=1, lt=2**40)]
Count = Annotated[int, Meta(ge=0, le=MOST_EXPERTS)]
Depth = Annotated[int, Meta(ge=1, le=MOST_LAYERS)]
Positive = Annotated[float, Meta(gt=0)]
Layers = tuple[int, ...]  # layer numbers from 0, ascending
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"]


class Architecture(Struct, frozen=True, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Depth
    max_position_embeddings: Size
    tie_word_embeddings: bool = False
    has_head: bool = True  # false for a bare, untied LlamaModel
    embedding_scale: Positive = 1.0
    logit_scale: Positive = 1.0
    final_logit_softcapping: Positive | None = None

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

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) is no multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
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
        return int(self.head_dim * self.partial_rotary_factor)

    def has_experts(self, layer: int) -> bool:
        return self.num_experts > 0 and layer not in self.dense_layers


FEATURES: tuple[str, ...] = Architecture.__struct_fields__
