"""Reads RoPE scaling in transformers' spelling, which some trainers have taken over."""

from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.rope import RopeScaling

ORIGINAL_LENGTH = "original_max_position_embeddings"


def read_scaling(cfg: TypedConfig, given: Values, original_length: object) -> RopeScaling | None:
    """`given` is the value of `rope_scaling`. A kind that we cannot carry stops the run."""
    values = {key: value for key, value in given.items() if value is not None}
    kind = str(values.get("rope_type", values.get("type", "default"))).lower()
    # Qwen2-VL's releases call the unscaled kind "mrope".
    if kind in ("default", "mrope") or "rope_scaling" in cfg.corrections.features:
        return None
    if kind not in ("linear", "llama3", "yarn"):
        cfg.object_to("rope_scaling", given)
        return None
    values |= {"rope_type": kind, ORIGINAL_LENGTH: original_length}
    scaling: RopeScaling = cfg.typed("rope_scaling", values, RopeScaling)
    return scaling
