"""Families that compute what an older one does, so that only their origin tells them apart.

Bridge records the name of the model that it imported. The name only settles a tie: a model that
the family cannot hold is still exported as another.
"""

import re

from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig

_KEY = "hf_model_id"


def _origin(cfg: TypedConfig) -> str:
    return str(cfg.raw(_KEY) or cfg.get("extra_checkpoint_metadata", Values, {}).get(_KEY))


def _imported_from(pattern: str, family: str, *classes: str) -> Provider:
    return Provider(
        classes=classes,
        recognises=lambda cfg: bool(re.search(pattern, _origin(cfg), re.IGNORECASE)),
        family=lambda a: family,
    )


PROVIDERS = [
    _imported_from(r"(?<![a-z])hy[-_]?v?3", "hy_v3", "BridgeGPTModelConfig", "GPTModelProvider"),
    _imported_from(r"glm4_moe_lite|glm-?4\.7-flash", "glm4_moe_lite", "MLAModelProvider"),
]
