"""Where Megatron's scripts record one model and compute another.

A fork or a patched script may have computed what it recorded, and a checkpoint does not say which
script wrote it. So the user must choose.
"""

from collections.abc import Iterator

from weightferry.dialects.megatron.settings import forks, releases
from weightferry.dialects.megatron.settings.rope import STOCK_BASE, STOCK_LLAMA3_FACTOR
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.rope import LinearScaling, Llama3Scaling

_LINEAR = "rotary_seq_len_interpolation_factor"


def require_one_reading(a: Architecture, args: TypedConfig, *, legacy_model: bool) -> None:
    if a.positions != "rope" or not releases.is_from_training(args):
        return
    doubts = _of_legacy_model(a, args) if legacy_model else _of_core_model(a, args)
    for problem, ignored, applied in doubts:
        args.findings.refusals.append(
            f"{args.where}: {problem}. If the run ignored it too, pass --set {ignored}. "
            f"If its code applied it, pass --set {applied}."
        )


def _of_legacy_model(a: Architecture, args: TypedConfig) -> Iterator[tuple[str, str, str]]:
    """Each doubt, and the `--set` for each of its two readings."""
    applies_base = (
        any(key in args for key in forks.BASE_KEYS)
        or releases.is_mindspeed(args)
        or args.raw("use_llama2_rotary_position_embeddings")
    )
    if a.rope_theta != STOCK_BASE and not applies_base and not _chosen(args, "rotary_base"):
        yield (
            f"rotary_base is {a.rope_theta:.15g}, but upstream's legacy model computes with "
            f"{STOCK_BASE} whatever it records",
            f"rope_theta={STOCK_BASE}",
            f"rope_theta={a.rope_theta:.15g}",
        )
    if _has_stock_llama3(a, args) and not _chosen(args, "rope_scaling", "use_rope_scaling"):
        yield (
            "use_rope_scaling is set, but upstream's legacy model computes without it",
            "rope_scaling=null",
            "use_rope_scaling=true",
        )


def _of_core_model(a: Architecture, args: TypedConfig) -> Iterator[tuple[str, str, str]]:
    if (scaling := a.rope_scaling) is None or _chosen(args, "rope_scaling"):
        return
    factor, is_slime = f"{scaling.factor:.15g}", releases.is_slime(args)
    passes_factor = (releases.since_0_21(args) and not is_slime) or releases.is_ms_swift(args)
    if (
        _has_stock_llama3(a, args)
        and scaling.factor != STOCK_LLAMA3_FACTOR
        and not (passes_factor or _chosen(args, "rope_scaling_factor"))
    ):
        yield (
            f"rope_scaling_factor is {factor}, but slime and the stock pretrain_gpt.py of Megatron "
            f"0.11 to 0.19 compute with {STOCK_LLAMA3_FACTOR:g} whatever they record",
            f"rope_scaling_factor={STOCK_LLAMA3_FACTOR:g}",
            f"rope_scaling_factor={factor}",
        )
    passes_linear = (releases.since_0_19(args) and not is_slime) or releases.is_ms_swift(args)
    if (
        isinstance(scaling, LinearScaling)
        and args.raw(_LINEAR) == scaling.factor
        and not (passes_linear or _chosen(args, _LINEAR) or forks.has_own_scaling(args))
    ):
        yield (
            f"{_LINEAR} is {factor}, but slime and the stock pretrain_gpt.py up to Megatron 0.18 "
            "compute without it",
            "rope_scaling=null",
            f"{_LINEAR}={factor}",
        )


def _has_stock_llama3(a: Architecture, args: TypedConfig) -> bool:
    is_llama3 = isinstance(a.rope_scaling, Llama3Scaling)
    return is_llama3 and bool(args.raw("use_rope_scaling")) and not forks.has_own_scaling(args)


def _chosen(args: TypedConfig, *keys: str) -> bool:
    return any(key in args.corrections.values for key in keys)


def warnings(a: Architecture) -> Iterator[str]:
    """Where what Megatron computed is not quite the model that the run started from."""
    if a.router_scales_input and a.layers_without_rope and not a.plain_attention_length:
        yield (
            "Megatron runs Llama 4 without its attention chunks and temperature, which take "
            "effect from about position 8192. The output lacks them too, unless weightferry.json "
            "or --base has them."
        )
