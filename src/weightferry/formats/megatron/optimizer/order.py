"""The order in which Megatron's models register their parameters, which torch_dist does not record.

The tests hold these lists against the real models.
"""

import re
from collections import defaultdict
from itertools import product
from typing import NamedTuple

from weightferry.dialects.megatron.blocks.embedding import EMBEDDING
from weightferry.dialects.megatron.names import DECODER, PREDICTION, Name
from weightferry.state_dict import StateDict


def _modules(prefix: str, modules: str) -> list[str]:
    """The parameters that each may have. Transformer Engine fuses a norm into the next layer."""
    parts = "layer_norm_weight", "layer_norm_bias", "weight", "bias"
    return [f"{prefix}{module}.{part}" for module in modules.split() for part in parts]


def _bare(prefix: str, parameters: str) -> list[str]:
    return [prefix + parameter for parameter in parameters.split()]


def _compressor(owner: str) -> list[str]:
    prefix = f"{owner}compressor."
    return [f"{prefix}ape", *_modules(prefix, "linear_wkv linear_wgate norm")]


def _numbered(*names: str) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}


_EXPERTS = "mlp.experts."
_CORE = "self_attention.core_attention."
_INDEXER = f"{_CORE}indexer."
# Where keys and values are one projection, their norm comes before that of the queries.
_SHARED_KEY_NORM = "the norm of linear_kv_proj"
_IN_MODEL = _numbered(
    *_modules("embedding.", "word_embeddings position_embeddings"),
    *_bare("decoder.", "hc_head_fn hc_head_base hc_head_scale"),
    DECODER,
    *_modules("decoder.", "final_layernorm final_norm"),
    PREDICTION,
    *_modules("", "output_layer per_layer_embedding per_layer_model_proj per_layer_proj_norm"),
)
# A module's own parameters come before those of its parts.
_IN_LAYER = _numbered(
    *_modules("", "enorm hnorm eh_proj input_layernorm"),
    *_bare("self_attention.", "dt_bias A_log linear_o_group_proj"),
    *_modules("self_attention.", "in_proj conv1d out_norm out_proj"),
    *_modules("self_attention.", "beta_proj f_a_proj f_b_proj g_a_proj g_b_proj"),
    *_bare(_CORE, "softmax_offset attn_sink"),
    *_compressor(_CORE),
    *_bare(_INDEXER, "index_kpool_compress_ape index_kpool_compress_gate"),
    *_modules(_INDEXER, "linear_wq_b linear_wk k_norm linear_weights_proj"),
    *_compressor(_INDEXER),
    *_modules("self_attention.", "linear_proj linear_proj.post_layernorm linear_qkv"),
    *_modules("self_attention.", "linear_q_proj linear_q_down_proj linear_q_up_proj"),
    *_modules("self_attention.", "linear_kv_down_proj linear_kv_up_proj linear_kv_proj"),
    _SHARED_KEY_NORM,
    *_modules("self_attention.", "q_layernorm k_layernorm kv_layernorm"),
    *_bare("mixer.", "conv1d_weight conv1d_bias dt_bias A_log D"),
    *_modules("mixer.", "in_proj conv1d norm out_proj"),
    *_modules("", "pre_mlp_layernorm"),
    *_modules("mlp.", "linear_fc1 linear_fc2 linear_fc2.post_layernorm router"),
    *_bare("mlp.router.", "per_expert_scale scale"),
    *_modules("mlp.", "fc1_latent_proj fc2_latent_proj"),
    _EXPERTS,
    *_bare("mlp.shared_experts.", "gate_weight"),
    *_modules("mlp.shared_experts.", "linear_fc1 linear_fc2"),
    *_modules("mlp.", "post_moe_layernorm post_shared_expert_layernorm"),
    *_modules("", "pre_shared_expert_layernorm post_ffn_layernorm"),
    *_modules("", "post_self_attn_layernorm post_mlp_layernorm"),
    *_modules("", "per_layer_input_gate per_layer_projection post_per_layer_input_norm"),
    *_bare("hyper_connection.", "alpha_pre alpha_post alpha_res bias mapping_proj.weight"),
    *_modules("", "final_layernorm"),
)
_IN_EXPERT = _numbered(*_modules("", "linear_fc1 linear_fc2"))

_FUSED_NORM = re.compile(r"(?:self_attention|mixer|mlp)\.\w+\.layer_norm_\w+$")
_SECTIONS = _numbered(*_bare("", "query key value z x B C dt beta alpha"))

_Position = tuple[int, ...]


class Layers(NamedTuple):
    """The choices of a run that change the order, although the keys stay the same."""

    engine: bool  # Transformer Engine's layers, and not Megatron's own
    grouped_experts: bool
    bare_convolution: bool  # since megatron-core 0.21, Mamba's is not a module


EVERY_CHOICE = [Layers(*choice) for choice in product((True, False), repeat=3)]


class Registered(NamedTuple):
    """Each parameter is a list of names, since torch_dist stores some in several sections."""

    in_order: list[list[str]]
    # The embedding, of which a later stage can have a copy, and all that the lists here lack.
    anywhere: list[list[str]]


def prefix_in(weights: StateDict) -> str:
    """A model with a tower has its language model under a prefix."""
    return next((t.removesuffix(EMBEDDING) for t in weights.tensors if t.endswith(EMBEDDING)), "")


def registered(weights: StateDict, layers: Layers) -> Registered:
    sections: dict[str, dict[int, str]] = defaultdict(dict)
    for text in weights.tensors:
        whole, _, last = text.rpartition(".")
        is_section = last in _SECTIONS and whole.endswith((".weight", ".bias"))
        sections[whole if is_section else text][_SECTIONS[last] if is_section else 0] = text

    prefix, placed, anywhere = prefix_in(weights), {}, []
    for whole, by_number in sections.items():
        names = [by_number[number] for number in sorted(by_number)]
        name = Name.parse(whole.removeprefix(prefix))
        if layers.engine and (fused := _FUSED_NORM.search(weights.stored_names[names[0]])):
            name = name._replace(rest=fused[0])
        elif (
            "kv_layernorm." in whole and whole.replace("kv_layernorm", "linear_kv_proj") in sections
        ):
            name = name._replace(rest=_SHARED_KEY_NORM)
        is_listed = whole.startswith(prefix) and name.rest != EMBEDDING
        if is_listed and (position := _position(name, layers)):
            placed[position] = names
        else:
            anywhere.append(names)
    return Registered([placed[position] for position in sorted(placed)], anywhere)


def _position(name: Name, layers: Layers) -> _Position | None:
    rest = name.rest.removeprefix("inner_layer.")  # within a hyper-connection
    if name.layer is None:
        return (_IN_MODEL[rest],) if rest in _IN_MODEL else None
    if name.stack not in (DECODER, PREDICTION):
        return None
    layer = _IN_MODEL[name.stack], name.layer
    if layers.bare_convolution:
        rest = rest.replace("mixer.conv1d.", "mixer.conv1d_")
    if not name.in_experts:
        return (*layer, _IN_LAYER[rest]) if rest in _IN_LAYER else None
    if rest not in _IN_EXPERT:
        return None
    module = layers.grouped_experts and rest.startswith("linear_fc2")
    return *layer, _IN_LAYER[_EXPERTS], module, name.expert or 0, _IN_EXPERT[rest]
