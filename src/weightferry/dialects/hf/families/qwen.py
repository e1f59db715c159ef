"""Qwen2 (also 1.5 and 2.5), Qwen3, and their mixtures of experts."""

from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.blocks import DECODER, DECODER_RULES, EXPERT_RULES, LAYER, layer_types
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.rules import Rule
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Table, Values
from weightferry.mapping.typed_config import TypedConfig

_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_SWITCH = "use_sliding_window"

_LATER_LAYERS_SLIDE = layer_types(
    lambda cfg, layer: layer >= cfg.get("max_window_layers", int, 0), switch=_SWITCH
)
_EVEN_LAYERS_SLIDE = layer_types(
    lambda cfg, layer: layer % 2 == 0 and layer < cfg.get("max_window_layers", int, 0),
    switch=_SWITCH,
)
_ALL_LAYERS_SLIDE = Derived(
    lambda cfg, _: {
        "sliding_window": (cfg.get(_SWITCH, bool) and cfg.raw("sliding_window")) or None
    },
    lambda a: (
        {_SWITCH: True, "sliding_window": a.sliding_window}
        if a.sliding_window
        else {_SWITCH: False}
    ),
)


def _read_dense_layers(cfg: TypedConfig, features: Features) -> Values:
    listed = cfg.get("mlp_only_layers", set[int], set())
    step = max(1, cfg.get("decoder_sparse_step", int, 1))
    return {"dense_layers": features.layers(lambda i: i in listed or (i + 1) % step)}


EXPERTS = Table(
    Carry("num_experts", also=["num_local_experts"]),
    Carry("moe_intermediate_size"),
    Carry("num_experts_per_tok"),
    Carry("norm_topk_prob", default=lambda f: False),
    Derived(
        _read_dense_layers,
        lambda a: {"mlp_only_layers": list(a.dense_layers), "decoder_sparse_step": 1},
    ),
)
SHARED_EXPERT_RULES = [
    *blocks.mlp("mlp.shared_expert.", "shared_"),
    Rule(LAYER + "mlp.shared_expert_gate.*", "shared_router"),
]

QWEN2 = Family(
    model_type="qwen2",
    causal_class="Qwen2ForCausalLM",
    bare_class="Qwen2Model",
    defaults=_DEFAULTS | {"num_key_value_heads": 32},
    settings=[DECODER, rope(), _LATER_LAYERS_SLIDE, Fixed(qkv_bias=True)],
    rules=DECODER_RULES,
)

QWEN2_MOE = Family(
    model_type="qwen2_moe",
    causal_class="Qwen2MoeForCausalLM",
    bare_class="Qwen2MoeModel",
    defaults=_DEFAULTS | {"num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": True},
    settings=[
        DECODER,
        rope(),
        _EVEN_LAYERS_SLIDE,
        EXPERTS,
        Carry("qkv_bias"),
        Carry("shared_expert_intermediate_size"),
        Fixed(shared_expert_gate=True),
    ],
    rules=[*DECODER_RULES, *EXPERT_RULES, *SHARED_EXPERT_RULES],
    admits=lambda a: bool(a.num_experts and a.shared_expert_intermediate_size),
)

QWEN3 = Family(
    model_type="qwen3",
    causal_class="Qwen3ForCausalLM",
    bare_class="Qwen3Model",
    defaults=_DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128},
    settings=[DECODER, rope(), _LATER_LAYERS_SLIDE, blocks.ATTENTION_BIAS, Fixed(qk_norm=True)],
    rules=DECODER_RULES,
)

QWEN3_MOE = Family(
    model_type="qwen3_moe",
    causal_class="Qwen3MoeForCausalLM",
    bare_class="Qwen3MoeModel",
    defaults=_DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
    settings=[
        DECODER,
        rope(),
        _ALL_LAYERS_SLIDE,
        EXPERTS,
        blocks.ATTENTION_BIAS,
        Fixed(qk_norm=True),
    ],
    rules=[*DECODER_RULES, *EXPERT_RULES],
    admits=lambda a: a.num_experts > 0,
)

FAMILIES = [QWEN2, QWEN2_MOE, QWEN3, QWEN3_MOE]
