"""IBM's dense Granite: Llama with four multipliers, which other formats take into the weights."""

from weightferry.formats.hf.common import ATTENTION_BIAS, DECODER, DECODER_RULES
from weightferry.formats.hf.family import Family
from weightferry.formats.hf.rope import rope
from weightferry.model.architecture import Positive
from weightferry.model.settings import Carry, Derived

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
                lambda stated, _: {
                    "attention_scale": stated.get("attention_multiplier", Positive, 1.0),
                    "logit_scale": 1 / stated.get("logits_scaling", Positive, 1.0),
                },
                lambda a: {
                    "attention_multiplier": a.scale("attention_scale"),
                    "logits_scaling": 1 / a.logit_scale,
                },
            ),
        ],
        rules=DECODER_RULES,
        only_by_name=True,  # or every muP model would become a Granite
    )
]
