"""OLMo 3: norms only after each branch, and RoPE scaling only in the layers without a window."""

from weightferry.dialects.hf.blocks import ATTENTION_BIAS, DECODER, POST_NORM_RULES, layer_types
from weightferry.dialects.hf.family import SEQUENCE, Family
from weightferry.dialects.hf.rope import rope_by_layer_type
from weightferry.mapping.settings import Fixed

FAMILIES = [
    Family(
        model_type="olmo3",
        causal_class="Olmo3ForCausalLM",
        bare_class="Olmo3Model",
        defaults={"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096},
        settings=[
            DECODER,
            ATTENTION_BIAS,
            layer_types(lambda _, layer: (layer + 1) % 4 != 0),
            # In transformers 5, a plain `rope_theta` does not reach the sliding layers.
            rope_by_layer_type(500_000.0, 500_000.0),
            Fixed(pre_norms=False, post_norms=True, qk_norm=True, qk_norm_across_heads=True),
        ],
        rules=POST_NORM_RULES,
        classifiers={SEQUENCE: "score"},
        serving_keys=("rope_theta", "rope_scaling"),
    )
]
