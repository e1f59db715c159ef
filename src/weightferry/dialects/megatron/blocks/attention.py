"""Attention."""

from weightferry.dialects.megatron.settings.common import layers_marked, pattern_of
from weightferry.dialects.megatron.sharding import COLUMNS, COPIED, ROWS, ShardedRule
from weightferry.mapping.rules import Fuse, key_value_heads, under
from weightferry.mapping.settings import (
    Carry,
    CarryIfSet,
    Derived,
    Features,
    Spelling,
    Table,
    Values,
)
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.params import GATED_QKV


def _read_window(cfg: TypedConfig, features: Features) -> Values:
    before, after = cfg.get("window_size", tuple[int, int], (-1, 0))
    if after > 0:
        cfg.object_to("window_size", (before, after))
    if before < 0:
        return {}
    full = layers_marked(cfg, features, "window_attn_skip_freq", 0, period_marks=0)
    return {"sliding_window": before + 1, "full_attention_layers": full}


def _write_window(a: Architecture) -> Values:
    if not a.sliding_window:
        return {"window_size": None}
    values: Values = {"window_size": (a.sliding_window - 1, 0)}
    if a.full_attention_layers:  # releases before 0.15 lack this one
        values["window_attn_skip_freq"] = pattern_of(a, a.full_attention_layers, 0)
    return values


def _read_l2_norm(cfg: TypedConfig, features: Features) -> Values:
    """ModelOpt's scripts have a flag of their own for it."""
    flags = [cfg.get(key, bool) for key in ("qk_l2_norm", "export_qk_l2_norm")]
    return {"qk_l2_norm_layers": features.layers(lambda _: any(flags))}


_SOFTMAX_TYPES = Spelling(str, {"vanilla": False, "learnable": True})

SETTINGS = Table(
    Carry("qk_layernorm", "qk_norm"),
    Derived(_read_l2_norm, lambda a: {"qk_l2_norm": bool(a.qk_l2_norm_layers)}),
    Carry("rotary_interleaved", "rope_interleaved"),
    Derived(_read_window, _write_window),
    Derived(
        lambda cfg, f: {
            "layers_without_rope": layers_marked(cfg, f, "no_rope_freq", 1, period_marks=1)
        },
        lambda a: (
            {"no_rope_freq": pattern_of(a, a.layers_without_rope, 1)}
            if a.layers_without_rope
            else {}
        ),
    ),
)
LATER_SETTINGS = [
    CarryIfSet("attention_output_gate"),
    CarryIfSet("softmax_type", "attention_sinks", spelling=_SOFTMAX_TYPES),
]

LAYER_RULES = [
    ShardedRule("input_layernorm.*", "attention_norm", tp=COPIED),
    *under(
        "self_attention.",
        ShardedRule("linear_qkv.*", *GATED_QKV, via=[Fuse(key_value_heads)], tp=ROWS),
        # Latent attention has this query too. Some forks of the legacy model keep it apart.
        ShardedRule("linear_q_proj.*", "q", tp=ROWS),
        ShardedRule("linear_kv.*", "k", "v", via=[Fuse(key_value_heads)], tp=ROWS),
        ShardedRule("q_layernorm.*", "q_norm", tp=COPIED),
        ShardedRule("k_layernorm.*", "k_norm", tp=COPIED),
        ShardedRule("q_layernorm.*", "q_all_norm", tp=ROWS),
        ShardedRule("k_layernorm.*", "k_all_norm", tp=ROWS),
        ShardedRule("core_attention.softmax_offset", "sinks", tp=ROWS),
        ShardedRule("linear_proj.*", "attention_out", tp=COLUMNS),
        ShardedRule("linear_proj.post_layernorm.*", "attention_out_norm", tp=COPIED),
    ),
]
