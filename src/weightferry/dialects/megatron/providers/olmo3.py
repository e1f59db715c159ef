"""OLMo 3, for which Megatron-Bridge has no class. Its layer is put together from those of others.

All layers share one RoPE there, so a model that scales it only in some of them does not fit.
"""

from weightferry.dialects.megatron.bridge import layer_spec, post_norms
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.mapping.settings import Derived, Features, Fixed, Values
from weightferry.mapping.typed_config import TypedConfig

_MINIMAX = "megatron.bridge.models.minimax_m2.minimax_m2_provider"
_LAYERS = layer_spec.with_post_norms(
    f"{layer_spec.ENGINE}.TEColumnParallelLinear",
    core_attention=f"{layer_spec.ENGINE}.TEDotProductAttention",
    q_layernorm=f"{_MINIMAX}.FullDimQNorm",
    k_layernorm=f"{_MINIMAX}.FullDimKNorm",
)


def _read_local_base(cfg: TypedConfig, features: Features) -> Values:
    """Without scaling, one RoPE for all layers is what OLMo 3 computes with two equal bases."""
    is_plain = features["rope_scaling"] is None and features["partial_rotary_factor"] == 1
    return {"rope_local_base_freq": features["rope_theta"]} if is_plain else {}


PROVIDERS = [
    Provider(
        classes=["megatron.bridge.models.gpt_provider.GPTModelProvider"],
        chosen_for=lambda a: a.post_norms and not a.pre_norms and a.qk_norm_across_heads,
        recognises=lambda cfg: layer_spec.is_in(cfg, _LAYERS),
        family=lambda a: "olmo3",
        settings=[
            post_norms.SETTINGS,
            Fixed(pre_norms=False, qk_norm_across_heads=True),
            Derived(_read_local_base),
        ],
        layer_specs=[layer_spec.NAME],
        more_config=lambda model: {"transformer_layer_spec": _LAYERS},
        after_loading=post_norms.correct_epsilon,
        warnings=layer_spec.warnings,
    )
]
