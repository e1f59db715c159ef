"""Hyper-connections, which only the hybrid classes of Megatron-Bridge are written with.

There, each layer holds its one block as `inner_layer`, beside its `hyper_connection`. The rules
leave that name out, and call the second of a pair `mlp_hyper_connection`.
"""

import re

from weightferry.dialects.megatron.sharding import COPIED, ROWS, ShardedRule
from weightferry.mapping.settings import Carry, Derived, Features, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.blocks.hyper_connections import GATES, scale_roles

_OWN, _OF_MLP, _INNER = "hyper_connection.", "mlp_hyper_connection.", "inner_layer."
_EPS_INSIDE = "mhc_norm_eps_inside_sqrt"
_IN_ODD_LAYER = re.compile(r"decoder\.layers\.\d*[13579]\.hyper_connection\.")
_OF_BLOCK = re.compile(r"(\.layers\.\d+\.)(?=input_layernorm|self_attention|pre_mlp|mlp\.)")


def _check_norm(cfg: TypedConfig, features: Features) -> Values:
    """By default Megatron adds the epsilon outside the square root, unlike transformers."""
    if not cfg.get(_EPS_INSIDE, bool):
        cfg.object_to(_EPS_INSIDE, False)
    return {}


SETTINGS = Table(
    Carry("enable_mhc_connections", "hyper_connections"),
    Table(
        Carry("mhc_num_residual_streams", "hc_mult"),
        Carry("mhc_sinkhorn_iterations", "hc_sinkhorn_iters"),
        Carry("mhc_learned_output_contract", "learned_stream_join", default=lambda f: True),
        Derived(_check_norm, lambda a: {_EPS_INSIDE: True}),
        when="hyper_connections",
    ),
)


def to_stored(name: str, a: Architecture) -> str:
    if not a.hyper_connections:
        return name
    return _OF_BLOCK.sub(rf"\1{_INNER}", name.replace(_OF_MLP, _OWN))


def from_stored(name: str, a: Architecture) -> str:
    if _IN_ODD_LAYER.match(name):
        return name.replace(_OWN, _OF_MLP)
    return name.replace(_INNER, "")


def _of_branch(module: str, branch: str) -> list[ShardedRule]:
    scales = zip(GATES, scale_roles(branch), strict=True)
    return [
        ShardedRule(f"{module}mapping_proj.weight", f"{branch}_streams", tp=COPIED),
        ShardedRule(f"{module}bias", f"{branch}_streams", tp=COPIED, part="bias"),
        *(ShardedRule(f"{module}alpha_{gate}", role, tp=COPIED) for gate, role in scales),
    ]


def _of_join(prefix: str, role: str) -> list[ShardedRule]:
    return [
        ShardedRule(f"{prefix}hc_head_fn", role, tp=COPIED),
        ShardedRule(f"{prefix}hc_head_base", role, tp=COPIED, part="bias"),
        ShardedRule(f"{prefix}hc_head_scale", f"{role}_scale", tp=COPIED),
    ]


RULES = _of_join("decoder.", "stream_join")
LAYER_RULES = [
    *_of_branch(_OWN, "attention"),
    *_of_branch(_OF_MLP, "mlp"),
    *_of_join("", "next_stream_join"),
    ShardedRule("e_proj.*", "next_embedding_projection", tp=ROWS),
    ShardedRule("h_proj.*", "next_hidden_projection", tp=ROWS),
]
