"""EXAONE 4: a plain class, with layers that have their norms after each branch and none before."""

from weightferry.dialects.megatron.bridge import post_norms
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.dialects.megatron.settings.model_config import name_of, named
from weightferry.mapping.settings import Fixed

_LAYERS = "megatron.bridge.models.exaone.exaone4.exaone4_provider.exaone4_layer_spec"

PROVIDERS = [
    Provider(
        classes=["megatron.bridge.models.gpt_provider.GPTModelProvider", "BridgeGPTModelConfig"],
        chosen_for=lambda a: (
            a.post_norms and not (a.pre_norms or a.qk_norm_across_heads or a.num_experts)
        ),
        recognises=lambda cfg: name_of(cfg.raw("transformer_layer_spec")) == name_of(_LAYERS),
        family=lambda a: "exaone4",
        settings=[post_norms.SETTINGS, Fixed(pre_norms=False)],
        layer_specs=[name_of(_LAYERS)],
        more_config=lambda model: {"transformer_layer_spec": named(_LAYERS)},
        after_loading=post_norms.correct_epsilon,
        notes=post_norms.notes,
    )
]
