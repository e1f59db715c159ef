"""Mistral and Mixtral."""

from weightferry.dialects.hf.blocks import (
    DECODER,
    DECODER_RULES,
    EXPERT_RULES,
    LAYER,
    mlp,
)
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.rules import Rule, renamed_on_loading
from weightferry.mapping.settings import Carry, Switch

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072}

MISTRAL = Family(
    model_type="mistral",
    causal_class="MistralForCausalLM",
    bare_class="MistralModel",
    defaults=_DEFAULTS | {"sliding_window": 4096},
    # With `layer_types`, transformers 5 loads the model as another class, and 4 does not.
    settings=[DECODER, rope(), Carry("sliding_window"), Switch("layer_types")],
    rules=DECODER_RULES,
)

MIXTRAL = Family(
    model_type="mixtral",
    causal_class="MixtralForCausalLM",
    bare_class="MixtralModel",
    defaults=_DEFAULTS | {"rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
    settings=[
        DECODER,
        rope(1e6),
        Carry("sliding_window"),
        Carry("num_local_experts", "num_experts", also=["num_experts"]),
        Carry("intermediate_size", "moe_intermediate_size"),
        Carry("num_experts_per_tok"),
    ],
    rules=[
        *renamed_on_loading(Rule(LAYER + "block_sparse_moe.gate.*", "router")),
        *mlp("block_sparse_moe.experts.{expert}.", "expert_", "w1 w3 w2"),
        *EXPERT_RULES,
        *DECODER_RULES,
    ],
    admits=lambda a: a.num_experts > 0,
)

FAMILIES = [MISTRAL, MIXTRAL]
