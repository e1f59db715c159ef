"""The mixture of experts."""

from weightferry.dialects.megatron.blocks import mlp
from weightferry.dialects.megatron.settings import releases
from weightferry.dialects.megatron.settings.common import layers_marked, pattern_of
from weightferry.dialects.megatron.sharding import COPIED, ShardedRule
from weightferry.mapping.settings import (
    NEGATED,
    Carry,
    Derived,
    Features,
    Spelling,
    Switch,
    Table,
    Values,
)
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Count, Size

# The kinds of load balancing that leave the choice of experts to the scores. The last two are
# MindSpeed's.
_TOP_K_ROUTING = frozenset(
    {"aux_loss", "seq_aux_loss", "global_aux_loss", "none", "softmax_topk", "noaux_tc"}
)


def _read_dense_layers(cfg: TypedConfig, features: Features) -> Values:
    if isinstance(cfg.raw("moe_layer_freq"), list | tuple):
        return {"dense_layers": layers_marked(cfg, features, "moe_layer_freq", 0, period_marks=1)}
    period = cfg.get("moe_layer_freq", Size, 1)  # unlike the others, it starts at layer 0
    return {"dense_layers": features.layers(lambda i: i % period)}


def _read_router(cfg: TypedConfig, features: Features) -> Values:
    if features["router_score"] == "sigmoid":  # which moe_router_pre_softmax does not affect
        return {"norm_topk_prob": features["num_experts_per_tok"] > 1}
    return {}


def _write_router(a: Architecture) -> Values:
    """Megatron rejects a softmax over one chosen expert, whose router would never learn."""
    is_rejected = a.router_score == "softmax" and a.num_experts_per_tok == 1
    return {"moe_router_pre_softmax": True} if is_rejected else {}


def _read_router_bias(cfg: TypedConfig, features: Features) -> Values:
    """`add_bias_linear` has given the router a bias since the release that added GPT-OSS."""
    is_earlier = releases.is_from_training(cfg) and not cfg.has_key("softmax_type")
    return {"router_logit_bias": features["mlp_bias"] and not is_earlier}


def _check_routing(cfg: TypedConfig, features: Features) -> Values:
    balancing = cfg.get("moe_router_load_balancing_type", str | list[str], [])
    if not _TOP_K_ROUTING.issuperset([balancing] if isinstance(balancing, str) else balancing):
        cfg.object_to("moe_router_load_balancing_type", balancing)
    # An expert or a rank that is full drops tokens, in evaluation too. A paged stash runs the
    # step again instead.
    limits = ["moe_expert_capacity_factor"]
    if not cfg.get("moe_paged_stash", bool):
        limits.append("moe_expert_rank_capacity_factor")
    for key in limits:
        if (factor := cfg.get(key, float, -1)) >= 0:
            cfg.object_to(key, factor)
    return {}


def _check_glu_order(cfg: TypedConfig, features: Features) -> Values:
    """Since 0.21 the rows are interleaved only in memory, and are saved as gate and then up."""
    for key in ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"):
        if (size := cfg.raw(key)) and not releases.since_0_21(cfg):
            cfg.object_to(key, size)
    return {}


def _read_groups_of_experts(cfg: TypedConfig, features: Features) -> Values:
    if not (chosen := cfg.get("moe_router_group_topk", int)):
        return {}
    return {
        "n_group": cfg.get("moe_router_num_groups", Size, 1),
        "topk_group": chosen,
        "experts_scored_per_group": features["num_experts_per_tok"] // chosen,
    }


def _write_groups_of_experts(a: Architecture) -> Values:
    limited = a.topk_group < a.n_group
    return {
        "moe_router_num_groups": a.n_group if limited else None,
        "moe_router_group_topk": a.topk_group if limited else None,
    }


SWITCHES = Table(
    Derived(_check_routing),
    Derived(_check_glu_order),
    Switch("moe_router_topk_limited_devices"),
    Switch("moe_router_force_load_balancing", False),
    Switch("moe_router_force_biased"),
    Switch("moe_num_hash_layers", 0),
    Switch("moe_shortcut_connection", False),
    Switch("moe_extended_tp", False),
)

SETTINGS = Table(
    Carry("moe_ffn_hidden_size", "moe_intermediate_size", default=lambda f: f["intermediate_size"]),
    Derived(
        _read_dense_layers,
        lambda a: {"moe_layer_freq": pattern_of(a, a.dense_layers, 0) if a.dense_layers else 1},
    ),
    Carry("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size"),
    Derived(
        lambda cfg, _: {"moe_latent_size": cfg.get("moe_latent_size", Count) or None},
        # Older releases lack this one.
        lambda a: {"moe_latent_size": a.moe_latent_size} if a.moe_latent_size else {},
    ),
    Carry("moe_shared_expert_gate", "shared_expert_gate"),
    Carry("moe_router_topk", "num_experts_per_tok", default=lambda f: 2),
    Carry(
        "moe_router_score_function",
        "router_score",
        spelling=Spelling(str, {"softmax": "softmax", "sigmoid": "sigmoid"}),
    ),
    Carry("moe_router_pre_softmax", "norm_topk_prob", spelling=NEGATED),
    Derived(_read_router, _write_router),
    Derived(_read_router_bias),
    Carry("moe_router_topk_scaling_factor", "routed_scaling_factor"),
    Carry("moe_router_enable_expert_bias", "router_bias"),
    Carry("moe_apply_probs_on_input", "router_scales_input"),
    Derived(
        lambda cfg, _: (
            {"router_scales_input": True}
            if cfg.get("export_moe_apply_probs_on_input", bool)
            else {}
        )
    ),
    Derived(_read_groups_of_experts, _write_groups_of_experts),
    SWITCHES,
    when="num_experts",
)

# Megatron's grouped experts refuse this kernel if they have biases.
LATER_SETTINGS = [
    Derived(writer=lambda a: {"bias_dropout_fusion": False} if a.num_experts and a.mlp_bias else {})
]

LAYER_RULES = [
    ShardedRule("mlp.router.*", "router", tp=COPIED),
    ShardedRule("mlp.router.expert_bias", "router_bias", tp=COPIED),
    ShardedRule("mlp.router.tid2eid", "token_experts", tp=COPIED),
    *mlp.rules("mlp.experts.{expert}.", "expert_"),
    ShardedRule("mlp.fc1_latent_proj.*", "latent_down", tp=COPIED),
    ShardedRule("mlp.fc2_latent_proj.*", "latent_up", tp=COPIED),
    *mlp.rules("mlp.shared_experts.", "shared_"),
    ShardedRule("mlp.shared_experts.gate_weight", "shared_router", tp=COPIED),
    # Only Megatron-Bridge's layers for Gemma 4 have these.
    ShardedRule("mlp.router.scale", "router_input_scale", tp=COPIED),
    ShardedRule("mlp.router.per_expert_scale", "router_expert_scale", tp=COPIED),
    ShardedRule("mlp.post_moe_layernorm.*", "routed_out_norm", tp=COPIED),
    ShardedRule("pre_shared_expert_layernorm.*", "shared_norm", tp=COPIED),
    ShardedRule("mlp.post_shared_expert_layernorm.*", "shared_out_norm", tp=COPIED),
]
