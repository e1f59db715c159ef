"""The RoPE that Megatron's classes compute, where that is not the one their settings describe."""

from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.dialects.megatron.settings import forks
from weightferry.errors import show
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.rope import Llama3Scaling, YarnScaling

_SCALING, _FRACTION = "rope_scaling", "partial_rotary_factor"


def obstacle(a: Architecture, provider: Provider | None) -> str | None:
    """Why this class cannot apply the model's RoPE scaling."""
    if not _has_plain_scaling(a):
        return None
    is_hybrid = _is_hybrid(a, provider)
    if _is_ignored(a, provider, is_hybrid=is_hybrid):
        return "Megatron's class for this model does not apply that kind"
    if not isinstance(a.rope_scaling, YarnScaling):
        return None
    if a.rope_local_base_freq and a.sliding_window:
        return "Megatron applies YaRN to all layers, not only to those without a window"
    if a.partial_rotary_factor != 1:
        return "Megatron's YaRN rotates the whole of each head, where the model rotates a part"
    if is_hybrid and a.num_nextn_predict_layers:
        return "Megatron's hybrid model takes no YaRN together with prediction layers"
    return None


def nearest(a: Architecture, provider: Provider | None) -> Architecture:
    """It goes without a scaling that has an obstacle, and so stays right on short text."""
    if obstacle(a, provider):
        a = a.replace(rope_scaling=None)
    is_yarn = _has_plain_scaling(a) and isinstance(a.rope_scaling, YarnScaling)
    # Neither has frequencies for neighbouring rows. An edit of the weights makes up for that.
    if is_yarn or (_is_hybrid(a, provider) and not a.latent_attention):
        return a.replace(rope_interleaved=False)
    return a


def as_computed(
    a: Architecture, cfg: TypedConfig, provider: Provider | None, *, has_pattern: bool
) -> Architecture:
    """The architecture of a run with these settings. A fork's own scaling is applied in full."""
    if not _has_plain_scaling(a) or forks.has_own_scaling(cfg):
        return a
    kind, corrected = cfg.raw("position_embedding_type"), cfg.corrections.features
    is_ignored = _is_ignored(a, provider, is_hybrid=has_pattern) or (
        kind == "mrope" and isinstance(a.rope_scaling, Llama3Scaling)
    )
    if is_ignored and _SCALING not in corrected:
        cfg.findings.warn(
            f"{cfg.where} has the RoPE scaling {show(a.rope_scaling)}, which Megatron's class for "
            f"this model does not apply. The output has none either. If your code applied it, "
            f"give it with --set {_SCALING}=VALUE."
        )
        return a.replace(rope_scaling=None)
    if kind == "yarn" and a.partial_rotary_factor != 1 and _FRACTION not in corrected:
        cfg.findings.warn(
            "Megatron's YaRN ignores rotary_percent and rotates the whole of each head, so the "
            f"output does too. If your code applied it, pass --set {_FRACTION}="
            f"{a.partial_rotary_factor:g}."
        )
        return a.replace(partial_rotary_factor=1.0)
    return a


def _has_plain_scaling(a: Architecture) -> bool:
    """Latent and compressed attention make their own rotations."""
    is_plain = a.positions == "rope" and not (a.latent_attention or a.compressed_attention)
    return is_plain and a.rope_scaling is not None


def _is_hybrid(a: Architecture, provider: Provider | None) -> bool:
    return a.has_single_blocks or bool(provider and provider.doubles_layers)


def _is_ignored(a: Architecture, provider: Provider | None, *, is_hybrid: bool) -> bool:
    lacking = provider.lacks_scalings if provider else ()
    return isinstance(a.rope_scaling, (*lacking, Llama3Scaling) if is_hybrid else lacking)
