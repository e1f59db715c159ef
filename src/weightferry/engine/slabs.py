"""Cuts output files into aligned slabs, and fills one slab."""

import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from weightferry.errors import RefusedError
from weightferry.plan import Extent, OutputFile
from weightferry.tensors import Reader
from weightferry.tensors.dtypes import Bits

_CRC_SIZE = 4
_offset = attrgetter("offset")


class AbortedError(Exception):
    """A slab that this one waits for has failed, and that failure is the one to report."""


class SlabbedFile:
    """An output file, and the CRCs that its slabs have computed so far."""

    def __init__(self, file: OutputFile, slab_size: int) -> None:
        self.file = file
        self.slab_size = slab_size
        self._crcs: dict[int, int] = {}  # by the file offset of the piece that was summed
        self._aborted = False
        self._changed = threading.Condition()

    def slabs(self) -> Iterator["Slab"]:
        for start in range(0, self.file.size, self.slab_size):
            yield Slab(self, start, min(start + self.slab_size, self.file.size))

    def fill(self, start: int, out: Bits, reader: Reader) -> None:
        """Fill `out` with the file's bytes from `start` on, except for the CRC fields."""
        extents, stop, reached = self.file.extents, start + len(out), start
        first = max(0, bisect_right(extents, start, key=_offset) - 1)
        crcs = {}
        for extent in extents[first : bisect_left(extents, stop, key=_offset)]:
            low, high = max(extent.offset, start), min(extent.offset + extent.size, stop)
            if low < high:
                out[reached - start : low - start] = 0
                piece, reached = out[low - start : high - start], high
                _fill_piece(extent, low - extent.offset, piece, reader)
                if extent.crc_at:
                    crcs[low] = crc32(piece.data)
        out[reached - start :] = 0
        with self._changed:
            self._crcs.update(crcs)
            self._changed.notify_all()

    def insert_crcs(self, start: int, out: Bits) -> None:
        """Complete a filled slab. This waits for earlier slabs, which never wait for it."""
        fields, stop = self._crc_fields, start + len(out)
        first = bisect_right(fields, start - _CRC_SIZE, key=_offset)
        for offset, extent in fields[first : bisect_left(fields, stop, key=_offset)]:
            low, high = max(offset, start), min(offset + _CRC_SIZE, stop)
            crc = self._crc_of(extent).to_bytes(_CRC_SIZE, "little")
            out.data[low - start : high - start] = crc[low - offset : high - offset]

    def abort(self) -> None:
        with self._changed:
            self._aborted = True
            self._changed.notify_all()

    @cached_property
    def _crc_fields(self) -> list["_CrcField"]:
        fields = (_CrcField(at, extent) for extent in self.file.extents for at in extent.crc_at)
        return sorted(fields, key=_offset)

    def _crc_of(self, extent: Extent) -> int:
        crc, start, stop = 0, extent.offset, extent.offset + extent.size
        with self._changed:
            while start < stop:
                while start not in self._crcs:
                    if self._aborted:
                        raise AbortedError
                    self._changed.wait()
                end = min(stop, start - start % self.slab_size + self.slab_size)
                crc, start = crc32_combine(crc, self._crcs[start], end - start), end
        return crc


class _CrcField(NamedTuple):
    offset: int
    extent: Extent


class Slab(NamedTuple):
    owner: SlabbedFile
    start: int
    stop: int


def _fill_piece(extent: Extent, skip: int, out: Bits, reader: Reader) -> None:
    content = extent.content
    if isinstance(content, bytes):
        out.data[:] = content[skip : skip + len(out)]
        return
    dtype = content.dtype
    try:
        content.flatten().fill((skip // dtype.itemsize,), out.view(dtype.bits), reader)
    except RefusedError as error:
        raise RefusedError(f"In {extent.label}, {error}") from None


def cut(files: Iterable[OutputFile], slab_size: Callable[[int], int]) -> list[SlabbedFile]:
    return [SlabbedFile(file, slab_size(file.size)) for file in files]


def in_order(files: Iterable[SlabbedFile]) -> Iterator[Slab]:
    """File by file, but a team's files in step, so that slabs which share a window are adjacent."""
    teams = defaultdict(list)
    for slabbed in files:
        teams[slabbed.file.team].append(slabbed.slabs())
    for team in teams.values():
        for step in zip_longest(*team):
            yield from filter(None, step)
