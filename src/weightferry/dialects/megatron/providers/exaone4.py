"""EXAONE 4: a plain class, with layers that have their norms after each branch and none before."""

from weightferry.dialects.megatron.bridge import layer_spec, post_norms
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.mapping.settings import Fixed

_LAYERS = "megatron.bridge.models.exaone.exaone4.exaone4_provider.exaone4_layer_spec"

_EXAONE4 = Provider(
    classes=["megatron.bridge.models.gpt_provider.GPTModelProvider", "BridgeGPTModelConfig"],
    chosen_for=lambda a: (
        a.post_norms and not (a.pre_norms or a.qk_norm_across_heads or a.num_experts)
    ),
    family=lambda a: "exaone4",
    settings=[post_norms.SETTINGS, Fixed(pre_norms=False)],
    after_loading=post_norms.correct_epsilon,
    warnings=post_norms.warnings,
)

PROVIDERS = [layer_spec.with_function(_EXAONE4, _LAYERS)]
