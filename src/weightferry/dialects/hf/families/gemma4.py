"""The language model of Gemma 4: dense, with embeddings for each layer, or with experts."""

from collections.abc import Collection

import msgspec

from weightferry.dialects.common.gemma_settings import (
    SCALED_EMBEDDING,
    read_shared_layers,
    write_shared_layers,
)
from weightferry.dialects.hf.blocks import (
    ATTENTION_BIAS,
    HEAD_DIM,
    LAYER,
    POST_NORM_RULES,
    SIZES,
    layer_types,
    mlp,
)
from weightferry.dialects.hf.families.gemma import HIDDEN_ACTIVATION
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import FULL, SLIDING, of_layer_type
from weightferry.dialects.hf.spelling import PRIVATE
from weightferry.mapping.rope_settings import read_scaling
from weightferry.mapping.rules import Fuse, Rule, under
from weightferry.mapping.settings import Carry, Derived, Features, Fixed, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size
from weightferry.model.rope import ProportionalScaling, RopeScaling

_OMITS_SHARED_KV = PRIVATE + "omits_shared_kv"
_GLOBAL_SIZES = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
_USUAL_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0},
}


def _read_last_layer(cfg: TypedConfig, features: Features) -> Values:
    """transformers takes the window from the last layer, whatever `layer_types` says."""
    full, last = features["full_attention_layers"], features["num_hidden_layers"] - 1
    return {"full_attention_layers": features.layers(lambda i: i in full or i == last)}


def _read_global_sizes(cfg: TypedConfig, features: Features) -> Values:
    """The releases have a key for each. transformers 5.27 saves them in `per_layer_config`."""
    sizes = {name: cfg.get(key, Size) for name, key in _GLOBAL_SIZES.items()}
    if not features["attention_k_eq_v"]:
        sizes["num_key_value_heads"] = None
    if (by_layer := cfg.get("per_layer_config", dict[int, Values])) is not None:
        full = features["full_attention_layers"]
        sizes = next(iter(by_layer.values()), {})
        alike = not by_layer or by_layer == dict.fromkeys(full, sizes)
        if not alike or sizes.keys() - _GLOBAL_SIZES:
            cfg.object_to("per_layer_config", cfg.raw("per_layer_config"))
    return {key: sizes.get(name) or features[name] for name, key in _GLOBAL_SIZES.items()}


def _write_global_sizes(a: Architecture) -> Values:
    values = {key: getattr(a, key) or getattr(a, name) for name, key in _GLOBAL_SIZES.items()}
    heads = values["num_global_key_value_heads"]
    if heads != a.num_key_value_heads and not a.attention_k_eq_v:  # that key would be ignored
        sizes = {name: values[key] for name, key in _GLOBAL_SIZES.items()}
        values["per_layer_config"] = {str(layer): sizes for layer in a.full_attention_layers}
    return values


def _read_rope(cfg: TypedConfig, features: Features) -> Values:
    full, sliding = (of_layer_type(cfg, kind) or _USUAL_ROPE[kind] for kind in (FULL, SLIDING))
    length = features["max_position_embeddings"]
    if read_scaling(cfg, sliding, length):
        cfg.object_to("rope_parameters", cfg.raw("rope_parameters"))
    scaling: RopeScaling | None
    if full.get("rope_type") == "proportional":
        scaling = cfg.typed("rope_parameters", {"factor": 1.0} | full, ProportionalScaling)
    else:
        scaling = read_scaling(cfg, full, full.get("original_max_position_embeddings") or length)
        if scaling and full.get("partial_rotary_factor") not in (None, 1):
            cfg.object_to("rope_parameters", cfg.raw("rope_parameters"))
    return {
        "rope_theta": full.get("rope_theta"),
        "rope_scaling": scaling,
        "rope_local_base_freq": cfg.typed("rope_parameters", sliding.get("rope_theta"), float),
    }


def _write_rope(a: Architecture) -> Values:
    full = msgspec.to_builtins(a.rope_scaling) or {"rope_type": "default"}
    if isinstance(a.rope_scaling, ProportionalScaling) and a.rope_scaling.factor == 1:
        del full["factor"]
    sliding = {"rope_type": "default", "rope_theta": a.rope_local_base_freq or a.rope_theta}
    return {"rope_parameters": {FULL: full | {"rope_theta": a.rope_theta}, SLIDING: sliding}}


def _read_shared_layers(cfg: TypedConfig, features: Features) -> Values:
    values = read_shared_layers(cfg, features)
    if values["double_wide_mlp_layers"] and features["num_experts"]:
        cfg.object_to("use_double_wide_mlp", True)
    omits = bool(values["kv_shared_layers"] and cfg.raw(_OMITS_SHARED_KV))
    return values | {"omits_shared_kv": omits}


def _write_shared_layers(a: Architecture) -> Values:
    return write_shared_layers(a) | {_OMITS_SHARED_KV: a.omits_shared_kv}


def _read_experts(cfg: TypedConfig, features: Features) -> Values:
    """The dense MLP stays beside the experts, which makes it a shared expert."""
    if not cfg.get("enable_moe_block", bool):
        return {}
    return {
        "num_experts": cfg.get("num_experts", Size) or cfg.typed("num_experts", None, Size),
        "shared_expert_intermediate_size": features["intermediate_size"],
        "separate_expert_norms": True,
        "learned_router_scales": True,
    }


def _write_experts(a: Architecture) -> Values:
    if not a.num_experts:
        return {"enable_moe_block": False}
    width = a.shared_expert_intermediate_size or a.intermediate_size
    return {"enable_moe_block": True, "num_experts": a.num_experts, "intermediate_size": width}


_RULES = [
    Rule("model.embed_tokens_per_layer.*", "layer_embedding"),
    Rule("model.per_layer_model_projection.*", "layer_embedding_projection"),
    Rule("model.per_layer_projection_norm.*", "layer_embedding_norm"),
    *under(
        LAYER,
        Rule("per_layer_input_gate.*", "layer_input_gate"),
        Rule("per_layer_projection.*", "layer_input_out"),
        Rule("post_per_layer_input_norm.*", "layer_input_out_norm"),
        Rule("layer_scalar", "layer_scalar"),
        Rule("router.proj.*", "router"),
        Rule("router.scale", "router_input_scale"),
        Rule("router.per_expert_scale", "router_expert_scale"),
        Rule("experts.gate_up_proj", "expert_gate", "expert_up", via=[Fuse()]),
        Rule("experts.down_proj", "expert_down"),
        Rule("pre_feedforward_layernorm.*", "shared_norm"),
        Rule("pre_feedforward_layernorm_2.*", "routed_norm"),
        Rule("post_feedforward_layernorm_1.*", "shared_out_norm"),
        Rule("post_feedforward_layernorm_2.*", "routed_out_norm"),
    ),
    *mlp("experts.{expert}.", "expert_"),  # as the quantised releases store them
    *mlp("mlp.", "shared_"),
    *POST_NORM_RULES,
]


def _seen_in_names(names: Collection[str]) -> Values:
    """The releases store the keys of a layer that borrows them, and transformers does not."""
    queries = [name for name in names if name.endswith(".self_attn.q_proj.weight")]
    omits = any(name.replace("q_proj", "k_proj") not in names for name in queries)
    return {_OMITS_SHARED_KV: True} if omits else {}


GEMMA4_TEXT = Family(
    model_type="gemma4_text",
    causal_class="Gemma4ForCausalLM",
    bare_class="Gemma4TextModel",
    defaults={
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
    },
    settings=[
        *(SIZES, HEAD_DIM, Carry("intermediate_size"), HIDDEN_ACTIVATION),
        *(ATTENTION_BIAS, SCALED_EMBEDDING, Carry("final_logit_softcapping")),
        layer_types(lambda _, layer: (layer + 1) % 6 != 0),
        Derived(_read_last_layer),
        Carry("attention_k_eq_v"),
        Derived(_read_global_sizes, _write_global_sizes),
        Derived(_read_rope, _write_rope),
        Carry("use_bidirectional_attention"),
        Carry("hidden_size_per_layer_input"),
        Table(Carry("vocab_size_per_layer_input"), when="hidden_size_per_layer_input"),
        Derived(_read_experts, _write_experts),
        Table(
            Carry("top_k_experts", "num_experts_per_tok"),
            Carry("moe_intermediate_size"),
            when="num_experts",
        ),
        Derived(_read_shared_layers, _write_shared_layers),
        Fixed(
            post_norms=True, qk_norm=True, value_norm=True, attention_scale=1.0, layer_scalar=True
        ),
    ],
    rules=_RULES,
    seen_in_names=_seen_in_names,
    reads_per_layer_config=True,
    classifiers={},
    serving_keys=("rope_parameters",),
)

FAMILIES = [GEMMA4_TEXT]
