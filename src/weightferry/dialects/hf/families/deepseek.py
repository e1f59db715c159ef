"""DeepSeek-V3, R1 and V3.2, Kimi K2, which has V3's class, and GLM-4.5, which has its experts."""

from dataclasses import replace

from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.blocks import DECODER_RULES, EXPERT_RULES, LAYER
from weightferry.dialects.hf.experts import first_dense, mlp_layer_types, shared_experts
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.rules import Rule, under
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.features import Size


def _read_dense_layers(cfg: TypedConfig, features: Features) -> Values:
    count = first_dense(cfg)
    return {"dense_layers": features.layers(lambda i: i < count)}


_EXPERTS = Table(
    Carry("n_routed_experts", "num_experts", also=["num_local_experts"]),
    Carry("moe_intermediate_size"),
    Derived(_read_dense_layers, lambda a: {"first_k_dense_replace": len(a.dense_layers)}),
    shared_experts("n_shared_experts"),
    Carry("num_experts_per_tok"),
    Carry("norm_topk_prob"),
    Carry("routed_scaling_factor"),
    Carry("n_group"),
    Carry("topk_group"),
    Carry("num_nextn_predict_layers", default=lambda f: 1, also=["num_mtp_layers"]),
    Fixed(router_score="sigmoid", router_bias=True),
    # Read by the code that the releases ship, and by vLLM.
    Switch("scoring_func", "sigmoid"),
    Switch("topk_method", "noaux_tc"),
    Switch("moe_layer_freq", 1),
)

_LATENT = Table(
    Fixed(latent_attention=True),
    Carry("q_lora_rank"),
    Carry("kv_lora_rank"),
    Carry("qk_rope_head_dim"),
    Carry("v_head_dim"),
    Carry("rope_interleave", "rope_interleaved", default=lambda f: True),
    Derived(
        lambda cfg, f: {
            "head_dim": cfg.get("qk_nope_head_dim", Size, 128) + (f["qk_rope_head_dim"] or 0)
        },
        # The releases' own code has no `rope_interleave`, so always write what it computes.
        lambda a: {
            "qk_nope_head_dim": a.head_dim - a.rotary_dim,
            "rope_interleave": True,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
        },
    ),
    Switch("attention_bias", False),
)

RULES = [
    *DECODER_RULES,
    *EXPERT_RULES,
    *blocks.mlp("mlp.shared_experts.", "shared_"),
    *under(
        LAYER,
        Rule("mlp.gate.e_score_correction_bias", "router_bias"),
        Rule("self_attn.q_a_proj.*", "q_down"),
        Rule("self_attn.q_a_layernorm.*", "q_latent_norm"),
        Rule("self_attn.q_b_proj.*", "q_up"),
        Rule("self_attn.kv_a_proj_with_mqa.*", "kv_down"),
        Rule("self_attn.kv_a_layernorm.*", "kv_latent_norm"),
        Rule("self_attn.kv_b_proj.*", "kv_up"),
        Rule("self_attn.indexer.wq_b.*", "index_q"),
        Rule("self_attn.indexer.wk.*", "index_k"),
        Rule("self_attn.indexer.k_norm.*", "index_k_norm"),
        Rule("self_attn.indexer.weights_proj.*", "index_weights"),
        Rule("enorm.*", "next_embedding_norm"),
        Rule("hnorm.*", "next_hidden_norm"),
        Rule("eh_proj.*", "next_projection"),
        Rule("shared_head.norm.*", "next_final_norm"),
    ),
]
_COPIES = {LAYER + "embed_tokens.weight": "embedding", LAYER + "shared_head.head.weight": "head"}
_DEFAULTS = {"n_shared_experts": 1, "num_experts_per_tok": 8}

DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    causal_class="DeepseekV3ForCausalLM",
    bare_class="DeepseekV3Model",
    released_module="modeling_deepseek",
    serving_keys=("moe_layer_freq", "scoring_func", "topk_method"),
    defaults=_DEFAULTS
    | {"max_position_embeddings": 4096, "q_lora_rank": 1536, "qk_rope_head_dim": 64}
    | {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
    settings=[
        blocks.SIZES,
        Carry("intermediate_size"),
        blocks.HIDDEN_ACT,
        rope(),
        _LATENT,
        _EXPERTS,
    ],
    rules=RULES,
    prediction_copies=_COPIES,
    admits=lambda a: a.latent_attention and a.num_experts > 0,
)

DEEPSEEK_V32 = replace(
    DEEPSEEK_V3,
    model_type="deepseek_v32",
    causal_class="DeepseekV32ForCausalLM",
    bare_class="DeepseekV32Model",
    classifiers={},
    released_module=None,
    defaults={**DEEPSEEK_V3.defaults, "max_position_embeddings": 163840}
    | {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128},
    settings=[
        *DEEPSEEK_V3.settings,
        mlp_layer_types(first_dense),
        Carry("index_topk"),
        Carry("index_n_heads"),
        Carry("index_head_dim"),
        Fixed(indexed_attention=True, rope_interleaved=True),
        Switch("rope_interleave", True),
        Switch("mlp_bias", False),
    ],
    admits=lambda a: a.indexed_attention and a.num_experts > 0 and bool(a.q_lora_rank),
)

GLM4_MOE = Family(
    model_type="glm4_moe",
    causal_class="Glm4MoeForCausalLM",
    bare_class="Glm4MoeModel",
    classifiers={},
    defaults=_DEFAULTS
    | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}
    | {"first_k_dense_replace": 1},
    settings=[
        blocks.DECODER,
        rope(default_fraction=0.5),
        _EXPERTS,
        Carry("attention_bias", "qkv_bias"),
        Carry("use_qk_norm", "qk_norm"),
    ],
    rules=RULES,
    prediction_copies=_COPIES,
    admits=lambda a: a.num_experts > 0,
)

KIMI_K2 = replace(DEEPSEEK_V3, model_type="kimi_k2", in_transformers=False)

FAMILIES = [DEEPSEEK_V3, KIMI_K2, DEEPSEEK_V32, GLM4_MOE]
