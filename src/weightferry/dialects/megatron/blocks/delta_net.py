"""The gated delta net."""

from weightferry.dialects.megatron.settings.common import VARIANT, layers_marked, pattern_of
from weightferry.dialects.megatron.sharding import (
    COLUMNS,
    COPIED,
    ROWS,
    ShardedRule,
    in_sections,
)
from weightferry.mapping.rules import Fuse, under
from weightferry.mapping.settings import Carry, Derived, Features, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.blocks.delta_net import CONVOLUTIONS, PROJECTIONS, key_heads

# megatron-core 0.21 renamed it to the second, and still takes the first.
NAMES = "gated_delta_net", "gdn"

AS_IN_HF = "self_attention.linear_attn."  # where slime keeps a copy of transformers' module

_EARLIER_KEY = "linear_attention_type"


def _read_layers(cfg: TypedConfig, features: Features) -> Values:
    if "linear_attention_freq" not in cfg:
        return {}
    variants = {key: cfg.raw(key) for key in (VARIANT, _EARLIER_KEY) if key in cfg}
    for key, variant in variants.items():
        if variant not in NAMES:
            cfg.object_to(key, variant)
    if not variants:
        return {}
    linear = layers_marked(cfg, features, "linear_attention_freq", 1, period_marks=0)
    return {"linear_attention_layers": linear}


def _write_layers(a: Architecture) -> Values:
    if not a.linear_attention_layers:
        return {}
    return {VARIANT: NAMES[0], "linear_attention_freq": pattern_of(a, a.linear_attention_layers, 1)}


def _read_gated_norm(cfg: TypedConfig, features: Features) -> Values:
    """It is like the other norms. Only `slime` and `--set` ever state otherwise."""
    name = "zero_centered_gated_norm"
    return {name: cfg.get(name, bool, features["zero_centered_norms"])}


LATER_SETTINGS = [
    Derived(_read_layers, _write_layers),
    Table(
        Carry("linear_num_key_heads", default=lambda f: 16),
        Carry("linear_num_value_heads", default=lambda f: 32),
        Carry("linear_key_head_dim", default=lambda f: 128),
        Carry("linear_value_head_dim", default=lambda f: 128),
        Carry("linear_conv_kernel_dim"),
        Derived(_read_gated_norm),
        when="linear_attention_layers",
    ),
]

LAYER_RULES = under(
    "self_attention.",
    *in_sections("in_proj.*", "query key value z beta alpha", PROJECTIONS),
    *in_sections("conv1d.*", "query key value", CONVOLUTIONS),
    ShardedRule("A_log", "delta_log_decay", tp=ROWS),
    ShardedRule("dt_bias", "delta_step_bias", tp=ROWS),
    ShardedRule("out_norm.*", "delta_norm", tp=COPIED),
    ShardedRule("out_proj.*", "delta_out", tp=COLUMNS),
)
# These are only read. Every rank of slime has the whole module.
LAYER_RULES += [
    ShardedRule("self_attention.input_layernorm.*", "attention_norm", tp=COPIED),
    *under(
        AS_IN_HF,
        ShardedRule("in_proj_qkv.*", *PROJECTIONS[:3], via=[Fuse()], tp=COPIED),
        ShardedRule("in_proj_z.*", "delta_z", tp=COPIED),
        ShardedRule("in_proj_b.*", "delta_beta", tp=COPIED),
        ShardedRule("in_proj_a.*", "delta_alpha", tp=COPIED),
        ShardedRule("in_proj_qkvz.*", *PROJECTIONS[:4], via=[Fuse(key_heads)], tp=COPIED),
        ShardedRule("in_proj_ba.*", *PROJECTIONS[4:], via=[Fuse(key_heads)], tp=COPIED),
        ShardedRule("conv1d.*", *CONVOLUTIONS, via=[Fuse()], tp=COPIED),
        ShardedRule("A_log", "delta_log_decay", tp=COPIED),
        ShardedRule("dt_bias", "delta_step_bias", tp=COPIED),
        ShardedRule("norm.*", "delta_norm", tp=COPIED),
        ShardedRule("out_proj.*", "delta_out", tp=COPIED),
    ),
]
