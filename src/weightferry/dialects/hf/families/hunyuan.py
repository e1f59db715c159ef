"""Tencent's Hy3, which computes what GLM-4.5 does under other names."""

from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.blocks import LAYER
from weightferry.dialects.hf.experts import mlp_layer_types, shared_experts
from weightferry.dialects.hf.families import deepseek
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.rules import Rule, renamed_on_loading, under
from weightferry.mapping.settings import Carry, Derived, Fixed, Switch

HY_V3 = Family(
    model_type="hy_v3",
    causal_class="HYV3ForCausalLM",
    bare_class="HYV3Model",
    classifiers={},
    defaults={"head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    | {"rms_norm_eps": 1e-5, "num_experts_per_tok": 8, "num_shared_experts": 1}
    | {"router_scaling_factor": 2.826},
    settings=[
        blocks.DECODER,
        blocks.ATTENTION_BIAS,
        rope(11158840.0),
        Fixed(qk_norm=True, router_score="sigmoid", router_bias=True),
        Carry("num_experts", also=["num_local_experts"]),
        Carry("moe_intermediate_size"),
        Carry("num_experts_per_tok"),
        Carry("router_scaling_factor", "routed_scaling_factor"),
        shared_experts("num_shared_experts"),
        mlp_layer_types(lambda cfg: 1),
        Carry("num_nextn_predict_layers"),
        Switch("mlp_bias", False),
        # Read by vLLM and Megatron-Bridge.
        Switch("qk_norm", True),
        Derived(writer=lambda a: {"qk_norm": True}),
    ],
    rules=[
        *renamed_on_loading(
            Rule(LAYER + "mlp.router.gate.*", "router"),
            *blocks.mlp("mlp.shared_mlp.", "shared_"),
            Rule(LAYER + "mlp.expert_bias", "router_bias"),
        ),
        *under(
            LAYER,
            Rule("mlp.e_score_correction_bias", "router_bias"),
            Rule("final_layernorm.*", "next_final_norm"),
        ),
        *deepseek.RULES,
    ],
    admits=lambda a: a.num_experts > 0,
)

FAMILIES = [HY_V3]
