"""IBM's dense Granite: Llama with four multipliers, which other formats take into the weights."""

from weightferry.dialects.hf.blocks import ATTENTION_BIAS, DECODER, DECODER_RULES
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.settings import Carry, Derived
from weightferry.model.features import Positive

FAMILIES = [
    Family(
        model_type="granite",
        causal_class="GraniteForCausalLM",
        bare_class="GraniteModel",
        defaults={"max_position_embeddings": 2048},
        settings=[
            DECODER,
            rope(),
            ATTENTION_BIAS,
            Carry("mlp_bias"),
            Carry("embedding_multiplier", "embedding_scale"),
            Carry("residual_multiplier", "residual_scale"),
            Derived(
                lambda cfg, _: {
                    "attention_scale": cfg.get("attention_multiplier", Positive, 1.0),
                    "logit_scale": 1 / cfg.get("logits_scaling", Positive, 1.0),
                },
                lambda a: {
                    "attention_multiplier": a.multiplier("attention_scale"),
                    "logits_scaling": 1 / a.logit_scale,
                },
            ),
        ],
        rules=DECODER_RULES,
        classifiers={},
    )
]
