"""OLMoE, whose query and key norms each span all heads."""

from weightferry.dialects.hf import blocks
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.settings import Carry, Fixed, Switch

OLMOE = Family(
    model_type="olmoe",
    causal_class="OlmoeForCausalLM",
    bare_class="OlmoeModel",
    classifiers={},
    defaults={"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    | {"num_experts_per_tok": 8, "norm_topk_prob": False},
    settings=[
        blocks.DECODER,
        blocks.ATTENTION_BIAS,
        rope(),
        Fixed(qk_norm=True, qk_norm_across_heads=True),
        Carry("num_experts", also=["num_local_experts"]),
        Carry("intermediate_size", "moe_intermediate_size"),
        Carry("num_experts_per_tok"),
        Carry("norm_topk_prob"),
        Switch("clip_qkv"),
        Switch("sliding_window"),
    ],
    rules=[*blocks.DECODER_RULES, *blocks.EXPERT_RULES],
    # The class sizes its query norm by the hidden size.
    admits=lambda a: (
        a.num_experts > 0
        and a.qk_norm_across_heads
        and a.num_attention_heads * a.head_dim == a.hidden_size
    ),
)

FAMILIES = [OLMOE]
