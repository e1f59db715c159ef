"""Settings whose names speak of the model's function, but which no table has to read.

Any other such name stops the run. A name that speaks of nothing needs no entry.
"""

from weightferry.mapping.typed_config import TypedConfig
from weightferry.mapping.unknown_settings import UnknownSettings

# The tables read these where they apply: with experts, latent attention, or a kind of RoPE scaling.
READ_WHEN_NEEDED = """
    moe_expert_capacity_factor moe_expert_rank_capacity_factor moe_mlp_glu_interleave_size
    moe_router_enable_expert_bias moe_router_force_biased moe_router_force_load_balancing
    moe_router_group_topk moe_router_load_balancing_type moe_router_num_groups
    moe_router_pre_softmax moe_router_score_function moe_router_topk moe_router_topk_limited_devices
    moe_router_topk_scaling_factor moe_shared_expert_gate moe_shared_expert_glu_interleave_size
    mscale mscale_all_dim original_max_position_embeddings
    max_position_embeddings qk_pos_emb_head_dim rope_type rotary_scaling_factor
    rope_scaling use_rope_scaling
    rope_scaling_factor yarn_beta_fast yarn_beta_slow yarn_correction_range_round_to_int yarn_mscale
    yarn_mscale_all_dim yarn_original_max_position_embeddings yarn_rotary_scaling_factor
    window_attn_skip_freq bias_activation_fusion openai_gelu squared_relu use_te_activation_func
    fix_router norm_topk_prob routed_scaling_factor shared_expert_gate topk_group
    use_shared_expert_gate rope_scaling_beta_fast rope_scaling_beta_slow rope_scaling_mscale
    rope_scaling_mscale_all_dim rope_scaling_original_max_position_embeddings yarn_scaling_factor
"""

# They act only in training, or choose between ways to compute the same thing.
_TRAINING = """
    add_position_embedding apply_query_key_layer_scaling apply_wd_to_qk_layernorm
    distribute_saved_activations embedding_min_norm moe_hybridep_routing_map_mode
    moe_router_bias_update_rate moe_router_padding_for_quantization moe_router_qb_num_bins
    moe_router_quantile_balancing_ema moe_router_quantile_balancing_estimation_scope
    mtp_kd_logit_temperature no_persist_layer_norm persist_layer_norm
    qk_clip qk_clip_alpha qk_clip_threshold
    apply_rope_no_in_complex compress_activation gkd_logits_topk moe_revert_type_after_topk
    moe_without_activation noisy_gate_policy opd_topk_per_position partition_activations scale_fmt
"""

# Details of a feature that has its own switch, or weights that we have no place for. Either of
# those stops the run when the feature is on.
_DETAILS = """
    attention_latent_norm_epsilon
    csa_compress_rotary_base csa_window_size dino_norm_last_layer dsa_indexer_k_norm_epsilon
    dsa_indexer_rope_interleaved dsa_indexer_rotate_activation dsa_indexer_scoring_relu
    dsa_indexer_skip_topk_offset dsa_indexer_topk dsa_indexer_topk_freq gdp_g_clamp_value
    mhc_norm_eps_inside_sqrt mhc_num_residual_streams moe_pad_expert_input_to_capacity
    moe_shortcut_post_norm moe_use_norm_before_up_proj mrope_section mup_attn_scale_power
    mup_base_head_dim mup_base_hidden_size mup_embedding_mult mup_output_mult mup_width_mult
    retriever_report_topk_accuracies retriever_score_scaling retro_attention_gate
    wide_residual_learned_retention wide_residual_retention_max_forget
    compress_rope_theta hc_mult index_skip_topk_offset index_topk index_topk_freq index_topk_pattern
    indexer_rope_interleave longrope_freqs_type qk_nope_head_dim qk_rope_head_dim
    shared_expert_gate_output_dimension
"""

# Such details under names that another fork may give a meaning of their own. They are harmless only
# beside one of the keys that show the switch, or the fork, to which they belong.
_ONLY_BESIDE = {
    "rope_scaling_factor": "use_rope_scaling rope_scaling rope_scaling_type",
    "rope_factor": "compress_rope_theta",
    "yarn_scaling_factor": "rope_scaling_type",
    "moe_topk": "patch_tokenizer_type",
    "router_type": "patch_tokenizer_type",
    "topk": "expert_interval",
    "moe_eval_capacity_factor": "patch_tokenizer_type expert_interval",
    "moe_min_capacity": "patch_tokenizer_type expert_interval",
    "moe_train_capacity_factor": "patch_tokenizer_type expert_interval rope_scaling_type",
}

# These configure the servers that generate samples in reinforcement learning.
_SERVERS = """
    miles_router_max_connections router_assignment_mode router_dp_aware use_miles_router
"""

NAMES = frozenset(f"{READ_WHEN_NEEDED} {_TRAINING} {_DETAILS} {_SERVERS}".split())
# MindSpeed copies each `deprecated_` argument to its new name, and miles uses `dsv4_` only with a
# layer spec of its own.
_PREFIXES = ("deprecated_", "dsv4_")


def _is_harmless(key: str, cfg: TypedConfig) -> bool:
    if key in _ONLY_BESIDE:
        return any(map(cfg.has_key, _ONLY_BESIDE[key].split()))
    return key in NAMES or key.startswith(_PREFIXES)


ALL_OTHERS_STOP = UnknownSettings(_is_harmless)
