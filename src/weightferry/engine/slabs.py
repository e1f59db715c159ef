"""Fills one slab of an output file, and keeps the CRCs that the file's later slabs hold."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter, itemgetter

from zlib_ng.zlib_ng import crc32

from weightferry.errors import RefusedError
from weightferry.plan import Extent, OutputFile
from weightferry.tensors import Reader
from weightferry.tensors.checksums import Run, Runs
from weightferry.tensors.dtypes import Bits
from weightferry.units import MIB

# A cast or a strided read takes memory in proportion to what it fills, so it fills no more at once.
FILL_STEP = 4 * MIB

_CRC_SIZE = 4
_offset = attrgetter("offset")
_first = itemgetter(0)


class SlabbedFile:
    """An output file that is made one slab at a time, with the CRCs of its extents so far.

    Any thread may call `fill`. The other methods need a lock around them.
    """

    def __init__(self, file: OutputFile) -> None:
        self.file = file
        self._partial: dict[int, Runs] = {}  # both by the offset of the extent
        self._crcs: dict[int, int] = {}

    def fill(self, start: int, out: Bits, reader: Reader) -> list[Run]:
        """Fill `out` with the file's bytes from `start` on, except for its CRC fields.

        Returns the CRCs of the pieces of extents that such a field covers.
        """
        reached, runs = start, []
        for extent, low, high in self.file.extents_in(start, start + len(out)):
            out[reached - start : low - start] = 0
            piece, reached = out[low - start : high - start], high
            _fill_piece(extent, low - extent.offset, piece, reader)
            if extent.crc_at:
                runs.append((low, high, crc32(piece.data)))
        out[reached - start :] = 0
        return runs

    def add_crcs(self, runs: Iterable[Run]) -> None:
        extents = self.file.extents
        for run in runs:
            offset, size, *_ = extents[bisect_right(extents, run[0], key=_offset) - 1]
            if offset not in self._crcs:
                partial = self._partial.setdefault(offset, Runs())
                partial.add(*run)
                if (crc := partial.crc_of(offset, offset + size)) is not None:
                    self._crcs[offset] = crc
                    del self._partial[offset]

    def known_for(self, start: int, stop: int) -> list[Run]:
        """The CRCs that go into this range of the file, as far as they are known."""
        extents = (e for _, e in self._fields_in(start, stop) if e.offset in self._crcs)
        return [(e.offset, e.offset + e.size, self._crcs[e.offset]) for e in extents]

    def insert_crcs(self, start: int, out: Bits) -> bool:
        """Complete a filled slab, unless one of its CRCs is not known yet."""
        stop = start + len(out)
        for offset, extent in reversed(self._fields_in(start, stop)):
            if extent.offset not in self._crcs:
                return False
            low, high = max(offset, start), min(offset + _CRC_SIZE, stop)
            crc = self._crcs[extent.offset].to_bytes(_CRC_SIZE, "little")
            out.data[low - start : high - start] = crc[low - offset : high - offset]
        return True

    def _fields_in(self, start: int, stop: int) -> list[tuple[int, Extent]]:
        fields = self._fields
        first = bisect_right(fields, start - _CRC_SIZE, key=_first)
        return fields[first : bisect_left(fields, stop, key=_first)]

    @cached_property
    def _fields(self) -> list[tuple[int, Extent]]:
        return sorted(((at, e) for e in self.file.extents for at in e.crc_at), key=_first)


def _fill_piece(extent: Extent, skip: int, out: Bits, reader: Reader) -> None:
    content = extent.content
    if isinstance(content, bytes):
        out.data[:] = memoryview(content)[skip : skip + len(out)]
        return
    flat, dtype = content.flatten(), content.dtype
    try:
        for done in range(0, len(out), FILL_STEP):
            part = out[done : done + FILL_STEP].view(dtype.bits)
            flat.fill(((skip + done) // dtype.itemsize,), part, reader)
    except RefusedError as error:
        raise RefusedError(f"In {extent.label}, {error}") from None
