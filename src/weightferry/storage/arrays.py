"""Where a file keeps arrays that have no checksum."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from math import prod
from operator import attrgetter
from typing import NamedTuple

_NO_CHUNK = -1
_MOST_IN_GROUP = 32  # bytes of the codes that share one scale


class Array(NamedTuple):
    """One array, in bytes."""

    start: int
    stop: int
    row: int
    padding: int  # at its end, if it is a chunk

    @property
    def is_chunk(self) -> bool:
        return self.padding != _NO_CHUNK

    @property
    def is_matrix(self) -> bool:
        return self.stop - self.start > self.row


class Arrays:
    """Those of one file. A model may have a million, so they are sorted only when asked for."""

    def __init__(self) -> None:
        self._numbers = array("q")
        self._sorted: list[Array] = []
        self.chunk_ends: list[int] = []

    def add(self, offset: int, shape: Sequence[int], itemsize: int, padding: int | None) -> None:
        """The arguments are those of `Location.holds_array`."""
        if not (size := itemsize * prod(shape)):
            return
        row = itemsize * (shape[-1] if shape else 1)
        if len(shape) > 3 and row <= _MOST_IN_GROUP:  # MXFP4 gives each group of a row an axis
            row *= shape[-2]
        spare = _NO_CHUNK if padding is None else padding * row
        self._numbers.extend((offset, offset + size, row, spare))
        self._sorted = []
        if padding is not None:
            self.chunk_ends.append(offset + size)

    def in_order(self) -> list[Array]:
        if not self._sorted:
            self._sorted = sorted(set(map(Array, *(self._numbers[i::4] for i in range(4)))))
        return self._sorted

    def within(self, start: int, stop: int) -> list[Array]:
        """Those that have a byte in this range."""
        arrays = self.in_order()
        first = bisect_right(arrays, start, key=attrgetter("stop"))
        return arrays[first : bisect_left(arrays, stop, key=attrgetter("start"))]
