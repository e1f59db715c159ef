"""RoPE in a config: `rope_theta` with `rope_scaling` in transformers 4, `rope_parameters` in 5."""

from collections.abc import Callable

import msgspec

from weightferry.errors import DamagedError, show
from weightferry.mapping.rope_settings import ORIGINAL_LENGTH, read_scaling
from weightferry.mapping.settings import Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Count
from weightferry.model.rope import RopeScaling

FULL, SLIDING = "full_attention", "sliding_attention"
ScalingReader = Callable[[TypedConfig, Values, Features], RopeScaling | None]


def rope(
    default_theta: float = 10000.0,
    default_fraction: float | None = None,
    own_scaling: ScalingReader | None = None,
) -> Derived:
    """`default_fraction` is for a class that can rotate only part of each head.

    `own_scaling` is for a class that reads `rope_scaling` its own way.
    """
    scaling = own_scaling or _scaling

    def read(cfg: TypedConfig, features: Features) -> Values:
        newer = cfg.get("rope_parameters", Values, {})
        older = cfg.get("rope_scaling", Values, {})
        values = {
            "rope_theta": _agreed(cfg, "rope_theta", older, newer) or default_theta,
            "rope_scaling": scaling(cfg, older or newer, features),
        }
        both = older and newer and "rope_scaling" not in cfg.corrections.values
        if both and scaling(cfg, newer, features) != values["rope_scaling"]:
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


def stated_rope(cfg: TypedConfig) -> Values:
    """The settings of RoPE, under whichever of the two keys the config has."""
    values: Values = cfg.get("rope_scaling", Values) or cfg.get("rope_parameters", Values, {})
    return values


def of_layer_type(cfg: TypedConfig, layer_type: str) -> Values:
    """In transformers 5, `rope_parameters` can have an entry for each type of layer."""
    given = cfg.get("rope_parameters", Values, {}).get(layer_type) or {}
    values: Values = cfg.typed("rope_parameters", given, Values)
    return values


def rope_by_layer_type(theta: float, local_theta: float, local_key: str | None = None) -> Derived:
    """For a class whose sliding layers have a base of their own, and no scaling.

    The two bases are its defaults. `local_key` is the older key for the second, if there is one.
    """

    def read(cfg: TypedConfig, features: Features) -> Values:
        full, sliding = (of_layer_type(cfg, kind) for kind in (FULL, SLIDING))
        if read_scaling(cfg, sliding, features["max_position_embeddings"]):
            cfg.object_to("rope_parameters", cfg.raw("rope_parameters"))
        older = cfg.get("rope_scaling", Values, {})
        local = sliding.get("rope_theta")
        if local_key:
            local = _agreed(cfg, local_key, {local_key: local})
        return {
            "rope_theta": _agreed(cfg, "rope_theta", older, full) or theta,
            "rope_scaling": _scaling(cfg, full | older, features),
            "rope_local_base_freq": local or local_theta,
        }

    def write(a: Architecture) -> Values:
        values, local = rope().write(a), a.rope_local_base_freq or a.rope_theta
        if local_key:
            return values | {local_key: local}
        if local == a.rope_theta == local_theta:
            return values
        full = (values["rope_scaling"] or {"rope_type": "default"}) | {"rope_theta": a.rope_theta}
        sliding = {"rope_type": "default", "rope_theta": local}
        return values | {"rope_parameters": {FULL: full, SLIDING: sliding}}

    return Derived(read, write)


def multimodal_rope(plain: Derived, section: tuple[int, ...], *, interleaved: bool) -> Derived:
    """`plain` with multimodal sections. The class decides whether those are interleaved."""

    def read(cfg: TypedConfig, features: Features) -> Values:
        given = stated_rope(cfg)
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
