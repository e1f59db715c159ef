"""Recipes of mixtures of experts, with settings that Bridge's samples of them lack."""

from support.sizes import LATENT, YARN

INDEXED = LATENT | {"index_topk": 5, "index_n_heads": 12, "index_head_dim": 16}

BRIDGE_RECIPES = {
    # Bridge's own import ignores this order of the layers, this limit and this YaRN.
    "gpt_oss_unlike_releases": (
        "gpt_oss",
        {"num_local_experts": 12, "intermediate_size": 20, "num_experts_per_tok": 3}
        | {"sliding_window": 5, "swiglu_limit": 1.5, "rope_scaling": YARN}
        | {"layer_types": ["full_attention", *["sliding_attention"] * 2, "full_attention"]},
    ),
    "olmoe_grouped": (
        "olmoe",
        {"num_experts": 12, "intermediate_size": 20, "num_experts_per_tok": 3}
        | {"head_dim": 6, "norm_topk_prob": True},
    ),
    "deepseek_v32": (
        "deepseek_v32",
        INDEXED | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "glm_moe_dsa_shared": (
        "glm_moe_dsa",
        INDEXED | {"indexer_types": ["full", "shared", "full", "shared"]},
    ),
}
