"""Compressed attention. Its queries, norms and output have the names of latent attention."""

from weightferry.dialects.megatron.sharding import COPIED, ROWS, ShardedRule
from weightferry.mapping.rules import under


def _compressor(module: str, role: str) -> list[ShardedRule]:
    return under(
        f"core_attention.{module}.",
        ShardedRule("linear_wkv.*", f"{role}_values", tp=COPIED),
        ShardedRule("linear_wgate.*", f"{role}_gate", tp=COPIED),
        ShardedRule("ape", f"{role}_positions", tp=COPIED),
        ShardedRule("norm.*", f"{role}_norm", tp=COPIED),
    )


LAYER_RULES = under(
    "self_attention.",
    ShardedRule("linear_kv_proj.*", "kv", tp=COPIED),
    ShardedRule("core_attention.attn_sink", "summary_sinks", tp=ROWS),
    ShardedRule("linear_o_group_proj", "out_groups", tp=ROWS),
    ShardedRule("linear_o_group_proj.*", "out_groups", tp=ROWS),  # in some releases
    *_compressor("compressor", "summary"),
    *_compressor("indexer.compressor", "index_summary"),
)
