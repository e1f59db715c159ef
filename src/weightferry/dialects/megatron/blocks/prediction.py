"""Multi-token prediction layers."""

from weightferry.dialects.megatron.sharding import COPIED, ROWS, ShardedRule
from weightferry.mapping.settings import Derived

SETTINGS = Derived(
    lambda cfg, _: {"num_nextn_predict_layers": cfg.get("mtp_num_layers", int, 0)},
    lambda a: {"mtp_num_layers": a.num_nextn_predict_layers or None},
)
LAYER_RULES = [
    ShardedRule("enorm.*", "next_embedding_norm", tp=COPIED),
    ShardedRule("hnorm.*", "next_hidden_norm", tp=COPIED),
    ShardedRule("eh_proj.*", "next_projection", tp=ROWS),
    ShardedRule("final_layernorm.*", "next_final_norm", tp=COPIED),
]
