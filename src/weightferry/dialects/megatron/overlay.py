"""A config that shows other values for some keys, so that a table can read a translated one."""

from collections.abc import Mapping
from typing import Any

from weightferry.mapping.typed_config import TypedConfig


class Overlay(TypedConfig):
    """Every other key is read from the original, and counts as read there."""

    def __init__(self, original: TypedConfig, values: Mapping[str, Any]) -> None:
        vars(self).update(vars(original))
        self._original = original
        self._shown = values

    def raw(self, key: str) -> Any:
        return self._shown[key] if key in self._shown else self._original.raw(key)

    def unread(self) -> list[str]:
        return [key for key in self._original.unread() if key not in self._shown]
