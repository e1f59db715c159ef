"""The legacy model's keys, which stand for megatron-core's names."""

from typing import Any

from weightferry.dialects.megatron.blocks.heads import HEAD
from weightferry.dialects.megatron.names import respell, reverse
from weightferry.tensors import Tensor

TIED_HEAD = "word_embeddings_for_head.weight"

# megatron-core's name, and the legacy model's.
_BOTH = [
    ("decoder.final_layernorm.", "decoder.final_norm."),
    ("decoder.", "language_model.encoder."),
    ("embedding.", "language_model.embedding."),
    ("output_layer.", "language_model.output_layer."),
]
_LOCAL = [
    (".input_layernorm.", ".input_norm."),
    (".linear_qkv.", ".query_key_value."),
    (".self_attention.linear_proj.", ".self_attention.dense."),
    (".pre_mlp_layernorm.", ".post_attention_norm."),
    (".linear_fc1.", ".dense_h_to_4h."),
    (".linear_fc2.", ".dense_4h_to_h."),
]
_ENGINE = [
    (".input_layernorm.", ".self_attention.layernorm_qkv.layer_norm_"),
    (".linear_qkv.", ".layernorm_qkv."),
    (".self_attention.linear_proj.", ".self_attention.proj."),
    (".pre_mlp_layernorm.", ".layernorm_mlp.layer_norm_"),
    (".mlp.linear_fc1.", ".layernorm_mlp.fc1_"),
    (".mlp.linear_fc2.", ".layernorm_mlp.fc2_"),
]
# What older releases and forks wrote, and the name that it stands for.
_OTHERS = [
    ("language_model.transformer.", "language_model.encoder."),
    (".attention.", ".self_attention."),
    (".post_attention_layernorm.", ".post_attention_norm."),
    (".norm_qkv.", ".layernorm_qkv."),
    (".norm_mlp.", ".layernorm_mlp."),
    (".self_attention.query.", ".self_attention.linear_q_proj."),
    (".self_attention.key_value.", ".self_attention.linear_kv."),
    (TIED_HEAD, HEAD),
]
_TO_CORE = [*_OTHERS, *reverse(_ENGINE), *reverse(_LOCAL), *reverse(_BOTH)[::-1]]


def to_core(key: str) -> str:
    return respell(key, _TO_CORE)


def state_dict(tensors: dict[str, Tensor], *, engine: bool, tied: bool) -> dict[str, Any]:
    """One stage's tensors in the nested dictionaries that the legacy model saves."""
    encoder: dict[str, Any] = {}
    model: dict[str, Any] = {"language_model": {"encoder": encoder}}
    for name, tensor in tensors.items():
        key = respell(name, [*(_ENGINE if engine else _LOCAL), *_BOTH])
        if name == HEAD and tied:
            key = TIED_HEAD
        if name.startswith("decoder."):
            key = key.removeprefix("language_model.encoder.")
            encoder[key] = tensor
            if engine and key.endswith(("qkv.weight", "proj.weight", "fc1_weight")):
                encoder[key.rpartition(".")[0] + "._extra_state"] = None
        else:
            *path, last = key.split(".")
            parent = model
            for part in path:
                parent = parent.setdefault(part, {})
            parent[last] = tensor
    return model
