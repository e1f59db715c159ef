"""EXAONE 4: norms only after each branch. If it has a window, its other layers have no RoPE."""

from weightferry.dialects.hf.blocks import DECODER, POST_NORM_RULES, layer_types
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.rope import rope
from weightferry.mapping.settings import Derived, Fixed
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.features import Size


def _slides(cfg: TypedConfig, layer: int) -> bool:
    """The releases spell the pattern as "LLLG", with a letter for each local and global layer."""
    pattern = cfg.raw("sliding_window_pattern")
    if isinstance(pattern, str) and pattern.isalpha():
        return pattern[layer % len(pattern)].upper() == "L"
    return bool((layer + 1) % cfg.get("sliding_window_pattern", Size, 4))


FAMILIES = [
    Family(
        model_type="exaone4",
        causal_class="Exaone4ForCausalLM",
        bare_class="Exaone4Model",
        defaults={
            "max_position_embeddings": 2048,
            "num_key_value_heads": 32,
            "rms_norm_eps": 1e-5,
            "sliding_window": 4096,
        },
        settings=[
            DECODER,
            rope(),
            layer_types(_slides),
            Derived(lambda _, f: {"layers_without_rope": f["full_attention_layers"]}),
            Fixed(pre_norms=False, post_norms=True, qk_norm=True),
        ],
        rules=POST_NORM_RULES,
    )
]
