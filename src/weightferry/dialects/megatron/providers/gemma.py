"""Gemma 1 and 2. Megatron-Bridge 0.6 has a class for each, which we read, and 0.8 has none.

We write the class of Gemma 4's experts, with other layers and no experts. By itself it only scales
the embedding and caps the logits, as these models do. The tensors have the same names either way.
"""

import math

from weightferry.dialects.common.gemma_settings import SCALED_EMBEDDING, read_gemma2_attention
from weightferry.dialects.megatron.bridge import layer_spec, post_norms
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.dialects.megatron.providers import gemma3
from weightferry.dialects.megatron.settings.model_config import named
from weightferry.mapping.settings import Carry, Derived, Features, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture

_CLASS = f"{gemma3.PACKAGE}.gemma4_provider.Gemma4ModelProvider"
_PLAIN_LAYERS = named("megatron.bridge.models.gpt_provider.default_layer_spec")
_GEMMA2_LAYERS = layer_spec.with_post_norms(
    f"{layer_spec.ENGINE}.TELayerNormColumnParallelLinear",
    # Few builds of Transformer Engine can cap attention logits, so this one is megatron-core's.
    core_attention=f"{layer_spec.CORE}.dot_product_attention.DotProductAttention",
)


def _is_gemma(a: Architecture) -> bool:
    scaled = math.isclose(a.embedding_scale, a.hidden_size**0.5)
    others = a.qk_norm or a.num_experts or a.latent_attention
    return scaled and a.gated_mlp and a.hidden_act == "gelu_tanh" and a.pre_norms and not others


def _has_layers(cfg: TypedConfig, layers: Values) -> bool:
    return layer_spec.is_in(cfg, layers) and not cfg.raw("num_moe_experts")


def _read_base(cfg: TypedConfig, features: Features) -> Values:
    """Plain attention takes the class's two rotations as that of queries and that of keys."""
    local, base = gemma3.rope_bases(cfg)
    for key, same in (
        ("rotary_base", local == base),
        ("global_head_dim", cfg.raw("global_head_dim") == features["head_dim"]),
    ):
        if not same:
            cfg.object_to(key, cfg.raw(key))
    return {"rope_theta": base}


def _write_base(a: Architecture) -> Values:
    return {
        "rotary_base": [a.rope_theta] * 2,
        "global_head_dim": a.head_dim,
        "global_rotary_percent": 1.0,
    }


_AS_GEMMA4 = Table(
    SCALED_EMBEDDING,
    gemma3.OWN_ROPE,
    Derived(_read_base, _write_base),
    Switch("global_rotary_percent", 1),
    Carry("final_logit_softcapping"),
    # The class has a shared expert unless it is told otherwise.
    Derived(
        writer=lambda a: dict.fromkeys(
            ["moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"]
        )
    ),
)


PROVIDERS = [
    Provider(
        classes=[_CLASS],
        chosen_for=lambda a: _is_gemma(a) and not a.post_norms,
        recognises=lambda cfg: _has_layers(cfg, _PLAIN_LAYERS),
        family=lambda a: "gemma",
        own_keys=gemma3.ROPE_KEYS,
        settings=[_AS_GEMMA4, Derived(writer=lambda a: {"transformer_layer_spec": _PLAIN_LAYERS})],
    ),
    Provider(
        classes=[_CLASS],
        chosen_for=lambda a: _is_gemma(a) and a.post_norms,
        recognises=lambda cfg: _has_layers(cfg, _GEMMA2_LAYERS),
        family=lambda a: "gemma2",
        own_keys=gemma3.ROPE_KEYS,
        settings=[_AS_GEMMA4, post_norms.SETTINGS, Carry("attn_logit_softcapping")],
        layer_specs=[layer_spec.NAME],
        # In older releases the fused softmax ignores a window.
        more_config=lambda model: {
            "transformer_layer_spec": _GEMMA2_LAYERS,
            "masked_softmax_fusion": False,
        },
        after_loading=post_norms.correct_epsilon,
        warnings=layer_spec.warnings,
    ),
    Provider(classes=["GemmaModelProvider"], family=lambda a: "gemma", settings=[SCALED_EMBEDDING]),
    Provider(
        classes=["Gemma2ModelProvider"],
        family=lambda a: "gemma2",
        settings=[
            *(SCALED_EMBEDDING, post_norms.SETTINGS, Derived(read_gemma2_attention)),
            *(Carry("attn_logit_softcapping"), Carry("final_logit_softcapping")),
        ],
        layer_specs=["gemma2_layer_spec"],
    ),
]
