"""Llama 1 to 3.3 and Code Llama."""

from weightferry.dialects.hf.blocks import ATTENTION_BIAS, DECODER, DECODER_RULES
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
        admits=lambda a: a.hidden_size % a.num_attention_heads == 0,  # checked by transformers 5
    )
]
