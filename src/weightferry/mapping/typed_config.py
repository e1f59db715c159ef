"""A source's config as it is stored, with the user's corrections, read with types."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar, overload

import msgspec

from weightferry.errors import DamagedError, show
from weightferry.findings import Findings
from weightferry.model.architecture import TYPES

T = TypeVar("T")

_OTHER_NAMES = {"rms_norm_eps": "norm_eps", "num_local_experts": "num_experts"}


class Corrections:
    """The pairs of `--set`. A key names a feature, or a setting in the source's own spelling."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self.apply = values is not None  # false for a base or an adapter, which `--set` skips
        self.values = dict(values or {})
        self.features: dict[str, Any] = {}
        self.known: set[str] = set()  # grows as the source's table is read
        for key, value in self.values.items():
            name = _OTHER_NAMES.get(key, key)
            # A value that no feature takes may still be the source's spelling of one.
            with suppress(KeyError, msgspec.ValidationError, UnicodeError):
                self.features[name] = msgspec.convert(value, TYPES[name], strict=False)
                self.known.add(key)

    def unknown(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if key not in self.known}


class TypedConfig:
    """Gives the values of a stored config by key, each checked against the type that is asked for.

    A value from `--set` takes the place of the stored one. `where` names the config in messages.
    """

    def __init__(
        self,
        values: Mapping[str, Any],
        where: object,
        findings: Findings | None = None,
        corrections: Corrections | None = None,
    ) -> None:
        self.where = where
        self.findings = findings or Findings()
        self.corrections = corrections or Corrections()
        self._values = {**values, **self.corrections.values}
        self._unread = dict.fromkeys(values)

    def __contains__(self, key: str) -> bool:
        return self.raw(key) is not None

    def has_key(self, key: str) -> bool:
        """Even with a null value: which keys exist tells releases apart."""
        return key in self._values

    def raw(self, key: str) -> Any:
        self.corrections.known.add(key)
        self._unread.pop(key, None)
        return self._values.get(key)

    def unread(self) -> list[str]:
        """The source's own keys whose values nothing has asked for yet."""
        return [key for key in self._unread if isinstance(key, str)]

    @overload
    def get(self, key: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, key: str, kind: type[T], default: T) -> T: ...
    @overload
    def get(self, key: str, kind: object, default: Any = None) -> Any: ...
    def get(self, key: str, kind: object, default: Any = None) -> Any:
        """`default` stands in for an absent or null value."""
        value = self.raw(key)
        return default if value is None else self.typed(key, value, kind)

    def typed(self, key: str, value: Any, kind: object) -> Any:
        try:
            return msgspec.convert(value, kind, strict=False)  # so the text "1e-5" is a number
        except (msgspec.ValidationError, UnicodeError) as error:
            where = "--set" if key in self.corrections.values else self.where
            raise DamagedError(
                where,
                f"{key} is {show(value)}, which is not valid ({error})",
                self.way_out(f"Give the right value with --set {key}=VALUE."),
            ) from None

    def way_out(self, by_correction: str) -> str:
        """The advice to use `--set`, unless that would not reach these settings."""
        return by_correction if self.corrections.apply else "Correct it in that file."

    def object_to(self, key: str, value: Any) -> None:
        self.findings.object_to(
            key,
            f"{self.where} has {key} = {show(value)}, which changes what the model computes "
            "and which weightferry cannot carry.",
        )
