"""The language model of Gemma 3, and the settings that Bridge's other classes for Gemma share."""

from weightferry.dialects.common.gemma_settings import SCALED_EMBEDDING
from weightferry.dialects.megatron.bridge import post_norms
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.mapping.settings import Derived, Features, Fixed, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Count, Positive, Size
from weightferry.model.rope import LinearScaling

PACKAGE = "megatron.bridge.models.gemma"
_PATTERN = "interleaved_attn_pattern"
_FULL, _SLIDING = "full_attention", "sliding_attention"


def _read_windows(cfg: TypedConfig, features: Features) -> Values:
    """The pattern has the type of each layer, or how many of each type follow one another."""
    pattern = cfg.raw(_PATTERN)
    if isinstance(pattern, list | tuple) and pattern and isinstance(pattern[0], str):
        types = features.per_layer(_PATTERN, str) or []
        full = features.layers(lambda layer: types[layer] != _SLIDING)
    else:
        local, others = cfg.get(_PATTERN, tuple[Count, Count], (5, 1))
        full = features.layers(lambda layer: layer % max(1, local + others) >= local)
    return {"sliding_window": cfg.get("window_size", Size), "full_attention_layers": full}


def full_layers(a: Architecture) -> tuple[int, ...]:
    return a.full_attention_layers if a.sliding_window else tuple(range(a.num_hidden_layers))


def _write_windows(a: Architecture) -> Values:
    full, depth = full_layers(a), a.num_hidden_layers
    local = full[0] if full else depth
    pattern: list[int] | list[str] = [local, 1]
    if full != tuple(range(local, depth, local + 1)):
        pattern = [_FULL if layer in full else _SLIDING for layer in range(depth)]
    return {"window_size": a.sliding_window, _PATTERN: pattern}


def rope_bases(cfg: TypedConfig) -> tuple[float, float]:
    """That of the layers with a window, and that of the others."""
    local, base = cfg.get("rotary_base", tuple[Positive, Positive], (10_000.0, 1_000_000.0))
    return local, base


def _read_bases(cfg: TypedConfig, features: Features) -> Values:
    local, base = rope_bases(cfg)
    return {"rope_local_base_freq": local, "rope_theta": base}


def _write_bases(a: Architecture) -> Values:
    return {"rotary_base": [a.rope_local_base_freq or a.rope_theta, a.rope_theta]}


def _write_factor(a: Architecture) -> Values:
    linear = isinstance(a.rope_scaling, LinearScaling)
    return {"rope_scaling_factor": a.rope_scaling.factor if linear else 1.0}


def _read_factor(cfg: TypedConfig, features: Features) -> Values:
    factor = cfg.get("rope_scaling_factor", Positive, 1.0)
    return {"rope_scaling": LinearScaling(factor) if factor != 1 else None}


# These classes replace the rotary embedding, so that the common settings do not reach it.
ROPE_KEYS = (
    *("position_embedding_type", "rotary_base", "rotary_percent"),
    *("rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor"),
)
OWN_ROPE = Table(
    Switch("position_embedding_type", "rope"),
    Switch("seq_len_interpolation_factor", 1),
    Derived(writer=lambda a: {"position_embedding_type": "rope"}),
    Fixed(positions="rope"),
)
TWO_BASES = Derived(_read_bases, _write_bases)
WINDOW_KEYS = "window_size", "window_attn_skip_freq"
WINDOWS = Table(Derived(_read_windows, _write_windows), Switch("window_attn_skip_freq"))

GEMMA3_TEXT = Provider(
    classes=[f"{PACKAGE}.gemma3_provider.Gemma3ModelProvider"],
    chosen_for=lambda a: (
        a.pre_norms and a.post_norms and a.qk_norm and not (a.value_norm or a.num_experts)
    ),
    family=lambda a: "gemma3_text",
    own_keys=(*ROPE_KEYS, *WINDOW_KEYS),
    settings=[
        *(SCALED_EMBEDDING, OWN_ROPE, TWO_BASES, WINDOWS, post_norms.SETTINGS),
        Derived(_read_factor, _write_factor),
    ],
    layer_specs=["gemma3_layer_spec"],
    after_loading=post_norms.correct_epsilon,
    warnings=post_norms.warnings,
)

PROVIDERS = [GEMMA3_TEXT]
