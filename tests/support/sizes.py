"""The sizes that the recipes of tiny models are made of."""

# No two sizes are equal, so that a swapped pair cannot pass.
SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 256,
    "rms_norm_eps": 3e-4,
    "rope_theta": 5000.0,
    "bos_token_id": 1,
    "eos_token_id": [2, 5],
    "pad_token_id": None,
}
# More than ten experts, so that sorting their names as text cannot pass.
EXPERTS = {"num_experts": 12, "moe_intermediate_size": 20, "num_experts_per_tok": 3}
LLAMA4 = {
    "num_local_experts": 12,
    "intermediate_size": 20,
    "intermediate_size_mlp": 88,
    "max_position_embeddings": 16384,
    "rope_theta": 5e5,
}
ROUTED = {
    "n_routed_experts": 12,
    "moe_intermediate_size": 20,
    "num_experts_per_tok": 4,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
}
LATENT = ROUTED | {
    "num_key_value_heads": 8,
    "q_lora_rank": 28,
    "kv_lora_rank": 18,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6,
    "v_head_dim": 14,
    "head_dim": 6,
    "rms_norm_eps": 1e-6,
}
LLAMA4_VISION = {
    "hidden_size": 32,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "image_size": 24,
    "patch_size": 6,
    **dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 56),
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
