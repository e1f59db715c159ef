"""The types that transformers 5 demands of the config keys that we only pass on.

It rejects `256.0` for a token id, and `1` for a float. Such values come from tools that keep all
numbers as floats, and from people who edit the file. A test holds these tables against the config
classes of the installed transformers.
"""

from contextlib import suppress
from typing import Any, Literal

import msgspec

from weightferry.containers.documents import Document
from weightferry.dialects.common.tower_settings import AUDIO, MARKERS, VISION
from weightferry.mapping.typed_config import Corrections, TypedConfig
from weightferry.side_files.tokenizer import IMAGE_TOKENS, SPECIAL_IDS


def _keys(kind: object, names: str) -> dict[str, object]:
    return dict.fromkeys(names.split(), kind)


# A value of these that cannot be given its type stops the run.
_TYPES: dict[str, object] = {
    "eos_token_id": int | list[int],
    "use_bidirectional_attention": bool | Literal["all", "vision"],
    **_keys(list[int], "moe_layers no_rope_layers mlp_only_layers"),
    **dict.fromkeys(IMAGE_TOKENS, int),
    **_keys(
        int,
        """bos_token_id pad_token_id pretraining_tp chunk_size_feed_forward max_window_layers
        sliding_window original_max_position_embeddings no_rope_layer_interval num_mtp_layers
        head_dim qk_head_dim projector_input_dim projector_output_dim""",
    ),
    **_keys(
        float,
        """initializer_range router_aux_loss_coef router_jitter_noise rms_norm_eps norm_eps
        layer_norm_epsilon routed_scaling_factor attn_logit_softcapping final_logit_softcapping
        attn_scale pixel_shuffle_ratio attention_dropout""",
    ),
    **_keys(
        int | float, "resid_pdrop embd_pdrop attn_pdrop summary_first_dropout projector_dropout"
    ),
    **_keys(
        bool,
        """use_cache output_router_logits output_hidden_states return_dict is_encoder_decoder
        summary_use_proj summary_proj_to_labels reorder_and_upcast_attn add_cross_attention
        scale_attn_by_inverse_layer_idx attention_bias
        multi_modal_projector_bias""",
    ),
}
# For these, null means something else than absent. For the rest, transformers 5 rejects it.
_MAY_BE_NULL = (
    *SPECIAL_IDS,
    *("sliding_window", "max_window_layers", "head_dim", "use_bidirectional_attention"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
)
# Only some classes have these. Elsewhere the name may mean something else, so a value that cannot
# be given the type is left alone.
_USUAL_TYPES: dict[str, object] = {
    "sliding_window_pattern": int | str,
    **_keys(dict[str, int], "label2id compress_rates"),
    **_keys(int | list[int], "patch_size temporal_patch_size image_size vision_feature_layer"),
    # transformers 5 saves an infinite limit as an object.
    **_keys(list[float | dict[str, str]], "time_step_limit mamba_dt_limit"),
    **_keys(
        list[int],
        """ple_layer_ids fullatt_block_indexes deepstack_visual_indexes subsampling_conv_channels
        compress_ratios mrope_section weight_block_size""",
    ),
    **_keys(
        int,
        """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
        num_key_value_heads max_position_embeddings n_positions n_embd n_layer n_head n_inner
        query_pre_attn_scalar attention_chunk_size floor_scale num_logits_to_keep seed
        num_nextn_predict_layers num_kv_shared_layers global_head_dim num_global_key_value_heads
        vocab_size_per_layer_input hidden_size_per_layer_input

        num_experts num_local_experts n_routed_experts n_shared_experts num_shared_experts
        num_experts_per_tok top_k_experts n_group topk_group first_k_dense_replace
        moe_intermediate_size intermediate_size_mlp shared_expert_intermediate_size
        moe_shared_expert_intermediate_size moe_latent_size decoder_sparse_step
        interleave_moe_layer_step moe_k moe_num_experts moe_num_shared_experts
        moe_layer_start_index moe_layer_end_index moe_layer_interval moe_layer_freq

        q_lora_rank kv_lora_rank o_lora_rank o_groups qk_rope_head_dim qk_nope_head_dim v_head_dim
        index_topk index_head_dim index_n_heads index_kpool indexer_n_heads indexer_kv_heads
        indexer_head_dim indexer_budget indexer_compress_ratio hc_mult hc_sinkhorn_iters hc_count
        hc_lowrank index_skip_topk_offset index_topk_freq compress_rate_csa compress_rate_hca
        num_hash_layers rotary_dim

        linear_head_dim linear_num_heads linear_conv_kernel_dim linear_key_head_dim
        linear_value_head_dim linear_num_key_heads linear_num_value_heads full_attention_interval
        ssm_state_size mamba_num_heads mamba_head_dim n_groups conv_kernel expand chunk_size
        mamba_n_groups mamba_d_conv mamba_expand mamba_chunk_size short_conv_kernel_size

        ple_embed_dim ple_conv_kernel_size ngram_size heads_per_ngram ngram_vocab_size_base
        make_ngram_vocab_size_divisible_by split_ngram_parts

        depth num_heads num_channels in_channels spatial_merge_size out_hidden_size window_size
        tokens_per_second num_position_embeddings position_embedding_size pooling_kernel_size
        projection_intermediate_size vision_output_dim mm_tokens_per_image conv_kernel_size
        attention_context_left attention_context_right output_proj_dims

        image_token_id video_token_id audio_token_id vision_start_token_id vision_end_token_id

        bits num_bits group_size""",
    ),
    **dict.fromkeys(MARKERS, int),
    **_keys(
        float,
        """layer_norm_eps hc_eps swiglu_limit swiglu_alpha router_scaling_factor moe_norm_min
        partial_rotary_factor attention_factor clip_qkv linear_lower_bound gate_lower_bound
        time_step_min time_step_max time_step_floor residual_weight attention_logit_cap
        attention_invalid_logits_value gradient_clipping mamba_dt_min mamba_dt_max
        mamba_dt_init_floor""",
    ),
    **_keys(
        bool,
        """tie_word_embeddings use_bias mlp_bias qkv_bias use_conv_bias mamba_proj_bias use_qk_norm
        use_sliding_window rope_interleave scale_attn_weights attn_temperature_tuning
        attention_k_eq_v norm_topk_prob enable_moe_block enable_moe_fp32_combine
        moe_shared_expert_overlap use_double_wide_mlp index_kpool_always_select_tail
        use_mamba_kernels residual_in_fp32 rescale_prenorm_residual vision_use_head
        use_clipped_linears standardize multimodal_projector_bias mamba_conv_bias""",
    ),
}


def typed(config: Document) -> Document:
    """Also in the parts of a multimodal config."""
    # `--set` is applied already. With an empty one, an error can still advise it.
    cfg = TypedConfig(config, "config.json", corrections=Corrections({}))

    def convert(key: str, value: Any) -> Any:
        if key in ("text_config", VISION, AUDIO) and isinstance(value, dict):
            return typed(value)
        return cfg.get(key, _TYPES[key]) if key in _TYPES else _as_usual(key, value)

    return {
        key: convert(key, value)
        for key, value in config.items()
        if value is not None or key not in _TYPES or key in _MAY_BE_NULL
    }


def where_possible(config: Document) -> Document:
    """At any depth. This refuses nothing and removes nothing."""
    return {key: _as_usual(key, value) for key, value in config.items()}


def _as_usual(key: str, value: Any) -> Any:
    if kind := _USUAL_TYPES.get(key) or _TYPES.get(key):
        with suppress(msgspec.ValidationError, UnicodeError):
            return msgspec.convert(value, kind, strict=False)
    elif isinstance(value, dict):
        return where_possible(value)
    return value
