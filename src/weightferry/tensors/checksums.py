"""Checks a source's CRCs from the reads that a job makes anyway, in whatever order.

The sums of partly read regions can be handed to another ledger, so a region is also checked when
its parts were read by several machines, or before and after a restart.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from weightferry.errors import DamagedError
from weightferry.storage import Location
from weightferry.tensors.region import Region
from weightferry.units import MIB

Run = tuple[int, int, int]  # start, end and CRC-32


class Runs:
    """The ranges summed so far, joined wherever they touch."""

    __slots__ = ("_by_start", "_start_by_end")

    def __init__(self) -> None:
        self._by_start: dict[int, tuple[int, int]] = {}  # the end and the CRC
        self._start_by_end: dict[int, int] = {}

    def add(self, start: int, end: int, crc: int) -> None:
        # Of two ranges that share an edge, the longer one holds the other.
        if start in self._by_start:
            if self._by_start[start][0] >= end:
                return
            del self._start_by_end[self._by_start.pop(start)[0]]
        if end in self._start_by_end:
            if self._start_by_end[end] <= start:
                return
            del self._by_start[self._start_by_end.pop(end)]
        if (before := self._start_by_end.pop(start, None)) is not None:
            start, crc = before, crc32_combine(self._by_start[before][1], crc, end - start)
        if after := self._by_start.pop(end, None):
            end, crc = after[0], crc32_combine(crc, after[1], after[0] - end)
        self._by_start[start] = end, crc
        self._start_by_end[end] = start

    def crc_of(self, start: int, end: int) -> int | None:
        found = self._by_start.get(start)
        return found[1] if found and found[0] == end else None

    def __iter__(self) -> Iterator[Run]:
        return ((start, *self._by_start[start]) for start in sorted(self._by_start))


class _RegionKey(NamedTuple):
    """A region in terms that hold in any process."""

    address: str
    offset: int
    size: int
    crc: int | None


class Sums(NamedTuple):
    """The CRCs of the parts of one source region that have been read."""

    region: _RegionKey
    task: int  # one that reads this region
    runs: list[Run]


class ChecksumLedger:
    """Gathers the CRCs of all reads, and compares each region's when it is complete."""

    def __init__(self, *, shared: bool = False) -> None:
        """A shared ledger also keeps what it records for `take_recorded`."""
        self._lock = threading.Lock()
        self._open: dict[_RegionKey, tuple[int, Runs]] = {}
        self._verified: set[_RegionKey] = set()
        self._files: dict[str, Location] = {}
        self._recorded: dict[_RegionKey, tuple[int, Runs]] | None = {} if shared else None

    def record(self, region: Region, offset: int, data: memoryview, task: int = 0) -> None:
        name = _RegionKey(str(region.file), region.offset, region.size, region.crc)
        self._files[name.address] = region.file
        if name in self._verified:
            return
        run = offset, offset + len(data), crc32(data)
        with self._lock:
            if self._recorded is not None:
                self._recorded.setdefault(name, (task, Runs()))[1].add(*run)
            self._add(name, task, run)

    def take_recorded(self) -> list[Sums]:
        """What was recorded since the last call."""
        with self._lock:
            recorded, self._recorded = self._recorded or {}, {}
        return [Sums(name, task, list(runs)) for name, (task, runs) in recorded.items()]

    def absorb(self, recorded: Iterable[Sums]) -> None:
        with self._lock:
            for name, task, runs in recorded:
                for run in runs:
                    self._add(name, task, run)

    def _add(self, name: _RegionKey, task: int, run: Run) -> None:
        if name not in self._verified:
            _, runs = self._open.setdefault(name, (task, Runs()))
            runs.add(*run)
            if (crc := runs.crc_of(name.offset, name.offset + name.size)) is not None:
                self._verify(name, crc)

    def finish(self, repeat: Callable[[int], object] | None = None) -> None:
        """Read the rest of each region that was mostly read, such as padding rows, and check it.

        To find a file that only another ledger has seen, `repeat` makes a task's reads again.
        """
        for name, (task, runs) in list(self._open.items()):
            if 2 * sum(end - start for start, end, _ in runs) < name.size:
                continue
            if repeat and name.address not in self._files:
                repeat(task)
            if name in self._verified:
                continue
            file, stop = self._files[name.address], name.offset + name.size
            position, crc = name.offset, 0
            for start, end, run_crc in [*runs, (stop, stop, 0)]:
                if start >= position:
                    for offset in range(position, start, 4 * MIB):
                        crc = crc32(file.read(offset, min(4 * MIB, start - offset)), crc)
                    position, crc = end, crc32_combine(crc, run_crc, end - start)
            self._verify(name, crc)

    def _verify(self, name: _RegionKey, crc: int) -> None:
        if crc != name.crc:
            raise DamagedError(
                name.address, f"the {name.size:,} bytes at offset {name.offset:,} fail their CRC"
            )
        del self._open[name]
        self._verified.add(name)
