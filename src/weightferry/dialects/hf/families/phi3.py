"""Phi-3 and Phi-4, whose long-context releases have LongRoPE."""

from weightferry.dialects.hf.blocks import DECODER, DECODER_RULES, LAYER
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.longrope import LONG_ROPE
from weightferry.mapping.rules import Fuse, Rule
from weightferry.mapping.settings import Carry
from weightferry.model.rope import LongRopeScaling

FAMILIES = [
    Family(
        model_type="phi3",
        causal_class="Phi3ForCausalLM",
        bare_class="Phi3Model",
        released_module="modeling_phi3",
        defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        settings=[DECODER, LONG_ROPE, Carry("sliding_window")],
        rules=[
            Rule(LAYER + "self_attn.qkv_proj.*", "q", "k", "v", via=[Fuse()]),
            Rule(LAYER + "mlp.gate_up_proj.*", "gate", "up", via=[Fuse()]),
            *DECODER_RULES,
        ],
        respelt_keys=("rope_scaling",),
        admits=lambda a: isinstance(a.rope_scaling, LongRopeScaling | None),
    )
]
