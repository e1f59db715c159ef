"""Recipes of the families that are made of attention, MLPs and plain experts."""

from support.sizes import EXPERTS, LATENT, LLAMA3, LLAMA4, ROUTED, YARN

RECIPES = {
    "llama": ("llama", {}),
    "llama_square": ("llama", {"num_key_value_heads": 8, "head_dim": 6, "intermediate_size": 48}),
    "llama_tied": ("llama", {"tie_word_embeddings": True}),
    "llama_biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama_attention_bias": ("llama", {"attention_bias": True}),
    "llama_linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "llama_3": (
        "llama",
        {"rope_scaling": LLAMA3, "rope_theta": 5e5, "max_position_embeddings": 16384},
    ),
    "llama_yarn": ("llama", {"rope_scaling": YARN}),
    "llama_yarn_tuned": (
        "llama",
        {"rope_scaling": YARN | {"attention_factor": 1.3, "beta_fast": 8.0, "beta_slow": 2.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mixtral": ("mixtral", {"num_local_experts": 12, "num_experts_per_tok": 3}),
    "gpt2": ("gpt2", {"n_inner": 88, "layer_norm_epsilon": 3e-4}),
    # Powers of two, which go into bfloat16 weights without rounding.
    "granite": (
        "granite",
        {"embedding_multiplier": 4.0, "residual_multiplier": 0.25, "logits_scaling": 8.0}
        | {"attention_multiplier": 0.5, "head_dim": 16, "tie_word_embeddings": True},
    ),
    "phi3": ("phi3", {"partial_rotary_factor": 0.6}),
    "qwen2": ("qwen2", {}),
    "qwen2_windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen2_moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 28, "head_dim": 6}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "maverick_text": (
        "llama4_text",
        LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    ),
    "glm4_moe": (
        "glm4_moe",
        ROUTED | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True},
    ),
    "qwen3_moe_mixed": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0, 3]}),
}

MORE_RECIPES = {
    "deepseek_v3_direct": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False},
    ),
    "scout_text": ("llama4_text", LLAMA4),
    "scout": (
        "llama4",
        LLAMA4 | {"rope_scaling": LLAMA3 | {"factor": 16.0, "high_freq_factor": 1.0}},
    ),
    "maverick": ("llama4", RECIPES["maverick_text"][1]),
}
