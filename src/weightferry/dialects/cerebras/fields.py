"""Every field of the `model` section, and the releases that accept it.

From 2.3 on a release rejects a field that it does not know. Nested fields have dotted names.
"""

from typing import Any, NamedTuple

from weightferry.dialects.cerebras.releases import NEWEST, OLDEST, Release


class Span(NamedTuple):
    """The first and the last release that accept a field."""

    first: Release
    last: Release


def _fields(
    names: str, first: tuple[int, int] = OLDEST, last: tuple[int, int] = NEWEST
) -> dict[str, Span]:
    return dict.fromkeys(names.split(), Span(Release(*first), Release(*last)))


KEY_VALUE_HEADS = "extra_attention_params.num_kv_groups"
ROPE_ARGUMENT = "pos_scaling_extra_args."

# These state the function, and are written from the architecture.
FUNCTION = {
    **_fields(
        """vocab_size hidden_size num_hidden_layers max_position_embeddings share_embedding_weights
        num_heads attention_module attention_type use_projection_bias_in_attention
        use_ffn_bias_in_attention position_embedding_type rotary_dim layer_norm_epsilon filter_size
        nonlinearity use_ffn_bias embeddings_scale output_logits_scale scale_qk_dot_by_d"""
    ),
    **_fields("use_rms_norm", last=(1, 9)),
    **_fields(f"norm_type {KEY_VALUE_HEADS}", (2, 0)),
    **_fields("rope_theta pos_scaling_factor", (2, 1)),
    **_fields("attention_sliding_window_length", (2, 2)),
    **_fields(
        """attention_inner_dim attention_logit_softcapping pos_scaling_type
        sliding_window_every_other_decoder_layer mup_base_hidden_size
        mup_base_filter_size attention_logits_alpha output_logits_alpha scale_output_logits_by_d
        moe.num_experts moe.top_k moe.moe_implementation""",
        (2, 3),
    ),
    **{
        ROPE_ARGUMENT + name: span
        for name, span in _fields(
            """original_max_position_embeddings low_freq_factor high_freq_factor beta_fast beta_slow
            mscale_a mscale_b""",
            (2, 3),
        ).items()
    },
    # 2.3 accepts these too, but never hands them to its model.
    **_fields("name norm_first_sandwich final_logit_softcapping", (2, 4)),
    **_fields("moe.expert_weighting_normalization", (2, 5)),
    **_fields(f"sliding_window_every_other_decoder_layer_pattern {ROPE_ARGUMENT}truncate", (2, 10)),
}

# These say how to train or sample. They go unchanged to each release that accepts them.
TRAINING = {
    **_fields(
        """dropout_rate embedding_dropout_rate attention_dropout_rate attention_softmax_fp32
        initializer_range initializer embedding_initializer output_layer_initializer loss_scaling
        loss_weight compute_eval_metrics"""
    ),
    **_fields("scale_glu_initialization", last=(1, 9)),
    **_fields("use_bfloat16", last=(2, 0)),
    **_fields("fp16_type", (2, 1), (2, 3)),
    **_fields("mixed_precision", last=(2, 3)),
    **_fields("start_token stop_sequences max_tokens loop_dim", (2, 2)),
    **_fields(
        """ffn_initializer ffn_output_layer_initializer lr_adjustment_groups boundary_casting
        temperature top_k top_p moe.load_balancing_loss_coef moe.router_fp32
        moe.gate_initializer""",
        (2, 3),
    ),
    **_fields("compression selective_grad", (2, 3), (2, 3)),
    **_fields("fold_rope_consts", (2, 4)),
    **_fields("use_experimental_flex_api", (2, 5)),
}

# These change the function in a way that no other format has, unless they hold one of these values.
SWITCHES: dict[str, tuple[Any, ...]] = {
    "attention_chunk_size": (),
    "attention_qk_norm_layer": (),  # the norms are made and stored, but never applied
    "attention_sink_tokens": (0,),
    "attention_vertical_column_spacing": (),
    "attention_vertical_column_width": (),
    "attn_memory_chunk_size": (),
    "constant_pos_embedding": (),
    "cross_attention_layers": ([],),
    "embedding_layer_norm": (False,),
    "extra_ffn_params.static_dual_expert": (False,),
    "fixed_sparse_attention": (),
    "lora_params": (),
    "memory_tokens.num_memory_tokens_per_chunk": (0,),
    "moe.expert_weighting_nonlinearity": ("softmax",),
    "moe.null_expert_bias": (0,),
    "moe.num_shared_experts": (0,),
    "moe.probability_before_ffn": (False,),
    "moe.router_selection_nonlinearity": ("softmax",),
    "moe.router_use_bias": (False,),
    "moe.routing_algorithm": ("learned",),
    "num_extra_input_vocab_tokens": (0,),
    "num_memory_tokens_per_chunk": (0,),
    "position_embedding_offset": (0,),
    ROPE_ARGUMENT + "extrapolation_factor": (1,),
    "rel_distance_mode": ("default",),
    "scale_qk_dot_by_layer_idx": (False,),
    "use_bias_in_output": (False,),
    "use_position_embedding": (True,),
    "use_sink_token": (False,),
}

# These choose a kernel, qualify a switch, or are written by Cerebras' tools and read by no model.
IDLE = frozenset(
    """alibi_implementation alibi_trainable_slopes allow_multireplica attention_kernel
    attention_qk_norm_eps dtype end_token
    extra_attention_params.attention_kernel moe.sinkhorn_n_iters norm_first
    num_relative_attention_buckets pad_rope precision_opt_level rel_distance_extra_args
    tf_summary use_ff_layer1_dropout""".split()  # noqa: SIM905
)

# The names under which a validated config, as a training checkpoint embeds it, holds a field.
ALIASES = {
    "embd_pdrop": "embedding_dropout_rate",
    "moe_params": "moe",
    "memory_tokens_config": "memory_tokens",
}
GROUPS = ("extra_attention_params", "extra_ffn_params", "memory_tokens", "moe", ROPE_ARGUMENT[:-1])


def accepts(release: Release, name: str) -> bool:
    span = FUNCTION.get(name) or TRAINING[name]
    return span.first <= release <= span.last


def is_known(name: str) -> bool:
    listed = any(name in table for table in (FUNCTION, TRAINING, SWITCHES, IDLE))
    return listed or name.startswith("memory_tokens.")
