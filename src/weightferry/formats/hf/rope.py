"""RoPE in a config: `rope_theta` with `rope_scaling` in transformers 4, `rope_parameters` in 5."""

import msgspec

from weightferry.errors import DamagedError
from weightferry.model import Architecture
from weightferry.model.rope import RopeScaling
from weightferry.model.rope_settings import ORIGINAL_LENGTH, read_scaling
from weightferry.model.settings import Derived, Features, Values
from weightferry.model.stated import Stated, show


def rope(default_theta: float = 10000.0, default_fraction: float | None = None) -> Derived:
    """`default_fraction` is for a class that can rotate only part of each head."""

    def read(stated: Stated, features: Features) -> Values:
        newer = stated.get("rope_parameters", Values, {})
        older = stated.get("rope_scaling", Values, {})
        values = {
            "rope_theta": _agreed(stated, "rope_theta", older, newer) or default_theta,
            "rope_scaling": _scaling(stated, older or newer, features),
        }
        both = older and newer and "rope_scaling" not in stated.corrections.values
        if both and _scaling(stated, newer, features) != values["rope_scaling"]:
            raise _ambiguous(stated, "rope_scaling", older, newer)
        fraction = _agreed(stated, "partial_rotary_factor", older, newer)
        if default_fraction:
            values["partial_rotary_factor"] = fraction or default_fraction
        elif fraction not in (None, 1):
            stated.object_to("partial_rotary_factor", fraction)
        return values

    def write(a: Architecture) -> Values:
        # The older spelling, which both generations read.
        values = {"rope_theta": a.rope_theta, "rope_scaling": msgspec.to_builtins(a.rope_scaling)}
        if default_fraction:
            values["partial_rotary_factor"] = a.partial_rotary_factor
        return values

    return Derived(read, write)


def _agreed(stated: Stated, key: str, *nested: Values) -> float | None:
    """A number that may stand at the top or inside. The generations differ on which wins."""
    found = [stated.raw(key), *(values.get(key) for values in nested)]
    numbers: list[float] = [stated.typed(key, v, float) for v in found if v is not None]
    if len(set(numbers)) > 1 and key not in stated.corrections.features:
        raise _ambiguous(stated, key, *numbers[:2])
    return next(iter(numbers), None)


def _ambiguous(stated: Stated, key: str, *values: object) -> DamagedError:
    return DamagedError(
        stated.where,
        f"{key} and rope_parameters disagree ({' and '.join(map(show, values))}), "
        "so transformers 4 and 5 would build different models",
        stated.way_out(f"Remove one, or pass --set {key}=VALUE."),
    )


def _scaling(stated: Stated, given: Values, features: Features) -> RopeScaling | None:
    length = stated.raw(ORIGINAL_LENGTH) or given.get(ORIGINAL_LENGTH)
    return read_scaling(stated, given, length or features["max_position_embeddings"])
