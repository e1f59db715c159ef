"""GPT-OSS: attention sinks, and experts with biases and a clamped activation."""

from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.blocks import DECODER_RULES, LAYER
from weightferry.dialects.hf.experts import DeclaredTranspose
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.rules import Fuse, Rule, expert_rows, under
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.rope import YarnScaling

_GATE_UP = "expert_gate", "expert_up"


def _read_default_scaling(cfg: TypedConfig, features: Features) -> Values:
    """The class has the releases' YaRN unless the config names another kind of RoPE."""
    is_stated = cfg.raw("rope_scaling") or cfg.raw("rope_parameters")
    return {} if is_stated else {"rope_scaling": YarnScaling(32.0, 4096, truncate=False)}


GPT_OSS = Family(
    model_type="gpt_oss",
    causal_class="GptOssForCausalLM",
    bare_class="GptOssModel",
    defaults={"head_dim": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    | {"rms_norm_eps": 1e-5, "sliding_window": 128, "attention_bias": True}
    | {"num_experts_per_tok": 4, "swiglu_limit": 7.0},
    settings=[
        blocks.SIZES,
        blocks.HEAD_DIM,
        blocks.ATTENTION_BIAS,
        blocks.layer_types(lambda cfg, layer: layer % 2 == 0),
        rope(150000.0),
        Derived(
            _read_default_scaling,
            lambda a: {} if a.rope_scaling else {"rope_scaling": {"rope_type": "default"}},
        ),
        Carry("num_local_experts", "num_experts", also=["num_experts"]),
        Carry("intermediate_size"),
        Carry("intermediate_size", "moe_intermediate_size"),
        Carry("num_experts_per_tok"),
        Derived(
            lambda cfg, _: {"swiglu_limit": cfg.get("swiglu_limit", float, 7.0)},
            lambda a: {"swiglu_limit": a.swiglu_limit or 7.0},
        ),
        Switch("swiglu_alpha", 1.702),
        Fixed(hidden_act="quick_gelu", glu_linear_offset=1.0, attention_sinks=True),
        Fixed(mlp_bias=True, router_logit_bias=True),
    ],
    rules=[
        *under(
            LAYER + "mlp.",
            Rule("router.*", "router"),
            Rule("experts.gate_up_proj", *_GATE_UP, via=[Fuse(expert_rows), DeclaredTranspose()]),
            Rule("experts.gate_up_proj_bias", *_GATE_UP, via=[Fuse(expert_rows)], part="bias"),
            Rule("experts.down_proj", "expert_down", via=[DeclaredTranspose()]),
            Rule("experts.down_proj_bias", "expert_down", part="bias"),
        ),
        *DECODER_RULES,
    ],
    admits=lambda a: a.num_experts > 0 and a.attention_sinks,
)

FAMILIES = [GPT_OSS]
