"""RoPE in a config: `rope_theta` with `rope_scaling` in transformers 4, `rope_parameters` in 5."""

import msgspec

from weightferry.errors import DamagedError, show
from weightferry.mapping.rope_settings import ORIGINAL_LENGTH, read_scaling
from weightferry.mapping.settings import Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Count
from weightferry.model.rope import RopeScaling


def rope(default_theta: float = 10000.0, default_fraction: float | None = None) -> Derived:
    """`default_fraction` is for a class that can rotate only part of each head."""

    def read(cfg: TypedConfig, features: Features) -> Values:
        newer = cfg.get("rope_parameters", Values, {})
        older = cfg.get("rope_scaling", Values, {})
        values = {
            "rope_theta": _agreed(cfg, "rope_theta", older, newer) or default_theta,
            "rope_scaling": _scaling(cfg, older or newer, features),
        }
        both = older and newer and "rope_scaling" not in cfg.corrections.values
        if both and _scaling(cfg, newer, features) != values["rope_scaling"]:
            raise _ambiguous(cfg, "rope_scaling", older, newer)
        fraction = _agreed(cfg, "partial_rotary_factor", older, newer)
        if default_fraction:
            values["partial_rotary_factor"] = fraction or default_fraction
        elif fraction not in (None, 1):
            cfg.object_to("partial_rotary_factor", fraction)
        return values

    def write(a: Architecture) -> Values:
        # The older spelling, which both generations read.
        values = {"rope_theta": a.rope_theta, "rope_scaling": msgspec.to_builtins(a.rope_scaling)}
        if default_fraction:
            values["partial_rotary_factor"] = a.partial_rotary_factor
        return values

    return Derived(read, write)


def multimodal_rope(plain: Derived, section: tuple[int, ...], *, interleaved: bool) -> Derived:
    """`plain` with multimodal sections. The class decides whether those are interleaved."""

    def read(cfg: TypedConfig, features: Features) -> Values:
        given = cfg.get("rope_scaling", Values) or cfg.get("rope_parameters", Values, {})
        stated = cfg.typed(
            "mrope_section", given.get("mrope_section") or section, tuple[Count, ...]
        )
        return {
            **plain.read(cfg, features),
            "mrope_section": stated,
            "mrope_interleaved": interleaved,
        }

    def write(a: Architecture) -> Values:
        values = plain.write(a)
        scaling = values["rope_scaling"] or {"rope_type": "default"}
        scaling["mrope_section"] = list(a.mrope_section or section)
        if interleaved:
            scaling["mrope_interleaved"] = True
        return values | {"rope_scaling": scaling}

    return Derived(read, write)


def _agreed(cfg: TypedConfig, key: str, *nested: Values) -> float | None:
    """A number that may stand at the top or inside. The generations differ on which wins."""
    found = [cfg.raw(key), *(values.get(key) for values in nested)]
    numbers: list[float] = [cfg.typed(key, v, float) for v in found if v is not None]
    if len(set(numbers)) > 1 and key not in cfg.corrections.features:
        raise _ambiguous(cfg, key, *numbers[:2])
    return next(iter(numbers), None)


def _ambiguous(cfg: TypedConfig, key: str, *values: object) -> DamagedError:
    return DamagedError(
        cfg.where,
        f"{key} and rope_parameters disagree ({' and '.join(map(show, values))}), "
        "so transformers 4 and 5 would build different models",
        cfg.way_out(f"Remove one, or pass --set {key}=VALUE."),
    )


def _scaling(cfg: TypedConfig, given: Values, features: Features) -> RopeScaling | None:
    length = cfg.raw(ORIGINAL_LENGTH) or given.get(ORIGINAL_LENGTH)
    return read_scaling(cfg, given, length or features["max_position_embeddings"])
