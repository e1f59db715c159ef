"""Finds what the modules of a package declare, so that a new one needs no entry in a list."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any


def declared(package: str, name: str) -> list[Any]:
    """The items of the list `name` in each module that has one, in the order of their names."""
    found = iter_modules(import_module(package).__path__)
    modules = (import_module(f"{package}.{module.name}") for module in found)
    return [item for module in modules for item in getattr(module, name, ())]
