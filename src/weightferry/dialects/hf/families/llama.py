"""Llama 1 to 3.3 and Code Llama."""

from weightferry.dialects.hf.blocks import (
    ATTENTION_BIAS,
    DECODER,
    DECODER_RULES,
    heads_divide_width,
)
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.settings import Carry

FAMILIES = [
    Family(
        model_type="llama",
        causal_class="LlamaForCausalLM",
        bare_class="LlamaModel",
        defaults={"max_position_embeddings": 2048},
        settings=[DECODER, rope(), ATTENTION_BIAS, Carry("mlp_bias")],
        rules=DECODER_RULES,
        admits=heads_divide_width,
    )
]
