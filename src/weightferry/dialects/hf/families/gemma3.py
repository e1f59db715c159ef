"""The language model of Gemma 3."""

from weightferry.dialects.common.gemma_settings import SCALED_EMBEDDING
from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.blocks import (
    ATTENTION_BIAS,
    HEAD_DIM,
    SIZES,
    heads_divide_width,
    layer_types,
)
from weightferry.dialects.hf.families import gemma
from weightferry.dialects.hf.families.gemma import ATTENTION_SCALE
from weightferry.dialects.hf.family import SEQUENCE, Family
from weightferry.dialects.hf.rope import rope_by_layer_type
from weightferry.mapping.settings import Carry, Derived, Fixed, Spelling, Values
from weightferry.model import Architecture
from weightferry.model.features import Size

_PATTERN = "sliding_window_pattern"


def _write_pattern(a: Architecture) -> Values:
    """Releases of transformers before 4.53 know no `layer_types`."""
    full = a.full_attention_layers
    period = full[0] + 1 if full else a.num_hidden_layers + 1
    is_regular = full == tuple(range(period - 1, a.num_hidden_layers, period))
    return {_PATTERN: period} if is_regular else {}


GEMMA3_TEXT = Family(
    model_type="gemma3_text",
    causal_class="Gemma3ForCausalLM",
    bare_class="Gemma3TextModel",
    # The releases with a tower leave out even those sizes that have the class's default.
    defaults={
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
    },
    settings=[
        *(SIZES, HEAD_DIM, Carry("intermediate_size"), gemma.HIDDEN_ACTIVATION),
        *(ATTENTION_BIAS, ATTENTION_SCALE, SCALED_EMBEDDING, Carry("final_logit_softcapping")),
        layer_types(lambda cfg, layer: (layer + 1) % cfg.get(_PATTERN, Size, 6) != 0),
        Derived(writer=_write_pattern),
        rope_by_layer_type(1_000_000.0, 10_000.0, "rope_local_base_freq"),
        Carry("use_bidirectional_attention", spelling=Spelling(bool, {False: None, True: "all"})),
        Fixed(zero_centered_norms=True, post_norms=True, qk_norm=True),
    ],
    rules=blocks.POST_NORM_RULES,
    classifiers={SEQUENCE: "score"},
    classifier_stem="Gemma3Text",
    serving_keys=("rope_theta", "rope_scaling", "rope_local_base_freq"),
    admits=heads_divide_width,
)

FAMILIES = [GEMMA3_TEXT]
