"""Qwen3-Next, and the language models of Qwen3.5 and 3.6. Most of their layers are delta nets."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.blocks import DECODER_RULES, EXPERT_RULES, LAYER
from weightferry.dialects.hf.families import qwen
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import multimodal_rope, rope
from weightferry.dialects.hf.spelling import PRIVATE
from weightferry.mapping.rules import Fuse, Rule, under, write_weights
from weightferry.mapping.settings import (
    Carry,
    Derived,
    Features,
    Fixed,
    Spelling,
    Switch,
    Table,
    Values,
)
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model, Weight
from weightferry.model.blocks.delta_net import CONVOLUTIONS, PROJECTIONS, key_heads
from weightferry.model.features import Size
from weightferry.tensors import Tensor

# Qwen3.6 fuses the experts of its prediction layer like all others, and Qwen3.5 does not.
FUSED_PREDICTION = PRIVATE + "fused_prediction_experts"
_STORED_PREDICTIONS = PRIVATE + "prediction_layers"  # Qwen3-Next's config does not count them

_LINEAR, _FULL = "linear_attention", "full_attention"
_INDEXED = "indexed_attention"  # what Qwen4 calls its full attention
_PREDICTION_LAYER = re.compile(r"mtp\.layers\.(\d{1,2})\.")


def _read_layer_types(cfg: TypedConfig, features: Features) -> Values:
    types = features.per_layer("layer_types", str)
    period = cfg.get("full_attention_interval", Size, 4)
    known = {_LINEAR, _FULL, _INDEXED} if cfg.has_key("indexer_budget") else {_LINEAR, _FULL}
    if types and not known.issuperset(types):
        cfg.object_to("layer_types", types)
    linear = features.layers(lambda i: types[i] == _LINEAR if types else (i + 1) % period)
    return {"linear_attention_layers": linear}


def _write_layer_types(a: Architecture) -> Values:
    linear = set(a.linear_attention_layers)
    types = [_LINEAR if i in linear else _FULL for i in range(a.num_hidden_layers)]
    # SGLang goes by the interval alone.
    period = types.index(_FULL) + 1 if _FULL in types else len(types) + 1
    return {"layer_types": types, "full_attention_interval": period}


def _predictions(key: str) -> Derived:
    def read(cfg: TypedConfig, features: Features) -> Values:
        stated, stored = cfg.get(key, int, 0), cfg.get(_STORED_PREDICTIONS, int, 0)
        return {"num_nextn_predict_layers": min(stated or stored, 1)}  # it is used repeatedly

    return Derived(read, lambda a: {key: a.num_nextn_predict_layers})


def _seen_in_names(names: Collection[str]) -> Values:
    stored = [name for name in names if _PREDICTION_LAYER.match(name)]
    fused = any(name.endswith("experts.down_proj") for name in stored)
    return {_STORED_PREDICTIONS: 1, FUSED_PREDICTION: fused} if stored else {}


def _from_stored(name: str, a: Architecture) -> str:
    if match := _PREDICTION_LAYER.match(name):
        return LAYER.format(layer=a.num_hidden_layers + int(match[1])) + name[match.end() :]
    return name


def _write_tensors(
    rules: Sequence[Rule], weights: Mapping[Weight, Tensor], model: Model
) -> dict[str, Tensor]:
    a = model.architecture
    apart = sorted(rules, key=lambda rule: "{expert}" not in rule.name)
    if model.is_quantised:  # the quantised releases have a tensor for each expert
        rules = apart
    # Only a multimodal model has a release to follow.
    fused = model.hf_config.get(FUSED_PREDICTION, not a.has_tower)
    in_decoder, in_prediction = dict[Weight, Tensor](), dict[Weight, Tensor]()
    for weight, tensor in weights.items():
        predicts = weight.layer in a.prediction_layers and a.param(weight).layer is None
        (in_prediction if predicts else in_decoder)[weight] = tensor
    prediction = write_weights(rules if fused else apart, in_prediction, a)
    return write_weights(rules, in_decoder, a) | {
        re.sub(r".*layers\.\d+\.", "mtp.layers.0.", name): t for name, t in prediction.items()
    }


_SETTINGS = Table(
    blocks.SIZES,
    blocks.HEAD_DIM,
    Carry("hidden_act", spelling=Spelling(str, {"silu": "silu", "swish": "silu"})),
    blocks.ATTENTION_BIAS,
    Fixed(qk_norm=True, attention_output_gate=True, zero_centered_norms=True),
    Derived(_read_layer_types, _write_layer_types),
    Carry("linear_num_key_heads"),
    Carry("linear_num_value_heads"),
    Carry("linear_key_head_dim"),
    Carry("linear_value_head_dim"),
    Carry("linear_conv_kernel_dim"),
    Switch("mtp_use_dedicated_embeddings", False),
)
_ROPE = rope(default_fraction=0.25)
_OF_3_5 = Table(
    _SETTINGS,
    multimodal_rope(_ROPE, (11, 11, 10), interleaved=True),
    _predictions("mtp_num_hidden_layers"),
)
_SHARED_EXPERT = Table(Carry("shared_expert_intermediate_size"), Fixed(shared_expert_gate=True))
_DEFAULTS = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}

_NET = LAYER + "linear_attn."
_RULES = [
    *DECODER_RULES,
    Rule(_NET + "conv1d.*", *CONVOLUTIONS, via=[Fuse()]),
    Rule(_NET + "A_log", "delta_log_decay"),
    Rule(_NET + "dt_bias", "delta_step_bias"),
    Rule(_NET + "norm.*", "delta_norm"),
    Rule(_NET + "out_proj.*", "delta_out"),
    Rule("mtp.pre_fc_norm_embedding.*", "next_embedding_norm"),
    Rule("mtp.pre_fc_norm_hidden.*", "next_hidden_norm"),
    Rule("mtp.fc.*", "next_projection"),
    Rule("mtp.norm.*", "next_final_norm"),
]
_PROJECTIONS_APART = under(
    _NET,
    Rule("in_proj_qkv.*", *PROJECTIONS[:3], via=[Fuse()]),
    Rule("in_proj_z.*", "delta_z"),
    Rule("in_proj_b.*", "delta_beta"),
    Rule("in_proj_a.*", "delta_alpha"),
)
_PROJECTIONS_BY_KEY_HEAD = under(
    _NET,
    Rule("in_proj_qkvz.*", *PROJECTIONS[:4], via=[Fuse(key_heads)]),
    Rule("in_proj_ba.*", *PROJECTIONS[4:], via=[Fuse(key_heads)]),
)
_FUSED_FIRST = sorted(EXPERT_RULES, key=lambda rule: "{expert}" in rule.name)


def _is_dense(a: Architecture) -> bool:
    return bool(a.linear_attention_layers and not a.num_experts)


def _has_experts(a: Architecture) -> bool:
    return bool(a.linear_attention_layers and a.num_experts and a.shared_expert_intermediate_size)


QWEN3_5_TEXT = Family(
    model_type="qwen3_5_text",
    causal_class="Qwen3_5ForCausalLM",
    bare_class="Qwen3_5TextModel",
    classifiers={},
    defaults=_DEFAULTS | {"num_key_value_heads": 4},
    settings=[_OF_3_5, Carry("intermediate_size")],
    rules=[*_RULES, *_PROJECTIONS_APART],
    admits=_is_dense,
    seen_in_names=_seen_in_names,
    from_stored=_from_stored,
    write_tensors=_write_tensors,
)

QWEN3_5_MOE_TEXT = replace(
    QWEN3_5_TEXT,
    model_type="qwen3_5_moe_text",
    causal_class="Qwen3_5MoeForCausalLM",
    bare_class="Qwen3_5MoeTextModel",
    defaults=_DEFAULTS | {"num_experts_per_tok": 8},
    settings=[
        _OF_3_5,
        # It has no dense MLP. This width is Megatron's default, by which we know its runs.
        Derived(lambda cfg, f: {"intermediate_size": 4 * f["hidden_size"]}),
        Carry("num_experts"),
        Carry("moe_intermediate_size"),
        Carry("num_experts_per_tok"),
        _SHARED_EXPERT,
    ],
    rules=[*_RULES, *_PROJECTIONS_APART, *_FUSED_FIRST, *qwen.SHARED_EXPERT_RULES],
    admits=lambda a: _has_experts(a) and not a.dense_layers,
)

QWEN3_NEXT = replace(
    QWEN3_5_TEXT,
    model_type="qwen3_next",
    causal_class="Qwen3NextForCausalLM",
    bare_class="Qwen3NextModel",
    classifiers=qwen.QWEN3.classifiers,
    defaults=_DEFAULTS | {"num_experts_per_tok": 10, "norm_topk_prob": True},
    settings=[
        _SETTINGS,
        _ROPE,
        Carry("intermediate_size", default=lambda f: 5632),
        qwen.EXPERTS,
        _SHARED_EXPERT,
        _predictions("num_nextn_predict_layers"),
    ],
    rules=[*_RULES, *_PROJECTIONS_BY_KEY_HEAD, *EXPERT_RULES, *qwen.SHARED_EXPERT_RULES],
    admits=_has_experts,
)

FAMILIES = [QWEN3_5_TEXT, QWEN3_5_MOE_TEXT, QWEN3_NEXT]
