"""`weightferry.json`: what the format beside it has no place for, so a round trip restores it."""

from collections.abc import Collection
from typing import Any

import msgspec

from weightferry.containers.documents import (
    MOST_CONFIG_BYTES,
    MOST_DEPTH,
    json_bytes,
    read_json,
    require_readable,
)
from weightferry.errors import DamagedError
from weightferry.model import Architecture, Model
from weightferry.model.architecture import BIASES, FEATURES
from weightferry.model.compare import differences
from weightferry.model.edits import edits, losses
from weightferry.storage import Location

NAME = "weightferry.json"
FORMAT_VERSION = 1

# It holds a whole config one level down, and a number such as 1e15 grows when it is written again.
_MOST_BYTES = 8 * MOST_CONFIG_BYTES
_MOST_DEPTH = MOST_DEPTH + 1

_WAY_OUT = "Restore it, or delete it and pass --base with the original model."


class Change(msgspec.Struct):
    """A feature's value in the model, and the value that the checkpoint was given."""

    original: Any
    written: Any


class Sidecar(msgspec.Struct, kw_only=True):
    """The contents of the file. docs/architecture.md describes each key."""

    format_version: int = FORMAT_VERSION
    family: str | None = None
    hf_config: dict[str, Any] = {}
    features: dict[str, Change] = {}  # those that differ as written, and always vocab_size

    @classmethod
    def of(cls, model: Model, written: Architecture) -> "Sidecar":
        ours = model.architecture
        # What was worked into the weights is no loss, and setting it again would apply it twice.
        applied = edits(ours, written).keys() - set(BIASES)
        names = set(differences(ours, written)) - applied | {"vocab_size"}
        names -= {name for name in losses(ours, written) if _has_weights(name, ours, written)}
        before, after = _plain(ours), _plain(written)
        features = {name: Change(before[name], after[name]) for name in sorted(names)}
        return cls(family=model.family, hf_config=model.hf_config, features=features)

    def vocab_size_within(self, rows: int) -> int | None:
        """The true size of the vocabulary, if the embedding still has the rows that we wrote."""
        change = self.features.get("vocab_size")
        if change and change.written == rows and change.original in range(1, rows + 1):
            return int(change.original)
        return None

    def original(self, current: Architecture, where: object, keep: Collection[str]) -> Architecture:
        """Restore each feature that is still as it was written. One that has changed stays."""
        values = _plain(current)
        for name, change in self.features.items():
            if name in FEATURES and name not in keep and values[name] == change.written:
                values[name] = change.original
        try:
            return msgspec.convert(values, Architecture)
        except msgspec.ValidationError as error:
            raise DamagedError(where, f"its settings do not fit ({error})", _WAY_OUT) from None

    def to_bytes(self) -> bytes:
        return require_readable(NAME, json_bytes(msgspec.to_builtins(self)), _MOST_BYTES)


def _has_weights(name: str, ours: Architecture, written: Architecture) -> bool:
    """Whether weights were left behind with this feature, so that it cannot come back."""
    try:
        restored = written.replace(**{name: getattr(ours, name)})
    except ValueError:
        return True
    return not restored.shapes().items() <= written.shapes().items()


def _plain(architecture: Architecture) -> dict[str, Any]:
    values: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(architecture))
    return values


def read(folder: Location) -> Sidecar | None:
    if not (file := folder / NAME).is_file():
        return None
    document = read_json(file, _MOST_BYTES, _MOST_DEPTH)
    if (version := document.get("format_version")) != FORMAT_VERSION:
        raise DamagedError(
            file,
            f"it has format_version {version!r}, and this release reads {FORMAT_VERSION}",
            "Upgrade weightferry.",
        )
    try:
        return msgspec.convert(document, Sidecar)
    except msgspec.ValidationError as error:
        raise DamagedError(file, f"it is malformed ({error})", _WAY_OUT) from None
