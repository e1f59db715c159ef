"""What Transformer Engine changes in the keys: fused norms, and the modules with extra state."""

import re
from collections.abc import Collection

from weightferry.dialects.megatron.names import PREDICTION, respell

# Transformer Engine fuses a norm into the linear layer after it.
_FUSED_NORMS = (
    ("input_layernorm.", "self_attention.linear_qkv."),
    ("input_layernorm.", "self_attention.in_proj."),
    ("input_layernorm.", "mixer.in_proj."),
    ("pre_mlp_layernorm.", "mlp.linear_fc1."),
    ("q_layernorm.", "linear_q_up_proj."),
    ("kv_layernorm.", "linear_kv_up_proj."),
)
_MATRIX_KEYS = "weight", "weight.z"  # the second is a section of `in_proj`
_TO_LOCAL = [(f".{linear}layer_norm_", f".{norm}") for norm, linear in _FUSED_NORMS]
_PREDICTION_WRAPPER = re.compile(r"\.(transformer_layer|mtp_model_layer(\.layers\.\d+)?)\.")


def from_engine(name: str) -> str:
    """A stored name as that of megatron-core's own layers, whichever implementation saved it."""
    if PREDICTION in name:
        # Both halves of a prediction layer have one, and only the wrapper tells them apart.
        name = name.replace(".mtp_model_layer.layers.1.hyper_connection.", ".mlp_hyper_connection.")
        name = _PREDICTION_WRAPPER.sub(".", name)
    name = name.replace(".linear_qgkv.", ".linear_qkv.")  # slime's first name for a gated one
    return respell(name, _TO_LOCAL) if "layer_norm_" in name else name


def to_engine(names: Collection[str]) -> dict[str, str]:
    """Transformer Engine's names. A norm with no such linear layer after it keeps its own."""
    fused = _FUSED_NORMS[:-2] if has_sparse_attention(names) else _FUSED_NORMS

    def renamed(name: str) -> str:
        for norm, linear in fused if "layernorm." in name else ():
            layer, found, part = name.partition(norm)
            if f"{layer}post_self_attn_layernorm.weight" in names:
                break  # dense Gemma 4, which Bridge builds from local layers
            if found and any(f"{layer}{linear}{key}" in names for key in _MATRIX_KEYS):
                return f"{layer}{linear}layer_norm_{part}"
        return name

    return {name: renamed(name) for name in names}


def has_sparse_attention(names: Collection[str]) -> bool:
    """Its indexer needs the normed latents, so their norms stay apart."""
    return any(".indexer." in name or "linear_o_group_proj" in name for name in names)


_LINEAR_NAMES = r"""
    linear_\w+ _linear (?:e|h|eh)_proj fc\d_latent_proj index_qk_proj per_layer_model_proj
    (?:mixer|self_attention)\.(?:in|out)_proj vision_projection\.encoder multi_modal_projector\.proj
    self_attention\.(?:beta|[fg]_[ab])_proj
"""
_LINEAR = re.compile(rf"((?:.*\.)?(?:{'|'.join(_LINEAR_NAMES.split())}))\.weight(?:\.z|\.query)?")
_FREE_NORM = re.compile(r"(.*(?:(?<!mixer\.)norm|ln_pre|ln_post))\.weight")


def modules_with_extra_state(name: str, *, engine: bool) -> list[str]:
    """The modules whose `_extra_state` a strict load asks for along with this tensor."""
    match = _LINEAR.fullmatch(name) or (_FREE_NORM.fullmatch(name) if engine else None)
    if not match:
        return []
    if engine and match[1].endswith(".linear_proj"):
        return [match[1], match[1].replace("linear_proj", "core_attention")]
    if match[1].endswith(".indexer.index_qk_proj"):  # Qwen4 wraps the attention that it serves
        inner = "core_attention.dense_core_attention"
        return [match[1], match[1].replace("indexer.index_qk_proj", inner)]
    return [match[1]]
