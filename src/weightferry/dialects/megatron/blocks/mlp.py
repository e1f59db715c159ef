"""The dense MLP."""

from weightferry.dialects.megatron.sharding import COLUMNS, COPIED, SECTIONS, ShardedRule
from weightferry.mapping.rules import Fuse
from weightferry.mapping.settings import CarryIfSet, Table

SETTINGS = Table(
    CarryIfSet("activation_func_clamp_value", "swiglu_limit"), CarryIfSet("glu_linear_offset")
)


def rules(module: str, role: str) -> list[ShardedRule]:
    """Of any MLP. Its roles begin with `role`, as those of an expert do."""
    return [
        ShardedRule(f"{module}linear_fc1.*", role + "gate", role + "up", via=[Fuse()], tp=SECTIONS),
        ShardedRule(f"{module}linear_fc2.*", role + "down", tp=COLUMNS),
    ]


LAYER_RULES = [
    ShardedRule("pre_mlp_layernorm.*", "mlp_norm", tp=COPIED),
    *rules("mlp.", ""),
    # Only layers of Megatron-Bridge have these.
    ShardedRule("mlp.linear_fc2.post_layernorm.*", "mlp_out_norm", tp=COPIED),
    ShardedRule("per_layer_input_gate.*", "layer_input_gate", tp=COPIED),
    ShardedRule("per_layer_projection.*", "layer_input_out", tp=COPIED),
    ShardedRule("post_per_layer_input_norm.*", "layer_input_out_norm", tp=COPIED),
    ShardedRule("layer_scalar", "layer_scalar", tp=COPIED),
]
