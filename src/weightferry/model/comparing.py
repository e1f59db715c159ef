"""Which differences between two architectures make two models compute different things."""

from typing import Any

from msgspec.structs import asdict, replace

from weightferry.model.architecture import DEFAULTS, FEATURES, SCALES, Architecture
from weightferry.model.rope import YarnScaling

_ROPE = (
    "rope_theta",
    "rope_scaling",
    "partial_rotary_factor",
    "rope_interleaved",
    "layers_without_rope",
)
# These two follow the order of the fields of `Architecture`.
_EXPERTS = FEATURES[FEATURES.index("num_experts") :]
_LATENT = FEATURES[FEATURES.index("latent_attention") : FEATURES.index("positions")]
# Where the first differs, the others do too, and say nothing more.
_DETAILS = {
    "num_experts": (*_EXPERTS[1:], "intermediate_size"),
    "dense_layers": ("intermediate_size",),
    "latent_attention": _LATENT[1:],
}


def without_details(names: list[str]) -> list[str]:
    details = {detail for name in names for detail in _DETAILS.get(name, ())}
    return [name for name in names if name not in details]


def differences(first: Architecture, second: Architecture) -> list[str]:
    return [name for name in FEATURES if getattr(first, name) != getattr(second, name)]


def real_differences(first: Architecture, second: Architecture) -> list[str]:
    """Those that show within the length that both declare."""
    length = min(first.max_position_embeddings, second.max_position_embeddings)
    return _unlike(first, length, second, length)


def differences_in_use(first: Architecture, second: Architecture) -> list[str]:
    """Also a window or chunk that acts within one's length, and that the shorter one lacks."""
    ours, theirs = first.max_position_embeddings, second.max_position_embeddings
    at_longest = _unlike(first, max(ours, theirs), second, max(ours, theirs))
    return [name for name in _unlike(first, ours, second, theirs) if name in at_longest]


def _unlike(
    first: Architecture, our_length: int, second: Architecture, their_length: int
) -> list[str]:
    ours, theirs = _in_effect(first, our_length), _in_effect(second, their_length)
    if first.attention_scale is second.attention_scale is None:  # `head_dim` says it all
        theirs["attention_scale"] = ours["attention_scale"]
    return [name for name in FEATURES if ours[name] != theirs[name]]


def _in_effect(a: Architecture, length: int) -> dict[str, Any]:
    """The features in one spelling, with those that have no effect at their defaults."""
    idle = []
    if a.positions == "rope":
        idle.append("max_position_embeddings")
    else:
        idle += _ROPE
    layers = range(a.num_hidden_layers)
    if (a.sliding_window or length) >= length or len(a.full_attention_layers) == len(layers):
        idle += "sliding_window", "full_attention_layers"
    if (a.attention_chunk_size or length) >= length:
        idle.append("attention_chunk_size")
    if (a.attn_temperature_floor or length + 1) > length or not a.layers_without_rope:
        idle += "attn_temperature_floor", "attn_temperature_scale"
    if a.topk_group >= a.n_group:
        idle += "n_group", "topk_group", "experts_scored_per_group"
    if not any(map(a.has_experts, layers)):
        idle += _EXPERTS
    elif not a.dense_layers:
        idle.append("intermediate_size")
    if not a.shared_expert_intermediate_size:
        idle.append("shared_expert_gate")

    values = asdict(a) | {name: DEFAULTS.get(name) for name in idle}
    values |= {name: _rounded(a.scale(name)) for name in SCALES}
    if (scaling := values["rope_scaling"]) and isinstance(scaling, YarnScaling):
        amplitude = _rounded(scaling.amplitude)
        all_dim = scaling.mscale_all_dim if a.latent_attention else None
        values["rope_scaling"] = replace(
            scaling, attention_factor=amplitude, mscale=None, mscale_all_dim=all_dim or None
        )
    elif scaling and scaling.factor == 1:
        values["rope_scaling"] = None
    return values


def _rounded(number: float) -> float:
    """Two formulas for one number differ in the last digits of a double."""
    return float(f"{number:.9g}")
