"""GLM-4.7-Flash, which is built as DeepSeek-V3 is."""

from dataclasses import replace

from weightferry.dialects.hf.experts import mlp_layer_types
from weightferry.dialects.hf.families.deepseek import DEEPSEEK_V3

DEFAULTS = {"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "n_shared_experts": 1} | {
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 192,
}


GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    model_type="glm4_moe_lite",
    causal_class="Glm4MoeLiteForCausalLM",
    bare_class="Glm4MoeLiteModel",
    classifiers={},
    released_module=None,
    serving_keys=(),
    defaults=DEFAULTS
    | {"q_lora_rank": 768, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8},
    settings=[*DEEPSEEK_V3.settings, mlp_layer_types(lambda cfg: 1)],
)

FAMILIES = [GLM4_MOE_LITE]
