"""Checks a source's CRCs from the reads that a job makes anyway, in whatever order."""

import threading
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from weightferry.errors import DamagedError
from weightferry.storage import Location
from weightferry.units import MIB


class Region(NamedTuple):
    """A range of a file that holds arrays, with its CRC-32 if the container recorded one."""

    file: Location
    offset: int
    size: int
    crc: int | None = None


class _Runs:
    """The ranges read so far from one region, joined wherever they touch."""

    def __init__(self) -> None:
        self.by_start: dict[int, tuple[int, int]] = {}  # the end and the CRC
        self._start_by_end: dict[int, int] = {}

    def add(self, start: int, end: int, crc: int) -> None:
        if start in self.by_start or end in self._start_by_end:
            return  # read twice; `ChecksumLedger.finish` fills any gap that this leaves
        if (before := self._start_by_end.pop(start, None)) is not None:
            start, crc = before, crc32_combine(self.by_start[before][1], crc, end - start)
        if after := self.by_start.pop(end, None):
            end, crc = after[0], crc32_combine(crc, after[1], after[0] - end)
        self.by_start[start] = end, crc
        self._start_by_end[end] = start


class ChecksumLedger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Region, _Runs] = {}
        self._verified: set[Region] = set()

    def record(self, region: Region, offset: int, data: memoryview) -> None:
        if region in self._verified:
            return
        crc = crc32(data)
        with self._lock:
            runs = self._open.get(region) or self._open.setdefault(region, _Runs())
            runs.add(offset, offset + len(data), crc)
            end, crc = runs.by_start.get(region.offset, (0, 0))
            if end == region.offset + region.size:
                self._verify(region, crc)

    def finish(self) -> None:
        """Read the rest of each region that was mostly read, such as padding rows, and check it."""
        for region, runs in list(self._open.items()):
            if 2 * sum(end - start for start, (end, _) in runs.by_start.items()) < region.size:
                continue
            stop = region.offset + region.size
            position, crc = region.offset, 0
            for start, (end, run_crc) in [*sorted(runs.by_start.items()), (stop, (stop, 0))]:
                if start >= position:
                    for offset in range(position, start, 4 * MIB):
                        crc = crc32(region.file.read(offset, min(4 * MIB, start - offset)), crc)
                    position, crc = end, crc32_combine(crc, run_crc, end - start)
            self._verify(region, crc)

    def _verify(self, region: Region, crc: int) -> None:
        if crc != region.crc:
            raise DamagedError(
                region.file, f"the {region.size:,} bytes at offset {region.offset:,} fail their CRC"
            )
        del self._open[region]
        self._verified.add(region)
