"""Gemma and Gemma 2."""

import math

from weightferry.dialects.common.gemma_settings import (
    SCALAR,
    SCALED_EMBEDDING,
    read_attention_scale,
)
from weightferry.dialects.hf.blocks import (
    ACTIVATIONS,
    ATTENTION_BIAS,
    DECODER_RULES,
    HEAD_DIM,
    HIDDEN_ACT,
    POST_NORM_RULES,
    SIZES,
    heads_divide_width,
    layer_types,
)
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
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
from weightferry.model import Architecture

_DEFAULTS = {"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True}

_DECODER = Table(
    SIZES,
    HEAD_DIM,
    Carry("intermediate_size"),
    rope(),
    ATTENTION_BIAS,
    Fixed(zero_centered_norms=True),
    SCALED_EMBEDDING,
    Switch("use_bidirectional_attention", False),
)

# Google's first releases say "gelu" and mean the approximation, as transformers reads it too.
_FIRST_ACTIVATIONS = Spelling(
    str,
    {word: act for word, act in ACTIVATIONS.meanings.items() if word != "gelu"}
    | {"gelu": "gelu_tanh"},
)


def _read_attention_scale(cfg: TypedConfig, features: Features) -> Values:
    return read_attention_scale(cfg, features, default=features["head_dim"])


def _write_attention_scale(a: Architecture) -> Values:
    """transformers takes only a whole number. Any other scale goes into the weights."""
    scalar = a.multiplier("attention_scale") ** -2
    return {SCALAR: round(scalar) if math.isclose(scalar, round(scalar)) else a.head_dim}


ATTENTION_SCALE = Derived(_read_attention_scale, _write_attention_scale)
HIDDEN_ACTIVATION = Carry("hidden_activation", "hidden_act", spelling=ACTIVATIONS)

GEMMA = Family(
    model_type="gemma",
    causal_class="GemmaForCausalLM",
    bare_class="GemmaModel",
    defaults=_DEFAULTS | {"num_key_value_heads": 16, "hidden_act": "gelu_pytorch_tanh"},
    settings=[_DECODER, Carry("hidden_act", spelling=_FIRST_ACTIVATIONS)],
    rules=DECODER_RULES,
)

GEMMA2 = Family(
    model_type="gemma2",
    causal_class="Gemma2ForCausalLM",
    bare_class="Gemma2Model",
    serving_keys=("hidden_act",),
    defaults=_DEFAULTS
    | {
        "num_key_value_heads": 4,
        "hidden_activation": "gelu_pytorch_tanh",
        SCALAR: 256,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    settings=[
        _DECODER,
        HIDDEN_ACTIVATION,
        Derived(writer=HIDDEN_ACT.write),
        ATTENTION_SCALE,
        layer_types(lambda cfg, layer: layer % 2 == 0),
        Carry("attn_logit_softcapping"),
        Carry("final_logit_softcapping"),
        Fixed(post_norms=True),
    ],
    rules=POST_NORM_RULES,
    admits=heads_divide_width,
)

FAMILIES = [GEMMA, GEMMA2]
