"""The indexer of DeepSeek's sparse attention, which Megatron calls DSA."""

from typing import Any

from weightferry.dialects.megatron.settings.common import VARIANT
from weightferry.dialects.megatron.sharding import COPIED, ShardedRule
from weightferry.mapping.rules import Step, under
from weightferry.mapping.settings import Carry, Derived, Features, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.blocks.latent_attention import IndexedAttention, shares_index, sharing_period
from weightferry.model.features import Count, Size
from weightferry.tensors import Shape, Tensor, concat

PERIOD, OFFSET = "dsa_indexer_topk_freq", "dsa_indexer_skip_topk_offset"


def _read_variant(cfg: TypedConfig, features: Features) -> Values:
    """Other variants are left unread, so that they stop the run unless another table has them."""
    if not features["latent_attention"] or "dsa_indexer_topk" not in cfg:
        return {}
    if (variant := cfg.raw(VARIANT)) not in ("dsa", None):
        cfg.object_to(VARIANT, variant)
    return {"indexed_attention": variant == "dsa"}


def _write_variant(a: Architecture) -> Values:
    if not (a.latent_attention and a.indexed_attention):
        return {}
    return {
        VARIANT: "dsa",
        # This rotation changes no score. It only prepares for FP8, and needs one more package.
        "dsa_indexer_rotate_activation": False,
        "apply_rope_fusion": False,
    }


def _read_sharing(cfg: TypedConfig, features: Features) -> Values:
    period, offset = cfg.get(PERIOD, Size, 1), cfg.get(OFFSET, Count, 0) or 1
    return {"shared_index_layers": features.layers(lambda i: shares_index(i, period, offset))}


def _write_sharing(a: Architecture) -> Values:
    period, offset = sharing_period(a.shared_index_layers)
    return {PERIOD: period, OFFSET: offset}


SIZES = Table(
    Carry("dsa_indexer_topk", "index_topk"),
    Carry("dsa_indexer_n_heads", "index_n_heads"),
    Carry("dsa_indexer_head_dim", "index_head_dim"),
    Switch("dsa_indexer_mode", "standard"),
    Switch("dsa_indexer_scoring_relu", True),
    Switch("dsa_fwd_use_dense_attn", False),
)

LATER_SETTINGS = [
    Derived(_read_variant, _write_variant),
    Table(
        SIZES,
        Carry("dsa_indexer_k_norm_epsilon", "index_norm_eps", default=lambda f: f["norm_eps"]),
        Carry("dsa_indexer_rope_interleaved", "index_rope_interleaved"),
        Derived(_read_sharing, _write_sharing),
        Switch("dsa_indexer_kpool", 1),
        when="indexed_attention",
    ),
]


class _RotatedRowsLast(Step):
    """Moves the rows that RoPE rotates from the start of each head to its end."""

    def apply(self, tensors: list[Tensor], block: Any) -> list[Tensor]:
        return [_rolled(tensors[0], block, block.rotary_dim)]

    def undo(self, tensors: list[Tensor], before: list[Shape], block: Any) -> list[Tensor]:
        return [_rolled(tensors[0], block, block.index_head_dim - block.rotary_dim)]


def _rolled(tensor: Tensor, block: IndexedAttention, first: int) -> Tensor:
    size = block.index_head_dim
    heads = tensor.reshape((tensor.shape[0] // size, size, *tensor.shape[1:]))
    return concat(heads.split(1, [first, size - first])[::-1], axis=1).reshape(tensor.shape)


LAYER_RULES = under(
    "self_attention.core_attention.indexer.",
    ShardedRule("linear_wq_b.*", "index_q", tp=COPIED),
    ShardedRule("linear_wk.*", "index_k", tp=COPIED),
    ShardedRule("k_norm.*", "index_k_norm", tp=COPIED),
    ShardedRule("linear_weights_proj.*", "index_weights", tp=COPIED),
    ShardedRule("index_kpool_compress_gate", "index_pool_gate", tp=COPIED),
    ShardedRule("index_kpool_compress_ape", "index_pool_positions", tp=COPIED),
)
# These are slime's, and are only read.
LAYER_RULES += under(
    "self_attention.",
    ShardedRule("wq_b.*", "index_q", via=[_RotatedRowsLast()], tp=COPIED),
    ShardedRule("wk.*", "index_k", via=[_RotatedRowsLast()], tp=COPIED),
    ShardedRule("k_norm.*", "index_k_norm", via=[_RotatedRowsLast()], tp=COPIED),
    ShardedRule("weights_proj.*", "index_weights", tp=COPIED),
)
