"""Megatron's position settings. `args` and the model config spell the same choices differently."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from weightferry.model import Architecture
from weightferry.model.architecture import Positive, Size
from weightferry.model.rope import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling
from weightferry.model.settings import Derived, Features, Values
from weightferry.model.stated import Stated

STOCK_BASE = 10000
STOCK_LLAMA3_FACTOR = 8.0

_KIND = "position_embedding_type"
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
    def read(stated: Stated, features: Features) -> Values:
        before_kinds = (
            "rope" if stated.raw("use_rotary_position_embeddings") else "learned_absolute"
        )
        kind = stated.get(_KIND, str, before_kinds).lower()
        if kind not in ("rope", "yarn", "learned_absolute"):
            stated.object_to(_KIND, kind)
        scalings = _read_scalings(stated, keys, kind)
        if len(scalings) > 1:
            stated.object_to("rope_scaling", [type(scaling).__name__ for scaling in scalings])
        return {
            "positions": "learned" if kind == "learned_absolute" else "rope",
            "rope_scaling": next(iter(scalings), None),
        }

    def write(a: Architecture) -> Values:
        values: Values = {_KIND: "rope" if a.positions == "rope" else "learned_absolute"}
        match None if a.latent_attention else a.rope_scaling:
            case LinearScaling(factor):
                values[keys.linear_factor] = int(factor) if factor.is_integer() else factor
            case Llama3Scaling(factor):
                values |= {keys.llama3: True, "rope_scaling_factor": factor}
            case YarnScaling() as yarn:
                values |= {_KIND: "yarn", _TRUNCATE: yarn.truncate, **_write_yarn(yarn, keys.yarn)}
        return values

    return Derived(read, write)


def _read_scalings(stated: Stated, keys: RopeKeys, kind: str) -> list[RopeScaling]:
    found: list[RopeScaling] = []
    if (factor := stated.get(keys.linear_factor, Positive, 1)) != 1:
        found.append(LinearScaling(factor))
    if kind == "yarn":
        found.append(_read_yarn(stated, keys.yarn))
    elif factor := stated.get("scale_factor", Positive, 0):  # NeMo's and early Bridge's Llama 3.1
        found.append(
            Llama3Scaling(
                factor,
                stated.get("low_freq_factor", float, 1.0),
                stated.get("high_freq_factor", float, 4.0),
                stated.get("old_context_len", int, 8192),
            )
        )
    elif stated.raw(keys.llama3) is True or (
        keys.llama3 not in stated.corrections.features and stated.get(keys.llama3, bool)
    ):
        # megatron-core has a setting for the factor alone.
        factor = stated.get("rope_scaling_factor", Positive, STOCK_LLAMA3_FACTOR)
        found.append(Llama3Scaling(factor, 1.0, 4.0, 8192))
    return found


def _read_yarn(stated: Stated, keys: YarnKeys) -> YarnScaling:
    yarn = YarnScaling(
        stated.get(keys.factor, Positive, 1.0),
        stated.get(f"{keys.prefix}original_max_position_embeddings", Size, 4096),
        stated.get(f"{keys.prefix}beta_fast", float, 32.0),
        stated.get(f"{keys.prefix}beta_slow", float, 1.0),
        stated.get(_TRUNCATE, bool, True) or not keys.prefix,
    )
    mscale = stated.get(keys.mscale, float, 1.0)
    return with_amplitude(yarn, mscale, stated.get(f"{keys.mscale}_all_dim", float, 0.0))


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


def latent_scaling(is_early: Callable[[Stated], bool]) -> Derived:
    """`is_early` tells the settings of a release before 0.14."""

    def read(stated: Stated, features: Features) -> Values:
        yarn = _read_early_yarn(stated) if is_early(stated) else _read_yarn(stated, _LATENT_KEYS)
        if stated.get("rope_type", str, "yarn") == "yarn":
            return {"rope_scaling": yarn if yarn.factor != 1 else None}
        if yarn.gain(yarn.mscale_all_dim or 0) != 1:  # it scales the logits even without YaRN
            stated.object_to("mscale_all_dim", yarn.mscale_all_dim)
        return {"rope_scaling": None}

    def write(a: Architecture) -> Values:
        if isinstance(a.rope_scaling, YarnScaling):
            return {"rope_type": "yarn", **_write_yarn(a.rope_scaling, _LATENT_KEYS)}
        return {"rope_type": "rope", "rotary_scaling_factor": 1.0}

    return Derived(read, write)


def _read_early_yarn(stated: Stated) -> YarnScaling:
    """It extended `max_position_embeddings`, and scaled the logits by `mscale` itself."""
    length = stated.get("max_position_embeddings", Size, 4096)
    yarn = replace(_read_yarn(stated, _LATENT_KEYS), original_max_position_embeddings=length)
    mscale, all_dim = (stated.get(key, float, 0.707) for key in ("mscale", "mscale_all_dim"))
    amplitude = yarn.gain(mscale) / yarn.gain(all_dim)
    if mscale == all_dim != 0:
        return replace(yarn, attention_factor=None, mscale=mscale, mscale_all_dim=mscale)
    return replace(yarn, attention_factor=amplitude, mscale=None, mscale_all_dim=mscale or None)
