"""The settings of the models that are measured, all in bfloat16."""

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}

_LLAMA4 = _LLAMA | {
    "model_type": "llama4_text",
    "intermediate_size": 3072,
    "intermediate_size_mlp": 8192,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_local_experts": 16,
}

_KIMI = {
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 64,
    "kv_lora_rank": 512,
    "v_head_dim": 128,
    "n_routed_experts": 384,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 0,
}

_MROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}

# But for `small` and `tiny`, each is about 3 GB as it is measured.
_TIMED = {
    "llama": _LLAMA,
    "llama4": _LLAMA4,
    # One layer of Maverick, with 12 of its 128 experts.
    "maverick": _LLAMA4
    | {"vocab_size": 2048, "hidden_size": 5120, "intermediate_size": 8192, "num_hidden_layers": 1}
    | {"num_attention_heads": 40, "num_local_experts": 12},
    # 9,216 matrices of 330 kB.
    "experts": _LLAMA
    | {"model_type": "qwen3_moe", "vocab_size": 2048, "hidden_size": 640, "num_hidden_layers": 24}
    | {"num_attention_heads": 8, "num_experts": 128, "moe_intermediate_size": 256},
    # No size is a multiple of 64, and some are odd.
    "odd": _LLAMA
    | {"vocab_size": 50257, "hidden_size": 1610, "intermediate_size": 4507}
    | {"num_attention_heads": 23, "num_key_value_heads": 23, "num_hidden_layers": 18},
    # Nearly all of it is one embedding.
    "huge": _LLAMA | {"vocab_size": 700_001, "num_hidden_layers": 1, "tie_word_embeddings": True},
    # Two layers of GPT-OSS 20B, with 28 of their 32 experts.
    "gpt-oss": {"model_type": "gpt_oss", "vocab_size": 2048, "num_hidden_layers": 2}
    | {"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64}
    | {"num_local_experts": 28},
    # Qwen3.5: three layers of gated delta net for each of gated attention.
    "hybrid": _LLAMA
    | {"model_type": "qwen3_5_text", "num_hidden_layers": 20, "head_dim": 256}
    | {"num_attention_heads": 8, "num_key_value_heads": 2}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    # One layer of Kimi K2, with 30 of its 384 experts.
    "kimi": _KIMI
    | {"vocab_size": 2048, "num_hidden_layers": 1, "first_k_dense_replace": 0}
    | {"n_routed_experts": 30},
    # Nemotron-H: Mamba-2, attention and experts, each in a layer of its own.
    "mamba": {"model_type": "nemotron_h", "vocab_size": 32000, "hidden_size": 2688}
    | {"hybrid_override_pattern": "MEM*EMEMEM*E", "num_hidden_layers": 12}
    | {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128}
    | {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}
    | {"intermediate_size": 1856, "moe_intermediate_size": 1856, "n_routed_experts": 20}
    | {"moe_shared_expert_intermediate_size": 3712, "num_experts_per_tok": 6},
    # Qwen3-VL, with its whole tower and two layers of transposed experts.
    "vision": {
        "model_type": "qwen3_vl_moe",
        "text_config": _LLAMA
        | {"model_type": "qwen3_vl_moe_text", "vocab_size": 2048, "num_hidden_layers": 2}
        | {"head_dim": 128, "num_experts": 96, "moe_intermediate_size": 768}
        | {"num_experts_per_tok": 8, "rope_parameters": _MROPE},
        "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304}
        | {"num_heads": 16, "out_hidden_size": 2048, "deepstack_visual_indexes": [8, 16]},
    },
    "gemma4": {"model_type": "gemma4_text", "vocab_size": 32000, "hidden_size": 2816}
    | {"intermediate_size": 2112, "num_hidden_layers": 6, "num_attention_heads": 16}
    | {"num_key_value_heads": 8, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
    | {"num_experts": 32, "top_k_experts": 8, "moe_intermediate_size": 704},
    "deepseek-v4": {"model_type": "deepseek_v4", "vocab_size": 2048, "hidden_size": 4096}
    | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_attention_heads": 64}
    | {"num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64, "q_lora_rank": 1024}
    | {"n_routed_experts": 14, "moe_intermediate_size": 2048, "num_experts_per_tok": 6}
    | {"num_hash_layers": 0, "num_nextn_predict_layers": 0},
    # SmolLM2-135M's sizes.
    "small": _LLAMA
    | {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    | {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
    "tiny": _LLAMA
    | {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4},
    # Nearly all of it is 5120 x 16384 matrices.
    "wide": _LLAMA
    | {
        "vocab_size": 2048,
        "hidden_size": 5120,
        "intermediate_size": 16384,
        "num_hidden_layers": 5,
        "num_attention_heads": 40,
    },
}

_MAVERICK = _TIMED["maverick"] | {
    "vocab_size": 202048,
    "num_hidden_layers": 48,
    "intermediate_size_mlp": 16384,
    "num_local_experts": 128,
    "interleave_moe_layer_step": 2,
    "use_qk_norm": False,
}

# The others are at their real sizes.
MODELS = _TIMED | {
    "Maverick": _MAVERICK,
    "Maverick x 10": _MAVERICK | {"num_hidden_layers": 480},
    "Kimi K2": _KIMI,
    "Llama 3 8B": _LLAMA
    | {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_hidden_layers": 32},
    "Llama 3 70B, 2 layers": _LLAMA
    | {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672}
    | {"num_hidden_layers": 2, "num_attention_heads": 64},
}
