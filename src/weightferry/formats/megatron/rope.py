"""Megatron's position settings. `args` and the model config spell the same choices differently."""

from typing import NamedTuple

from msgspec.structs import replace

from weightferry.model import Architecture
from weightferry.model.architecture import Positive, Size
from weightferry.model.rope import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling
from weightferry.model.settings import Derived, Features, Values
from weightferry.model.stated import Stated

_KIND = "position_embedding_type"


class RopeKeys(NamedTuple):
    linear_factor: str
    llama3: str
    yarn_factor: str
    yarn_mscale: str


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
        match a.rope_scaling:
            case LinearScaling(factor):
                values[keys.linear_factor] = int(factor) if factor.is_integer() else factor
            case Llama3Scaling(factor):
                values |= {keys.llama3: True, "rope_scaling_factor": factor}
            case YarnScaling() as yarn:
                values |= {_KIND: "yarn", **_write_yarn(yarn, keys)}
        return values

    return Derived(read, write)


def _read_scalings(stated: Stated, keys: RopeKeys, kind: str) -> list[RopeScaling]:
    found: list[RopeScaling] = []
    if (factor := stated.get(keys.linear_factor, Positive, 1)) != 1:
        found.append(LinearScaling(factor))
    if kind == "yarn":
        found.append(_read_yarn(stated, keys))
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
        found.append(
            Llama3Scaling(stated.get("rope_scaling_factor", Positive, 8.0), 1.0, 4.0, 8192)
        )
    return found


def _read_yarn(stated: Stated, keys: RopeKeys) -> YarnScaling:
    yarn = YarnScaling(
        stated.get(keys.yarn_factor, Positive, 1.0),
        stated.get("yarn_original_max_position_embeddings", Size, 4096),
        stated.get("yarn_beta_fast", float, 32.0),
        stated.get("yarn_beta_slow", float, 1.0),
        stated.get("yarn_correction_range_round_to_int", bool, True),
    )
    mscale = stated.get(keys.yarn_mscale, float, 1.0)
    all_dim = stated.get(f"{keys.yarn_mscale}_all_dim", float, 0.0)
    if mscale and all_dim:
        return replace(yarn, mscale=mscale, mscale_all_dim=all_dim)
    if (mscale, all_dim) == (1, 0):
        return yarn
    amplitude = yarn.gain(mscale) / yarn.gain(all_dim)
    return replace(yarn, attention_factor=amplitude, mscale_all_dim=all_dim or None)


def _write_yarn(yarn: YarnScaling, keys: RopeKeys) -> Values:
    all_dim = yarn.mscale_all_dim or 0.0
    # Megatron's amplitude is always gain(mscale) / gain(all_dim): solve that for mscale.
    slope = yarn.gain(1.0) - 1.0
    mscale = round((yarn.amplitude * yarn.gain(all_dim) - 1.0) / slope, 12) if slope else 1.0
    return {
        keys.yarn_factor: yarn.factor,
        "yarn_original_max_position_embeddings": yarn.original_max_position_embeddings,
        "yarn_beta_fast": yarn.beta_fast,
        "yarn_beta_slow": yarn.beta_slow,
        "yarn_correction_range_round_to_int": yarn.truncate,
        keys.yarn_mscale: mscale,
        f"{keys.yarn_mscale}_all_dim": all_dim,
    }
