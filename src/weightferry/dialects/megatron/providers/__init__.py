"""A module here lists classes of Megatron-Bridge as `PROVIDERS`, and is found by itself."""

from functools import cache

from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.dialects.megatron.settings import rope_limits
from weightferry.dialects.megatron.settings.model_config import name_of
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.plugins import declared


@cache
def every() -> list[Provider]:
    """Those with a tower come first, since the class of their language model would fit too."""
    return sorted(declared(__name__, "PROVIDERS"), key=lambda provider: not provider.tower)


def named_in(cfg: TypedConfig) -> Provider | None:
    """None stands for the plain classes."""
    name = name_of(cfg.raw("_target_"))
    named = (provider for provider in every() if name in map(name_of, provider.classes))
    return next((provider for provider in named if provider.recognises(cfg)), None)


def chosen_for(a: Architecture) -> Provider | None:
    possible = (provider for provider in every() if a.has_tower or not provider.tower)
    return next((provider for provider in possible if provider.chosen_for(a)), None)


def for_torch_dist(model: Model) -> Provider | None:
    a = model.architecture
    preferred = (each for each in every() if not each.tower and each.preferred_for(model))
    able = (each for each in preferred if rope_limits.nearest(a, each) == a)
    return chosen_for(a) or next(able, None)
