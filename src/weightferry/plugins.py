"""Finds what the modules of a package declare, so that a new one needs no entry in a list."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import Any


def declared(package: str, name: str) -> list[Any]:
    """The items of the list `name` in each module that has one, in the order of their names."""
    return [item for module in _modules_of(package) for item in getattr(module, name, ())]


@cache
def _modules_of(package: str) -> list[ModuleType]:
    found = iter_modules(import_module(package).__path__)
    return [import_module(f"{package}.{module.name}") for module in found]
