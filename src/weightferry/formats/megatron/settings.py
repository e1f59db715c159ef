"""The settings that Megatron's `args` and its model config spell alike.

A setting that no table reads is judged by its name. See `no_effect`.
"""

from collections.abc import Callable

from msgspec.structs import replace

from weightferry.formats.megatron import releases
from weightferry.formats.megatron.rope import latent_scaling
from weightferry.model import Architecture
from weightferry.model.architecture import Layers, Size
from weightferry.model.settings import (
    NEGATED,
    Carry,
    Derived,
    Features,
    Spelling,
    Switch,
    Table,
    Values,
)
from weightferry.model.stated import Stated

# The kinds of load balancing that leave the choice of experts to the scores. The last two are
# MindSpeed's.
_TOP_K_ROUTING = frozenset(
    {"aux_loss", "seq_aux_loss", "global_aux_loss", "none", "softmax_topk", "noaux_tc"}
)


def _read_biases(stated: Stated, features: Features) -> Values:
    everywhere = stated.get("add_bias_linear", bool, True)
    qkv = stated.get("add_qkv_bias", bool, False) or everywhere
    return {"qkv_bias": qkv, "attention_out_bias": everywhere, "mlp_bias": everywhere}


def _write_biases(a: Architecture) -> Values:
    return {"add_bias_linear": a.attention_out_bias or a.mlp_bias, "add_qkv_bias": a.qkv_bias}


def _layers_marked(
    stated: Stated, features: Features, key: str, mark: int, *, period_marks: int
) -> Layers:
    """Megatron gives a pattern as a list of 0 and 1, or as N: `period_marks` at every Nth layer."""
    if isinstance(stated.raw(key), list | tuple):
        pattern = features.per_layer(key, int) or []
        return tuple(layer for layer, entry in enumerate(pattern) if entry == mark)
    period = stated.get(key, Size)
    return features.layers(lambda i: period and ((i + 1) % period == 0) == (mark == period_marks))


def _pattern(a: Architecture, layers: Layers, mark: int) -> list[int]:
    return [mark if layer in layers else 1 - mark for layer in range(a.num_hidden_layers)]


def _read_window(stated: Stated, features: Features) -> Values:
    before, after = stated.get("window_size", tuple[int, int], (-1, 0))
    if after > 0:
        stated.object_to("window_size", (before, after))
    if before < 0:
        return {}
    full = _layers_marked(stated, features, "window_attn_skip_freq", 0, period_marks=0)
    return {"sliding_window": before + 1, "full_attention_layers": full}


def _write_window(a: Architecture) -> Values:
    if not a.sliding_window:
        return {"window_size": None}
    values: Values = {"window_size": (a.sliding_window - 1, 0)}
    if a.full_attention_layers:  # releases before 0.15 lack this one
        values["window_attn_skip_freq"] = _pattern(a, a.full_attention_layers, 0)
    return values


def _read_l2_norm(stated: Stated, features: Features) -> Values:
    """ModelOpt's scripts have a flag of their own for it."""
    flags = [stated.get(key, bool) for key in ("qk_l2_norm", "export_qk_l2_norm")]
    return {"qk_l2_norm_layers": features.layers(lambda _: any(flags))}


def _read_dense_layers(stated: Stated, features: Features) -> Values:
    if isinstance(stated.raw("moe_layer_freq"), list | tuple):
        return {
            "dense_layers": _layers_marked(stated, features, "moe_layer_freq", 0, period_marks=1)
        }
    period = stated.get("moe_layer_freq", Size, 1)  # unlike the others, it starts at layer 0
    return {"dense_layers": features.layers(lambda i: i % period)}


def _read_router(stated: Stated, features: Features) -> Values:
    if features["router_score"] == "sigmoid":  # which moe_router_pre_softmax does not affect
        return {"norm_topk_prob": features["num_experts_per_tok"] > 1}
    return {}


def _check_routing(stated: Stated, features: Features) -> Values:
    balancing = stated.get("moe_router_load_balancing_type", str | list[str], [])
    if not _TOP_K_ROUTING.issuperset([balancing] if isinstance(balancing, str) else balancing):
        stated.object_to("moe_router_load_balancing_type", balancing)
    # An expert or a rank that is full drops tokens, in evaluation too. A paged stash runs the
    # step again instead.
    limits = ["moe_expert_capacity_factor"]
    if not stated.get("moe_paged_stash", bool):
        limits.append("moe_expert_rank_capacity_factor")
    for key in limits:
        if (factor := stated.get(key, float, -1)) >= 0:
            stated.object_to(key, factor)
    return {}


def _check_glu_order(stated: Stated, features: Features) -> Values:
    """Since 0.21 the rows are interleaved only in memory, and are saved as gate and then up."""
    for key in ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"):
        if (size := stated.raw(key)) and not releases.since_0_21(stated):
            stated.object_to(key, size)
    return {}


def _read_groups_of_experts(stated: Stated, features: Features) -> Values:
    if not (chosen := stated.get("moe_router_group_topk", int)):
        return {}
    return {
        "n_group": stated.get("moe_router_num_groups", Size, 1),
        "topk_group": chosen,
        "experts_scored_per_group": features["num_experts_per_tok"] // chosen,
    }


def _write_groups_of_experts(a: Architecture) -> Values:
    limited = a.topk_group < a.n_group
    return {
        "moe_router_num_groups": a.n_group if limited else None,
        "moe_router_group_topk": a.topk_group if limited else None,
    }


def _read_latent_sizes(stated: Stated, features: Features) -> Values:
    if not features["qk_norm"]:  # which here switches the norms of the bottlenecks on
        stated.object_to("qk_layernorm", False)
    return {
        "head_dim": stated.get("qk_head_dim", Size, 128) + features["qk_rope_head_dim"],
        "num_key_value_heads": features["num_attention_heads"],
        "rope_interleaved": True,
        **dict.fromkeys(("qk_norm", "qkv_bias"), False),
    }


def _write_latent_sizes(a: Architecture) -> Values:
    return {
        "qk_head_dim": a.head_dim - a.rotary_dim,
        "kv_channels": a.v_head_dim,
        "qk_layernorm": True,
        "rotary_interleaved": False,
    }


def within_plain_length(a: Architecture) -> Architecture:
    """Megatron has neither chunks nor a temperature, so declare a length that needs neither."""
    limit = a.plain_attention_length
    if limit is None or limit >= a.max_position_embeddings:
        return a
    # Parallel runs divide the length, and 8,191 divides by nothing.
    return replace(a, max_position_embeddings=max(1, limit - limit % 128 or limit))


SHAPE = Table(
    Carry("num_layers", "num_hidden_layers", also=["encoder_num_layers"]),
    Carry("hidden_size"),
    Carry("ffn_hidden_size", "intermediate_size", default=lambda f: 4 * f["hidden_size"]),
    Carry("num_attention_heads"),
    Carry(
        "kv_channels", "head_dim", default=lambda f: f["hidden_size"] // f["num_attention_heads"]
    ),
    Derived(_read_biases, _write_biases),
    Carry(
        "normalization",
        "norm",
        default=lambda f: "layer",
        spelling=Spelling(str, {"RMSNorm": "rms", "LayerNorm": "layer"}),
    ),
    Carry("layernorm_epsilon", "norm_eps", also=["norm_epsilon"]),
    Carry("layernorm_zero_centered_gamma", "zero_centered_norms", also=["apply_layernorm_1p"]),
    Carry("rotary_base", "rope_theta", also=["rope_base", "rope_theta"]),
    Carry("rotary_percent", "partial_rotary_factor"),
)

ATTENTION = Table(
    Carry("qk_layernorm", "qk_norm"),
    Derived(_read_l2_norm, lambda a: {"qk_l2_norm": bool(a.qk_l2_norm_layers)}),
    Carry("rotary_interleaved", "rope_interleaved"),
    Derived(_read_window, _write_window),
    Derived(
        lambda stated, f: {
            "layers_without_rope": _layers_marked(stated, f, "no_rope_freq", 1, period_marks=1)
        },
        lambda a: (
            {"no_rope_freq": _pattern(a, a.layers_without_rope, 1)} if a.layers_without_rope else {}
        ),
    ),
)


def latent(is_early: Callable[[Stated], bool]) -> Table:
    """It goes after the positions, whose scaling it spells in its own way."""
    return Table(
        Carry("multi_latent_attention", "latent_attention"),
        Table(
            Carry("q_lora_rank"),
            Carry("kv_lora_rank"),
            Carry("qk_pos_emb_head_dim", "qk_rope_head_dim", default=lambda f: 64),
            Carry("v_head_dim"),
            Derived(_read_latent_sizes, _write_latent_sizes),
            latent_scaling(is_early),
            when="latent_attention",
        ),
    )


PREDICTION = Derived(
    lambda stated, _: {"num_nextn_predict_layers": stated.get("mtp_num_layers", int, 0)},
    lambda a: {"mtp_num_layers": a.num_nextn_predict_layers or None},
)

EXPERT_SWITCHES = Table(
    Derived(_check_routing),
    Derived(_check_glu_order),
    Switch("moe_router_topk_limited_devices"),
    Switch("moe_router_force_load_balancing", False),
    Switch("moe_router_force_biased"),
    Switch("moe_latent_size"),
    Switch("moe_num_hash_layers", 0),
    Switch("moe_shortcut_connection", False),
    Switch("moe_extended_tp", False),
)

EXPERTS = Table(
    Carry("moe_ffn_hidden_size", "moe_intermediate_size", default=lambda f: f["intermediate_size"]),
    Derived(
        _read_dense_layers,
        lambda a: {"moe_layer_freq": _pattern(a, a.dense_layers, 0) if a.dense_layers else 1},
    ),
    Carry("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"),
    Carry("moe_shared_expert_gate", "shared_expert_gate"),
    Carry("moe_router_topk", "num_experts_per_tok", default=lambda f: 2),
    Carry(
        "moe_router_score_function",
        "router_score",
        spelling=Spelling(str, {"softmax": "softmax", "sigmoid": "sigmoid"}),
    ),
    Carry("moe_router_pre_softmax", "norm_topk_prob", spelling=NEGATED),
    Derived(_read_router),
    Carry("moe_router_topk_scaling_factor", "routed_scaling_factor"),
    Carry("moe_router_enable_expert_bias", "router_bias"),
    Carry("moe_apply_probs_on_input", "router_scales_input"),
    Derived(
        lambda stated, _: (
            {"router_scales_input": True}
            if stated.get("export_moe_apply_probs_on_input", bool)
            else {}
        )
    ),
    Derived(_read_groups_of_experts, _write_groups_of_experts),
    EXPERT_SWITCHES,
    when="num_experts",
)

UNSUPPORTED = Table(
    Switch("mtp_use_repeated_layer", False),
    Switch("mtp_shared_weights", False),  # ms-swift's name for it
    Switch("mtp_hybrid_override_pattern"),
    Switch("attention_output_gate", False),
    Switch("attn_logit_softcapping"),
    Switch("softmax_type", "vanilla"),
    Switch("experimental_attention_variant"),
    Switch("linear_attention_freq"),
    Switch("linear_attention_type"),
    Switch("apply_residual_connection_post_layernorm", False),
    Switch("glu_linear_offset", 0),
    Switch("activation_func_clamp_value"),
    Switch("activation_func_tanh_clamp_scale"),
    Switch("activation_func_tanh_clamp_scale_linear"),
    Switch("heterogeneous_layers_config_encoded_json"),
    Switch("enable_gpt_oss", False),
    Switch("use_mup", False),
    Switch("enable_mhc_connections", False),
    Switch("wide_residual"),
    Switch("is_hybrid_model", False),
    Switch("heterogeneous_block_specs", False),
)
