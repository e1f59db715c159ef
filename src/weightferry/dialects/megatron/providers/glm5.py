"""GLM-5. DeepSeek-V3.2 has no class in Bridge, but GLM-5's builds it from other settings."""

from dataclasses import replace

from weightferry.dialects.megatron.bridge.provider import Nesting, Provider
from weightferry.dialects.megatron.settings.common import VARIANT

_MODULE = "megatron.bridge.models.glm_moe_dsa.glm5_config."
LATENT_CONFIG = "megatron.bridge.models.transformer_config.MLATransformerConfig"

GLM5 = Provider(
    classes=[_MODULE + "GLM5ModelConfig", "GLM5ModelProvider"],
    preferred_for=lambda model: model.architecture.indexed_attention,
    family=lambda a: "glm_moe_dsa" if a.index_rope_interleaved else "deepseek_v32",
    nesting=Nesting(_MODULE + "GLM5ModelBuilder", LATENT_CONFIG),
    mixer_letter=lambda a, layer: "D",
)

# Bridge 0.6 builds the same model from its plain class, and does not double the layers.
_PLAIN = replace(
    GLM5,
    classes=["MLAModelProvider"],
    preferred_for=lambda model: False,
    recognises=lambda cfg: cfg.raw(VARIANT) == "dsa",
)

PROVIDERS = [GLM5, _PLAIN]
