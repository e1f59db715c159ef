"""Families that are Bridge's plain class with a layer spec of their own."""

from collections.abc import Callable
from dataclasses import replace

from weightferry.dialects.megatron.bridge import layer_spec
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.mapping.settings import Derived, Features, Fixed, Setting, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture

_SCORE = "moe_router_score_function"
_MODELS = "megatron.bridge.models."
_CLASSES = _MODELS + "gpt_provider.GPTModelProvider", "BridgeGPTModelConfig", "OlMoEModelProvider"


def _family(a: Architecture) -> str:
    if not a.qk_norm_across_heads:
        return "ernie4_5_moe"
    return "minimax_m2" if a.router_bias else "olmoe"


def _with_spec(spec: str, chosen_for: Callable[[Architecture], bool], setting: Setting) -> Provider:
    provider = Provider(classes=_CLASSES, chosen_for=chosen_for, family=_family, settings=[setting])
    return layer_spec.with_function(provider, _MODELS + spec)


def _norms_across_heads(a: Architecture) -> bool:
    """Neither spec has a dense layer among its layers of experts."""
    return bool(a.qk_norm and a.qk_norm_across_heads and a.num_experts and not a.dense_layers)


def _is_olmoe(a: Architecture) -> bool:
    """Its spec takes no grouped heads, but MiniMax's computes the same with them."""
    grouped = a.num_key_value_heads != a.num_attention_heads
    return _norms_across_heads(a) and not grouped and a.router_score == "softmax"


def _read_ernie_router(cfg: TypedConfig, features: Features) -> Values:
    """Megatron biases only sigmoid scores, so this router gives it the softmax as log-odds."""
    if features["router_score"] != "sigmoid":
        cfg.object_to(_SCORE, cfg.raw(_SCORE))
    return {"router_score": "softmax", "norm_topk_prob": features["num_experts_per_tok"] > 1}


_ACROSS_HEADS = Fixed(qk_norm_across_heads=True)

MINIMAX_M2 = _with_spec(
    "minimax_m2.minimax_m2_provider.minimax_m2_layer_spec",
    lambda a: _norms_across_heads(a) and not _is_olmoe(a),
    Fixed(qk_norm=True, qk_norm_across_heads=True),
)
OLMOE = replace(
    _with_spec("olmoe.olmoe_provider.olmoe_layer_spec", _is_olmoe, _ACROSS_HEADS),
    with_tensor_parallelism=MINIMAX_M2,  # its own norms would get only one rank's heads
)
ERNIE4_5_MOE = _with_spec(
    "ernie.ernie_router.ernie45_decoder_block_spec",
    lambda a: bool(a.num_experts and a.router_bias and a.router_score == "softmax"),
    Derived(_read_ernie_router, lambda a: {_SCORE: "sigmoid"}),
)

PROVIDERS = [OLMOE, MINIMAX_M2, ERNIE4_5_MOE]
