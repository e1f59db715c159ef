"""Writes a pickle that names torch's classes without importing torch.

`pickle.Pickler` looks up every global that it writes, and its output depends on which equal
objects happen to be identical. This writes protocol 2, the same bytes for the same value.
"""

import pickle
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple


class Global(NamedTuple):
    """A class or function that the pickle names."""

    module: str
    name: str


@dataclass(slots=True, eq=False)
class Call:
    """An object that the loader makes by calling a function."""

    function: Global
    arguments: tuple[Any, ...] = ()


@dataclass(slots=True, eq=False)
class Instance:
    """An object that is made empty and then given a state."""

    cls: Global
    state: Any


@dataclass(slots=True, eq=False)
class Reference:
    """A persistent id."""

    id: Any


@dataclass(slots=True, eq=False)
class Shared:
    """A value that is stored where it first occurs, and only referred to afterwards."""

    value: Any


@dataclass(slots=True, eq=False)
class Items:
    """A dict whose keys and values are made only as they are written, to save memory."""

    pairs: Iterable[tuple[Any, Any]]


def dumps(value: Any) -> bytes:
    writer = _Writer()
    writer.write([value], then=pickle.STOP)
    return bytes(writer.out)


class _Writer:
    def __init__(self) -> None:
        self.out = bytearray(pickle.PROTO + b"\x02")
        self._recall: dict[str | Global | Shared, bytes] = {}

    def write(self, values: Iterable[Any], then: bytes = b"") -> None:
        """A loop with the commonest types first, since an index has millions of values."""
        out, recall = self.out, self._recall
        for value in values:
            kind = type(value)
            if kind is str or kind is Shared or kind is Global:
                if known := recall.get(value):
                    out += known
                else:
                    self._introduce(value)
            elif kind is int and 0 <= value < 256:
                out += pickle.BININT1 + value.to_bytes()
            elif kind is int:
                size = value.bit_length() // 8 + 1
                out += pickle.LONG1 + size.to_bytes() + value.to_bytes(size, "little", signed=True)
            elif kind is Instance:
                self.write((value.cls,), then=pickle.EMPTY_TUPLE + pickle.NEWOBJ)
                self.write((value.state,), then=pickle.BUILD)
            elif kind is Items or isinstance(value, dict):
                out += pickle.EMPTY_DICT + pickle.MARK
                pairs = value.pairs if kind is Items else value.items()
                self.write(chain.from_iterable(pairs), then=pickle.SETITEMS)
            elif kind is tuple:
                out += pickle.MARK
                self.write(value, then=pickle.TUPLE)
            elif kind is Call:
                self.write((value.function, value.arguments), then=pickle.REDUCE)
            elif value is None:
                out += pickle.NONE
            elif kind is bool:
                out += pickle.NEWTRUE if value else pickle.NEWFALSE
            elif kind is Reference:
                self.write((value.id,), then=pickle.BINPERSID)
            elif kind is list:
                out += pickle.EMPTY_LIST + pickle.MARK
                self.write(value, then=pickle.APPENDS)
            elif kind is float:
                out += pickle.BINFLOAT + struct.pack(">d", value)
            else:
                raise TypeError(f"cannot pickle a {kind.__name__}")
        out += then

    def _introduce(self, value: str | Global | Shared) -> None:
        if isinstance(value, str):
            text = value.encode()
            self.out += pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        elif isinstance(value, Global):
            self.out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        else:
            self.write([value.value])
        slot = struct.pack("<I", len(self._recall))
        self._recall[value] = pickle.LONG_BINGET + slot
        self.out += pickle.LONG_BINPUT + slot
