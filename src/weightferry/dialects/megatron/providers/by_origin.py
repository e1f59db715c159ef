"""Families that compute what an older one does, so that only their origin tells them apart.

Bridge records the name of the model that it imported. The name only settles a tie: a model that
the family cannot hold is still exported as another.
"""

import re

from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.dialects.megatron.settings.model_config import imported_from


def _by_origin(pattern: str, family: str, *classes: str) -> Provider:
    return Provider(
        classes=classes,
        recognises=lambda cfg: bool(re.search(pattern, imported_from(cfg), re.IGNORECASE)),
        family=lambda a: family,
    )


PROVIDERS = [
    _by_origin(r"(?<![a-z])hy[-_]?v?3", "hy_v3", "BridgeGPTModelConfig", "GPTModelProvider"),
    _by_origin(r"glm4_moe_lite|glm-?4\.7-flash", "glm4_moe_lite", "MLAModelProvider"),
]
