"""Writes a pickle that names torch's classes without importing torch.

`pickle.Pickler` looks up every global that it writes, and its output depends on which equal
objects happen to be identical. This writes protocol 2, the same bytes for the same value.
"""

import pickle
import struct
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str


@dataclass(slots=True, eq=False)
class Call:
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


def dumps(value: Any) -> bytes:
    writer = _Writer()
    writer.write(value)
    return pickle.PROTO + b"\x02" + writer.out + pickle.STOP


class _Writer:
    def __init__(self) -> None:
        self.out = bytearray()
        self._recall: dict[str | Global, bytes] = {}  # names repeat, and are stored only once

    def write(self, value: Any) -> None:
        out = self.out
        match value:
            case str() | Global():
                out += self._recall.get(value) or self._introduce(value)
            case bool():
                out += pickle.NEWTRUE if value else pickle.NEWFALSE
            case int() if 0 <= value < 256:
                out += pickle.BININT1 + value.to_bytes()
            case int():
                size = value.bit_length() // 8 + 1
                out += pickle.LONG1 + size.to_bytes() + value.to_bytes(size, "little", signed=True)
            case tuple():
                self._write_all(pickle.MARK, value, pickle.TUPLE)
            case Call():
                self._write_all(b"", (value.function, value.arguments), pickle.REDUCE)
            case Instance():
                self._write_all(b"", (value.cls,), pickle.EMPTY_TUPLE + pickle.NEWOBJ)
                self._write_all(b"", (value.state,), pickle.BUILD)
            case dict():
                flat = [part for item in value.items() for part in item]
                self._write_all(pickle.EMPTY_DICT + pickle.MARK, flat, pickle.SETITEMS)
            case list():
                self._write_all(pickle.EMPTY_LIST + pickle.MARK, value, pickle.APPENDS)
            case Reference():
                self._write_all(b"", (value.id,), pickle.BINPERSID)
            case float():
                out += pickle.BINFLOAT + struct.pack(">d", value)
            case None:
                out += pickle.NONE
            case _:
                raise TypeError(f"cannot pickle a {type(value).__name__}")

    def _write_all(self, before: bytes, values: tuple[Any, ...] | list[Any], after: bytes) -> None:
        self.out += before
        for value in values:
            self.write(value)
        self.out += after

    def _introduce(self, value: str | Global) -> bytes:
        slot = struct.pack("<I", len(self._recall))
        self._recall[value] = pickle.LONG_BINGET + slot
        if isinstance(value, Global):
            code = pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        else:
            text = value.encode()
            code = pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        return code + pickle.LONG_BINPUT + slot
