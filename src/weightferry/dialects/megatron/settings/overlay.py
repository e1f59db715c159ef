"""A config that shows other values for some keys, so that a table can read a translated one."""

from collections.abc import Mapping
from typing import Any

from weightferry.mapping.typed_config import TypedConfig


class Overlay(TypedConfig):
    """Every other key has the value of the original. Each counts as read there too."""

    def __init__(self, original: TypedConfig, values: Mapping[str, Any]) -> None:
        vars(self).update(vars(original))
        self._original = original
        self._shown = values

    def raw(self, key: str) -> Any:
        stored = self._original.raw(key)
        return self._shown.get(key, stored)
