"""Phi-3 and Phi-4, but for the long-context releases, whose LongRoPE is refused."""

from weightferry.dialects.hf.blocks import DECODER, DECODER_RULES, LAYER
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.rules import Fuse, Rule
from weightferry.mapping.settings import Carry

FAMILIES = [
    Family(
        model_type="phi3",
        causal_class="Phi3ForCausalLM",
        bare_class="Phi3Model",
        released_module="modeling_phi3",
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        settings=[DECODER, rope(default_fraction=1.0), Carry("sliding_window")],
        rules=[
            Rule(LAYER + "self_attn.qkv_proj.*", "q", "k", "v", via=[Fuse()]),
            Rule(LAYER + "mlp.gate_up_proj.*", "gate", "up", via=[Fuse()]),
            *DECODER_RULES,
        ],
        admits=lambda a: a.rope_scaling is None,  # the class takes no scaling but LongRoPE
    )
]
