"""Screens a pickle's opcodes, so that the C unpickler can be trusted with what is left.

That unpickler sizes its memo by the largest index, and hashes a tuple by recursing without limit.
One regular expression passes over the opcodes that can do no harm, which are nearly all of those
in a large `.metadata`. Every other tuple is sent through `persistent_load`, to be measured there.
"""

import io
import pickle
import re
from collections.abc import Iterator
from typing import Any

from weightferry.storage.memory import resident
from weightferry.units import KIB, MIB

# What `persistent_load` gets: a tuple to measure, or a real persistent id paired with this mark.
PERSISTENT = b"persistent id"
_TO_MEASURE = memoryview(pickle.BINPERSID)
_AS_PERSISTENT = memoryview(
    pickle.SHORT_BINBYTES + bytes([len(PERSISTENT)]) + PERSISTENT + pickle.TUPLE2 + pickle.BINPERSID
)

_PARTS = {
    b"memoize": rb"(?:\x94|q.|r..[\x00-\x3f]\x00)",  # with an index below 4 million
    b"number": rb"(?:K.|M..|J....|\x8a(?:\x01.|\x02..|\x03...|\x04....|\x05.....))",
}
_HARMLESS = re.compile(
    rb"""(?:
        h. | j....                                          # from the memo
      | %(number)s (?: (?:\x85 | %(number)s (?:\x86 | %(number)s \x87)) %(memoize)s?+ \x85?+ )?+
      | \( (?: %(number)s{0,8}+ t | \( %(number)s{0,8}+ tt )  %(memoize)s?+ \x85?+  # a shape
      | [\x94)(\]}NR\x81\x88\x89\x8f\x90\x91\x92\x93012]++  # no argument, and no new tuple
      | [abesu]{1,1000}+ (?![abesu])                        # each closes one more level
      | q. | r..[\x00-\x3f]\x00 | G.{8} | \x80. | c[^\n]*+\n[^\n]*+\n
    )*+"""
    % _PARTS,
    re.DOTALL | re.VERBOSE,
)
# For each opcode that is followed by a length and so many bytes, the size of that length.
_COUNTED = {
    opcode[0]: size
    for size, opcodes in {
        1: (pickle.SHORT_BINUNICODE, pickle.SHORT_BINBYTES, pickle.SHORT_BINSTRING, pickle.LONG1),
        4: (pickle.BINUNICODE, pickle.BINBYTES, pickle.BINSTRING),
        8: (pickle.BINUNICODE8, pickle.BINBYTES8, pickle.BYTEARRAY8),
    }.items()
    for opcode in opcodes
}
_TUPLES = pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3

# What torch and Megatron write takes under ten times its size once it is built. One byte can make
# an empty set of 216 bytes, and there are many such ways, so it is the memory itself that we watch.
MOST_GROWTH = 20
_FREE_MEMORY = 32 * MIB
_FREE_MEMORY_WHEN_BUSY = 1024 * MIB
_BYTES_BETWEEN_LOOKS = 32 * KIB


class Screened(io.RawIOBase):
    """The pickle as a file. It is screened as it is read, so a refusal comes without delay."""

    def __init__(self, data: bytes, *, busy: bool = False) -> None:
        self._free_memory = _FREE_MEMORY_WHEN_BUSY if busy else _FREE_MEMORY
        self._parts: Iterator[memoryview] = filter(None, _parts(data))
        self._part = memoryview(b"")
        self._given = self._given_at_last_look = 0
        self._memory_before: int | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (part := self._part or next(self._parts, self._part)):
            count = min(len(part), len(buffer) - filled)
            buffer[filled : filled + count], self._part = part[:count], part[count:]
            filled += count
        self._watch_memory()
        self._given += filled
        return filled

    def _watch_memory(self) -> None:
        if self._given - self._given_at_last_look < _BYTES_BETWEEN_LOOKS:
            return
        self._given_at_last_look, now = self._given, resident().now
        if self._memory_before is None:  # so a small pickle costs no look at all
            self._memory_before = now
        if now - self._memory_before > self._free_memory + MOST_GROWTH * self._given:
            raise ValueError(f"it takes more memory than the limit of {MOST_GROWTH} times its size")


def _parts(data: bytes) -> Iterator[memoryview]:
    """With its tuples routed, and without frames, whose lengths that would falsify."""
    view, given, at, skip = memoryview(data), 0, 0, _HARMLESS.match
    while (at := skip(data, at).end()) < len(data):  # type: ignore[union-attr]
        opcode, at = data[at], at + 1
        if size := _COUNTED.get(opcode):
            at += size + int.from_bytes(data[at : at + size], "little")
            if at > len(data):
                break
        elif opcode in _TUPLES:
            yield view[given:at]
            yield _TO_MEASURE
            given = at
        elif opcode == pickle.BINPERSID[0]:
            yield view[given : at - 1]
            yield _AS_PERSISTENT
            given = at
        elif opcode == pickle.FRAME[0]:
            yield view[given : at - 1]
            given = at = at + 8
        elif opcode == pickle.LONG_BINPUT[0]:
            if (index := int.from_bytes(data[at : at + 4], "little")) > at // 5:
                raise ValueError(f"the memo index {index:,} is past all that it could have stored")
            at += 4
        elif opcode in b"abesu":
            raise ValueError("it nests deeper than the limit of 1,000 levels")
        elif opcode == pickle.STOP[0]:
            yield view[given:at]
            return
        else:
            raise ValueError(f"byte {at - 1:,} is no opcode that torch or Megatron writes")
    raise ValueError("it is truncated")
