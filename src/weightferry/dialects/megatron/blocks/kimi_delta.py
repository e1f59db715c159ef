"""Kimi delta attention. Only a class of Megatron-Bridge is written with it."""

from weightferry.dialects.megatron.sharding import COLUMNS, COPIED, ROWS, ShardedRule, in_sections
from weightferry.mapping.rules import under
from weightferry.mapping.settings import Carry, Derived, Features, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.blocks.kimi_delta import CONVOLUTIONS, PROJECTIONS


def _read_gate(cfg: TypedConfig, features: Features) -> Values:
    is_bounded = cfg.get("kda_safe_gate", bool)
    bound = cfg.get("kda_lower_bound", float)
    if not cfg.get("kda_two_stage_gates", bool):
        cfg.object_to("kda_two_stage_gates", False)
    return {"linear_lower_bound": bound if is_bounded else None}


def _write_gate(a: Architecture) -> Values:
    return {
        "kda_safe_gate": a.linear_lower_bound is not None,
        "kda_lower_bound": a.linear_lower_bound,
        "kda_two_stage_gates": True,
    }


SETTINGS = Table(
    Carry("linear_num_key_heads", "linear_num_heads"),
    Carry("linear_num_value_heads", "linear_num_heads"),
    Carry("linear_key_head_dim", "linear_head_dim"),
    Carry("linear_value_head_dim", "linear_head_dim"),
    Carry("linear_conv_kernel_dim"),
    Derived(_read_gate, _write_gate),
)

LAYER_RULES = under(
    "self_attention.",
    *in_sections("in_proj.*", "query key value", PROJECTIONS.roles),
    *in_sections("conv1d.*", "query key value", CONVOLUTIONS),
    ShardedRule("f_a_proj.*", "kimi_forget_down", tp=COPIED),
    ShardedRule("f_b_proj.*", "kimi_forget_up", tp=ROWS),
    ShardedRule("g_a_proj.*", "kimi_gate_down", tp=COPIED),
    ShardedRule("g_b_proj.*", "kimi_gate_up", tp=ROWS),
    ShardedRule("dt_bias", "kimi_step_bias", tp=ROWS),
    ShardedRule("A_log", "kimi_log_decay", tp=ROWS),
    ShardedRule("beta_proj.*", "kimi_beta", tp=ROWS),
    ShardedRule("out_norm.*", "kimi_norm", tp=COPIED),
    ShardedRule("out_proj.*", "kimi_out", tp=COLUMNS),
)
