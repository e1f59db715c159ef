"""Megatron's position settings. `args` and the model config spell the same choices differently."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from weightferry.dialects.megatron.settings import releases
from weightferry.mapping.settings import Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Count, Positive, Size
from weightferry.model.rope import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling

STOCK_BASE = 10000
STOCK_LLAMA3_FACTOR = 8.0

_KIND = "position_embedding_type"
_POSITIONS = {
    "rope": "rope",
    "yarn": "rope",
    "mrope": "rope",
    "learned_absolute": "learned",
    "none": "none",
}
_TRUNCATE = "yarn_correction_range_round_to_int"


class YarnKeys(NamedTuple):
    factor: str
    mscale: str
    prefix: str = "yarn_"  # of the others


class RopeKeys(NamedTuple):
    linear_factor: str
    llama3: str
    yarn: YarnKeys


_LATENT_KEYS = YarnKeys("rotary_scaling_factor", "mscale", prefix="")


def positions(keys: RopeKeys) -> Derived:
    def read(cfg: TypedConfig, features: Features) -> Values:
        before_kinds = "rope" if cfg.raw("use_rotary_position_embeddings") else "learned_absolute"
        kind = cfg.get(_KIND, str, before_kinds).lower()
        if kind not in _POSITIONS:
            cfg.object_to(_KIND, kind)
        scalings = _read_scalings(cfg, keys, kind)
        if len(scalings) > 1:
            cfg.object_to("rope_scaling", [type(scaling).__name__ for scaling in scalings])
        values: Values = {
            "positions": _POSITIONS.get(kind, "rope"),
            "rope_scaling": next(iter(scalings), None),
        }
        if kind == "mrope":
            values["mrope_section"] = cfg.get("mrope_section", tuple[Count, ...])
        return values

    def write(a: Architecture) -> Values:
        values: Values = {
            _KIND: next(kind for kind in _POSITIONS if _POSITIONS[kind] == a.positions)
        }
        if a.positions == "rope" and a.mrope_section and a.has_tower:
            values |= {_KIND: "mrope", "mrope_section": list(a.mrope_section)}
        match None if a.latent_attention else a.rope_scaling:
            case LinearScaling(factor):
                values[keys.linear_factor] = int(factor) if factor.is_integer() else factor
            case Llama3Scaling(factor):
                values |= {keys.llama3: True, "rope_scaling_factor": factor}
            case YarnScaling() as yarn:
                values |= {_KIND: "yarn", _TRUNCATE: yarn.truncate, **_write_yarn(yarn, keys.yarn)}
        return values

    return Derived(read, write)


def _read_scalings(cfg: TypedConfig, keys: RopeKeys, kind: str) -> list[RopeScaling]:
    found: list[RopeScaling] = []
    if (factor := cfg.get(keys.linear_factor, Positive, 1)) != 1:
        found.append(LinearScaling(factor))
    if kind == "yarn":
        found.append(_read_yarn(cfg, keys.yarn))
    elif factor := cfg.get("scale_factor", Positive, 0):  # NeMo's and early Bridge's Llama 3.1
        found.append(
            Llama3Scaling(
                factor,
                cfg.get("low_freq_factor", float, 1.0),
                cfg.get("high_freq_factor", float, 4.0),
                cfg.get("old_context_len", int, 8192),
            )
        )
    elif cfg.raw(keys.llama3) is True or (
        keys.llama3 not in cfg.corrections.features and cfg.get(keys.llama3, bool)
    ):
        # megatron-core has a setting for the factor alone.
        factor = cfg.get("rope_scaling_factor", Positive, STOCK_LLAMA3_FACTOR)
        found.append(Llama3Scaling(factor, 1.0, 4.0, 8192))
    return found


def _read_yarn(cfg: TypedConfig, keys: YarnKeys) -> YarnScaling:
    yarn = YarnScaling(
        cfg.get(keys.factor, Positive, 1.0),
        cfg.get(f"{keys.prefix}original_max_position_embeddings", Size, 4096),
        cfg.get(f"{keys.prefix}beta_fast", float, 32.0),
        cfg.get(f"{keys.prefix}beta_slow", float, 1.0),
        cfg.get(_TRUNCATE, bool, True) or not keys.prefix,
    )
    mscale = cfg.get(keys.mscale, float, 1.0)
    return with_amplitude(yarn, mscale, cfg.get(f"{keys.mscale}_all_dim", float, 0.0))


def with_amplitude(yarn: YarnScaling, mscale: float, all_dim: float) -> YarnScaling:
    """Megatron always divides one gain by the other. transformers does so only if both are set."""
    if mscale and all_dim:
        return replace(yarn, mscale=mscale, mscale_all_dim=all_dim)
    if (mscale, all_dim) == (1, 0):
        return yarn
    amplitude = yarn.gain(mscale) / yarn.gain(all_dim)
    return replace(yarn, attention_factor=amplitude, mscale_all_dim=all_dim or None)


def _write_yarn(yarn: YarnScaling, keys: YarnKeys) -> Values:
    all_dim = yarn.mscale_all_dim or 0.0
    # Megatron's amplitude is always gain(mscale) / gain(all_dim): solve that for mscale.
    slope = yarn.gain(1.0) - 1.0
    mscale = round((yarn.amplitude * yarn.gain(all_dim) - 1.0) / slope, 12) if slope else 1.0
    return {
        keys.factor: yarn.factor,
        f"{keys.prefix}original_max_position_embeddings": yarn.original_max_position_embeddings,
        f"{keys.prefix}beta_fast": yarn.beta_fast,
        f"{keys.prefix}beta_slow": yarn.beta_slow,
        keys.mscale: mscale,
        f"{keys.mscale}_all_dim": all_dim,
    }


def latent_scaling(is_early: Callable[[TypedConfig], bool]) -> Derived:
    """`is_early` tells the settings of a release before 0.14."""

    def read(cfg: TypedConfig, features: Features) -> Values:
        yarn = _read_early_yarn(cfg) if is_early(cfg) else _read_yarn(cfg, _LATENT_KEYS)
        if cfg.get("rope_type", str, "yarn") == "yarn":
            return {"rope_scaling": yarn if yarn.factor != 1 else None}
        if yarn.gain(yarn.mscale_all_dim or 0) != 1:  # it scales the logits even without YaRN
            cfg.object_to("mscale_all_dim", yarn.mscale_all_dim)
        return {"rope_scaling": None}

    def write(a: Architecture) -> Values:
        if isinstance(a.rope_scaling, YarnScaling):
            return {"rope_type": "yarn", **_write_yarn(a.rope_scaling, _LATENT_KEYS)}
        return {"rope_type": "rope", "rotary_scaling_factor": 1.0}

    return Derived(read, write)


def _read_early_yarn(cfg: TypedConfig) -> YarnScaling:
    """It extended `max_position_embeddings`, and scaled the logits by `mscale` itself."""
    # Before Megatron had a flag for `mscale`, Pai's DeepSeek had a class with a length of its own.
    is_fixed = releases.is_pai(cfg) and not cfg.has_key("mscale")
    length = 4096 if is_fixed else cfg.get("max_position_embeddings", Size, 4096)
    yarn = replace(_read_yarn(cfg, _LATENT_KEYS), original_max_position_embeddings=length)
    mscale, all_dim = (cfg.get(key, float, 0.707) for key in ("mscale", "mscale_all_dim"))
    amplitude = yarn.gain(mscale) / yarn.gain(all_dim)
    if mscale == all_dim != 0:
        return replace(yarn, attention_factor=None, mscale=mscale, mscale_all_dim=mscale)
    return replace(yarn, attention_factor=amplitude, mscale=None, mscale_all_dim=mscale or None)
