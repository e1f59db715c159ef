"""Mamba 2, and the pattern of the hybrid model whose layers are single blocks."""

from weightferry.dialects.megatron.settings import pattern
from weightferry.dialects.megatron.sharding import (
    COLUMNS,
    ROWS,
    SECTIONS,
    ShardedRule,
    in_sections,
)
from weightferry.mapping.rules import Fuse, under
from weightferry.mapping.settings import Carry, Fixed, Table
from weightferry.model.blocks.mamba import CONVOLUTIONS, PROJECTIONS

SECTION_KEYS = "z x B C dt"  # of in_proj

LATER_SETTINGS = [
    pattern.SINGLE_BLOCKS,
    Table(
        Carry("mamba_head_dim", default=lambda f: 64),
        Carry("mamba_num_heads", default=lambda f: 2 * f["hidden_size"] // f["mamba_head_dim"]),
        Carry("mamba_num_groups", default=lambda f: 8),
        Carry("mamba_state_dim", "ssm_state_size", default=lambda f: 128),
        Fixed(use_conv_bias=True),
        when="mamba_layers",
    ),
]

LAYER_RULES = under(
    "mixer.",
    *in_sections("in_proj.*", SECTION_KEYS, PROJECTIONS),
    # Rank files have this name since megatron-core 0.21, and had that of torch_dist before.
    ShardedRule("conv1d_*", *CONVOLUTIONS, via=[Fuse()], tp=SECTIONS, in_torch_dist=False),
    *in_sections("conv1d.*", "x B C", CONVOLUTIONS),
    ShardedRule("A_log", "mamba_log_decay", tp=ROWS),
    ShardedRule("dt_bias", "mamba_step_bias", tp=ROWS),
    ShardedRule("D", "mamba_skip", tp=ROWS),
    ShardedRule("norm.*", "mamba_norm", tp=ROWS),
    ShardedRule("out_proj.*", "mamba_out", tp=COLUMNS),
)
