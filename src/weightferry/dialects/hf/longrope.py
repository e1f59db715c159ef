"""LongRoPE, as the configs of Phi-3 and Phi-4 spell it."""

from weightferry.dialects.hf.rope import rope
from weightferry.mapping.rope_settings import ORIGINAL_LENGTH, read_scaling
from weightferry.mapping.settings import Derived, Features, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size
from weightferry.model.rope import LongRopeScaling, RopeScaling


def _read_scaling(cfg: TypedConfig, given: Values, features: Features) -> RopeScaling | None:
    """The first releases call LongRoPE "su" or "yarn". A length outside it overrides one inside."""
    length = cfg.get(ORIGINAL_LENGTH, Size, 4096)
    if str(given.get("rope_type", given.get("type"))).lower() not in ("longrope", "su", "yarn"):
        return read_scaling(cfg, given, length)
    factor = given.get("factor") or features["max_position_embeddings"] / length
    values = given | {"rope_type": "longrope", "factor": factor, ORIGINAL_LENGTH: length}
    scaling: LongRopeScaling = cfg.typed("rope_scaling", values, LongRopeScaling)
    return scaling


def _write_scaling(a: Architecture) -> Values:
    """transformers 4 takes only three keys, so the others are left out where they are implied."""
    if not isinstance(scaling := a.rope_scaling, LongRopeScaling):
        return {}
    length = scaling.original_max_position_embeddings
    values: Values = {"type": "longrope"}
    values |= {"short_factor": list(scaling.short_factor), "long_factor": list(scaling.long_factor)}
    if scaling.factor != a.max_position_embeddings / length:
        values["factor"] = scaling.factor
    if scaling.attention_factor is not None:
        values["attention_factor"] = scaling.attention_factor
    return {"rope_scaling": values, ORIGINAL_LENGTH: length}


LONG_ROPE = Table(
    rope(default_fraction=1.0, own_scaling=_read_scaling), Derived(writer=_write_scaling)
)
