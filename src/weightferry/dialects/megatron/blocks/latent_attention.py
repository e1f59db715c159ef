"""Latent attention. Its first norm and its output have the names of ordinary attention."""

from collections.abc import Callable

from weightferry.dialects.megatron.settings.rope import latent_scaling
from weightferry.dialects.megatron.sharding import COPIED, ROWS, ROWS_IF_LOCAL, ShardedRule
from weightferry.mapping.rules import under
from weightferry.mapping.settings import (
    Carry,
    Derived,
    Features,
    Table,
    Values,
)
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size


def _read_latent_sizes(cfg: TypedConfig, features: Features) -> Values:
    if not features["qk_norm"]:  # which here switches the norms of the bottlenecks on
        cfg.object_to("qk_layernorm", False)
    return {
        "head_dim": cfg.get("qk_head_dim", Size, 128) + features["qk_rope_head_dim"],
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


def settings(is_early: Callable[[TypedConfig], bool]) -> Table:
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


LAYER_RULES = under(
    "self_attention.",
    ShardedRule("linear_q_down_proj.*", "q_down", tp=ROWS_IF_LOCAL),
    ShardedRule("q_layernorm.*", "q_latent_norm", tp=COPIED),
    ShardedRule("linear_q_up_proj.*", "q_up", tp=ROWS),
    ShardedRule("linear_kv_down_proj.*", "kv_down", tp=ROWS_IF_LOCAL),
    ShardedRule("kv_layernorm.*", "kv_latent_norm", tp=COPIED),
    ShardedRule("linear_kv_up_proj.*", "kv_up", tp=ROWS),
)
