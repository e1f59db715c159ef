"""GLM-5.3-Flash, in which most layers have Kimi delta attention and none has positions."""

from dataclasses import replace

from weightferry.dialects.hf.blocks import LAYER
from weightferry.dialects.hf.deepseek_v4_config import HYPER_CONNECTIONS
from weightferry.dialects.hf.experts import mlp_layer_types
from weightferry.dialects.hf.families.deepseek_v4 import hyper_connection_rules
from weightferry.dialects.hf.families.glm5 import GLM_MOE_DSA
from weightferry.dialects.hf.multimodal import EITHER_TIE, with_tower
from weightferry.dialects.hf.spelling import PRIVATE
from weightferry.mapping.rules import Fuse, Rule, Transpose, renamed_on_loading, under
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Switch, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.blocks.kimi_delta import CONVOLUTIONS
from weightferry.model.blocks.prediction import PREDICTION_PROJECTIONS

_LINEAR, _INDEXED = "linear_attention", "indexed_attention"
_INNER = "linear_attn_config"
# transformers has no causal class without the tower, and loads a language model into the whole.
_TEXT_ONLY = PRIVATE + "text_only"
# The releases have these in an inner config, which wins over the keys that transformers saves.
_INNER_KEYS = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}


def _read_linear_layers(cfg: TypedConfig, features: Features) -> Values:
    types, inner = features.per_layer("layer_types", str), cfg.get(_INNER, Values, {})
    values = {name: inner.get(key, cfg.raw(name)) for key, name in _INNER_KEYS.items()}
    if inner and inner.get("safe_gate", True) and values["linear_lower_bound"] is None:
        values["linear_lower_bound"] = -5.0
    linear = features.layers(lambda i: types[i] == _LINEAR if types else i % 4 != 3)
    return values | {"kimi_delta_layers": linear}


def _write_linear_layers(a: Architecture) -> Values:
    inner = {key: getattr(a, name) for key, name in _INNER_KEYS.items()}
    linear = (layer in a.kimi_delta_layers for layer in range(a.num_hidden_layers))
    return {
        "layer_types": [_LINEAR if is_linear else _INDEXED for is_linear in linear],
        _INNER: inner | ({"safe_gate": False} if a.linear_lower_bound is None else {}),
    }


_TOWER = Derived(
    lambda cfg, _: {"tower": None if cfg.raw(_TEXT_ONLY) else "glm5_next_vision"},
    lambda a: {_TEXT_ONLY: a.tower is None},
)
_PROJECTION = Rule(
    LAYER + "eh_proj.*", *PREDICTION_PROJECTIONS, via=[Transpose(), Fuse(), Transpose()]
)
_FORGET_GATE = [
    Rule("f_a_proj.*", "kimi_forget_down"),
    Rule("f_b_proj.*", "kimi_forget_up"),
    Rule("dt_bias", "kimi_step_bias"),
    Rule("A_log", "kimi_log_decay"),
]
_RULES = under(
    LAYER + "self_attn.",
    *(Rule(f"{part}_proj.*", f"kimi_{part}") for part in "qkv"),
    *(Rule(f"{part}_conv1d.*", f"kimi_{part}_conv") for part in "qkv"),
    Rule("conv1d.*", *CONVOLUTIONS, via=[Fuse()]),  # in transformers' memory
    *renamed_on_loading(*_FORGET_GATE),
    *under("forget_gate.", *_FORGET_GATE),
    Rule("g_a_proj.*", "kimi_gate_down"),
    Rule("g_b_proj.*", "kimi_gate_up"),
    Rule("b_proj.*", "kimi_beta"),
    Rule("o_norm.*", "kimi_norm"),
    Rule("o_proj.*", "kimi_out"),
    Rule("indexer.index_kpool_compress_ape", "index_pool_positions"),
    Rule("indexer.index_kpool_compress_gate", "index_pool_gate"),
)


GLM5_NEXT = with_tower(
    replace(
        GLM_MOE_DSA, rules=[*_RULES, _PROJECTION, *hyper_connection_rules(), *GLM_MOE_DSA.rules]
    ),
    _TOWER,
    Fixed(positions="none"),
    EITHER_TIE,
    Switch("qk_rope_head_dim", 0),
    mlp_layer_types(lambda cfg: 3),
    Carry("swiglu_limit"),
    Carry("index_kpool"),
    Carry("index_kpool_always_select_tail"),
    Derived(_read_linear_layers, _write_linear_layers),
    HYPER_CONNECTIONS,
    model_type="glm5_next",
    text_type="glm5_next_text",
    causal_class="Glm5NextForConditionalGeneration",
    defaults={**GLM_MOE_DSA.defaults, "max_position_embeddings": 1048576, "q_lora_rank": 1536}
    | {"qk_rope_head_dim": 0, "qk_nope_head_dim": 256, "swiglu_limit": 10.0, "index_kpool": 16}
    | dict(zip(_INNER_KEYS.values(), (64, 128, 4, -5.0), strict=True)),
    tower=("visual.",),
    released_name=lambda name: f"model.{name}",
    seen_in_names=lambda names: {_TEXT_ONLY: not any("visual." in name for name in names)},
    admits=lambda a: a.index_kpool > 1,
)

FAMILIES = [GLM5_NEXT]
