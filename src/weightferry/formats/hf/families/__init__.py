"""A module here declares one family or a few close ones, as `FAMILIES`. Nothing else lists them."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from weightferry.formats.hf.family import Family


@cache
def by_model_type() -> dict[str, Family]:
    """Llama first, and the rest by name: of the families that fit equally, the first is chosen."""
    names = sorted(
        (found.name for found in iter_modules(__path__)), key=lambda n: (n != "llama", n)
    )
    modules = (import_module(f"{__name__}.{name}") for name in names)
    return {family.model_type: family for module in modules for family in module.FAMILIES}
