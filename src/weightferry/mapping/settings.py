"""How a format's settings relate to the features. A table of settings runs both ways.

    Carry("num_layers", "num_hidden_layers")     the same fact under another name
    Fixed(qk_norm=True)                          true of the family, and stored nowhere
    Switch("attention_output_gate", False)       changes the function; any other value stops the run
    Derived(reader, writer)                      several keys or features that go together

Writing an architecture and reading it back shows what a format cannot hold, so no table needs a
list of what it lacks.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from weightferry.errors import DamagedError, show
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.architecture import DEFAULTS, TYPES, Architecture
from weightferry.model.features import Layers

Values = dict[str, Any]


class Features(Values):
    """The features read so far. Those that the user set are there from the start, and stay."""

    def __init__(self, cfg: TypedConfig) -> None:
        super().__init__(cfg.corrections.features)
        self._cfg = cfg
        self.absent_keys: dict[str, str] = {}  # by the feature that each would have given

    def __missing__(self, name: str) -> Any:
        if name not in DEFAULTS:
            # The source may use the feature's name for something else, as Llama 4 does.
            key = self.absent_keys.get(name, name) if name in self._cfg else name
            way_out = self._cfg.way_out(f"Pass --set {key}=VALUE.")
            raise DamagedError(self._cfg.where, f"it does not state {key}", way_out)
        return DEFAULTS[name]

    def learn(self, values: Mapping[str, Any]) -> None:
        """Add these features, but for those that the user set."""
        corrected = self._cfg.corrections.features
        self.update({name: value for name, value in values.items() if name not in corrected})

    def layers(self, chosen: Callable[[int], object]) -> Layers:
        return tuple(filter(chosen, range(self["num_hidden_layers"])))

    def per_layer(self, key: str, kind: object) -> list[Any] | None:
        """A stated list with an entry for each layer."""
        values: list[Any] | None = self._cfg.get(key, list[kind])  # type: ignore[valid-type]
        if values and len(values) != self["num_hidden_layers"]:
            raise DamagedError(
                self._cfg.where,
                f"{key} has {len(values)} entries for {self['num_hidden_layers']} layers",
                self._cfg.way_out(f"Correct it with --set {key}=VALUE."),
            )
        return values


class Setting:
    """Relates some keys of a config to some features, for reading and for writing."""

    def read(self, cfg: TypedConfig, features: Features) -> Mapping[str, Any]:
        """The features that this setting gives."""
        return {}

    def finish(self, cfg: TypedConfig) -> None:
        """Called when every setting of the outermost table has been read."""

    def write(self, architecture: Architecture) -> Values:
        return {}

    def objections(self) -> set[str]:
        """The names under which it may stop a run, where they are known beforehand."""
        return set()


class Spelling(NamedTuple):
    """How a format spells a feature's values. Where several mean the same, the first is written."""

    kind: type
    meanings: Mapping[Any, Any]


NEGATED = Spelling(bool, {True: False, False: True})


@dataclass(frozen=True)
class Carry(Setting):
    """A key that states one feature."""

    key: str
    feature: str = ""  # if not the same as the key
    default: Callable[[Features], Any] | None = None  # if not the architecture's own
    spelling: Spelling | None = None
    also: Sequence[str] = ()  # the key's names in other releases and forks

    def read(self, cfg: TypedConfig, features: Features) -> Values:
        name, keys = self.feature or self.key, (self.key, *self.also)
        kind = self.spelling.kind if self.spelling else TYPES[name]
        present = [key for key in keys if key in cfg]
        if name in cfg.corrections.features:
            return {}
        if not present:
            features.absent_keys[name] = self.key
            return {name: self.default(features)} if self.default else {}
        present = [key for key in present if key in cfg.corrections.values] or present
        value, *others = (cfg.get(key, kind) for key in present)
        if any(other != value for other in others):
            both = " but ".join(f"{key} is {show(cfg.raw(key))}" for key in present)
            way_out = cfg.way_out(f"Say which holds with --set {name}=VALUE.")
            raise DamagedError(cfg.where, both, way_out)
        if not self.spelling:
            return {name: value}
        meanings = {_lowercased(word): meaning for word, meaning in self.spelling.meanings.items()}
        if _lowercased(value) not in meanings:
            cfg.object_to(present[0], value)
            return {}
        return {name: meanings[_lowercased(value)]}

    def write(self, architecture: Architecture) -> Values:
        value = getattr(architecture, self.feature or self.key)
        if self.spelling:
            words = [word for word, meaning in self.spelling.meanings.items() if meaning == value]
            value = (words or list(self.spelling.meanings))[0]
        return {self.key: value}

    def objections(self) -> set[str]:
        return {self.key, *self.also} if self.spelling else set()


@dataclass(frozen=True)
class CarryIfSet(Carry):
    """A key that older releases lack, so it is left out while its feature has the default."""

    def write(self, architecture: Architecture) -> Values:
        name = self.feature or self.key
        return {} if getattr(architecture, name) == DEFAULTS[name] else super().write(architecture)


def _lowercased(word: Any) -> Any:
    return word.lower() if isinstance(word, str) else word


class Fixed(Setting):
    """Features that every model of the family has, so that no key states them."""

    def __init__(self, **features: Any) -> None:
        self._features = features

    def read(self, cfg: TypedConfig, features: Features) -> Values:
        return self._features


class Switch(Setting):
    """A key that changes the model in a way that we cannot carry, unless its value is harmless."""

    def __init__(self, key: str, *harmless: Any) -> None:
        self._key = key
        self._harmless = (None, *harmless)

    def read(self, cfg: TypedConfig, features: Features) -> Values:
        value = cfg.raw(self._key)
        harmless = any(_means(value, meaning) for meaning in self._harmless)
        if not harmless and self._key not in cfg.corrections.features:
            cfg.object_to(self._key, value)
        return {}

    def objections(self) -> set[str]:
        return {self._key}


def _means(value: Any, meaning: Any) -> bool:
    """Text may stand for a number or a boolean, as it may for `Carry`."""
    if isinstance(value, str) and isinstance(meaning, int):
        with suppress(msgspec.ValidationError, UnicodeError):
            kind = bool if isinstance(meaning, bool) else float
            return msgspec.convert(value, kind, strict=False) == meaning
    return bool(_lowercased(value) == meaning)


@dataclass(frozen=True)
class Derived(Setting):
    """Several keys or features that go together, with a function for each direction."""

    reader: Callable[[TypedConfig, Features], Mapping[str, Any]] = lambda cfg, features: {}
    writer: Callable[[Architecture], Values] = lambda architecture: {}

    def read(self, cfg: TypedConfig, features: Features) -> Mapping[str, Any]:
        return self.reader(cfg, features)

    def write(self, architecture: Architecture) -> Values:
        return self.writer(architecture)


class Table(Setting):
    """Settings in the order in which they are read. With `when`, only if that feature is on."""

    def __init__(self, *settings: Setting, when: str | None = None) -> None:
        self._settings = settings
        self._when = when

    def read(self, cfg: TypedConfig, features: Features) -> Values:
        if self._when is None or features[self._when]:
            for setting in self._settings:
                features.learn(setting.read(cfg, features))
        return {}

    def write(self, architecture: Architecture) -> Values:
        values: Values = {}
        if self._when is None or getattr(architecture, self._when):
            for setting in self._settings:
                values |= setting.write(architecture)
        return values

    def finish(self, cfg: TypedConfig) -> None:
        for setting in self._settings:
            setting.finish(cfg)

    def objections(self) -> set[str]:
        return {name for setting in self._settings for name in setting.objections()}

    def architecture(self, cfg: TypedConfig, **known: Any) -> Architecture:
        """`known` has features that the weights state better than the settings do."""
        features = Features(cfg)
        self.read(cfg, features)
        self.finish(cfg)
        features.learn(known)
        needed = (name for name in TYPES if name in features or name not in DEFAULTS)
        values = {name: cfg.typed(name, features[name], TYPES[name]) for name in needed}
        try:
            return Architecture(**values)
        except ValueError as error:
            way_out = cfg.way_out("Correct it with --set.")
            raise DamagedError(cfg.where, str(error), way_out) from None

    def read_back(self, architecture: Architecture, **known: Any) -> Architecture:
        """What a reader would make of this architecture, once written."""
        return self.architecture(TypedConfig(self.write(architecture), "the output"), **known)
