"""What Transformer Engine changes in the keys: fused norms, and the modules with extra state."""

import re
from collections.abc import Collection

from weightferry.dialects.megatron.names import PREDICTION, respell

# Transformer Engine fuses a norm into the linear layer after it.
_FUSED_NORMS = (
    ("input_layernorm.", "self_attention.linear_qkv."),
    ("pre_mlp_layernorm.", "mlp.linear_fc1."),
    ("q_layernorm.", "linear_q_up_proj."),
    ("kv_layernorm.", "linear_kv_up_proj."),
)
_TO_LOCAL = [(f".{linear}layer_norm_", f".{norm}") for norm, linear in _FUSED_NORMS]
_PREDICTION_WRAPPER = re.compile(r"\.(transformer_layer|mtp_model_layer(\.layers\.\d+)?)\.")


def from_engine(name: str) -> str:
    """A stored name as that of megatron-core's own layers, whichever implementation saved it."""
    if PREDICTION in name:
        name = _PREDICTION_WRAPPER.sub(".", name)
    return respell(name, _TO_LOCAL) if "layer_norm_" in name else name


def to_engine(name: str, all_names: Collection[str]) -> str:
    """Transformer Engine's name. A norm with no such linear layer after it keeps its own."""
    for norm, linear in _FUSED_NORMS:
        layer, found, part = name.partition(norm)
        if found and f"{layer}{linear}weight" in all_names:
            return f"{layer}{linear}layer_norm_{part}"
    return name


_LINEAR = re.compile(r"(.*\.(?:linear_\w+|eh_proj|_linear|vision_projection\.encoder))\.weight")
_FREE_NORM = re.compile(r"(.*(?:norm|ln_pre|ln_post))\.weight")


def modules_with_extra_state(name: str, *, engine: bool) -> list[str]:
    """The modules whose `_extra_state` a strict load asks for along with this tensor."""
    match = _LINEAR.fullmatch(name) or (_FREE_NORM.fullmatch(name) if engine else None)
    if not match:
        return []
    if engine and match[1].endswith(".linear_proj"):
        return [match[1], match[1].replace("linear_proj", "core_attention")]
    return [match[1]]
