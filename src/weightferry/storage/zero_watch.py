"""Looks for an unfinished download in the bytes that a conversion reads anyway.

Samples cannot find every gap whose zeros are stored, and a second pass would double the reading.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from weightferry.storage import unwritten, zero_runs
from weightferry.storage.arrays import Arrays
from weightferry.storage.unwritten import Unwritten
from weightferry.storage.zero_runs import PROBE, ZeroRun
from weightferry.units import BLOCK, KIB

_LONGEST_STRIDE = 64 * KIB  # every run of twice the stride is found
_LEAST_LOOKS = 1024  # at a file that has as many blocks
_NOTHING = bytes(PROBE)


class ZeroWatch:
    """Raises what `refusal` makes of the first run of zeros that a read meets and no model has."""

    def __init__(
        self, files: Mapping[Path, Arrays], refusal: Callable[[Unwritten], Exception]
    ) -> None:
        self._files, self._refusal = files, refusal
        self._explained: dict[Path, deque[ZeroRun]] = defaultdict(partial(deque, maxlen=64))

    def look(self, path: Path, size: int, descriptor: int, offset: int, data: memoryview) -> None:
        """`data` was just read from `offset` of the open file. Any thread may call this."""
        stride = min(max(BLOCK, size // _LEAST_LOOKS), _LONGEST_STRIDE)
        for at in range(-offset % stride, len(data), stride):
            start = max(0, min(at, len(data) - PROBE))
            if data[start : start + PROBE] == _NOTHING:
                self._examine(path, descriptor, offset + at, data[at : at + stride])

    def _examine(self, path: Path, descriptor: int, offset: int, data: memoryview) -> None:
        explained = self._explained[path]
        if any(run.start <= offset < run.stop for run in reversed(explained.copy())):
            return
        # The short runs of a pruned model must not cost a read each.
        if bytes(data) != bytes(len(data)):
            return
        run = zero_runs.around(descriptor, offset)
        if run.is_long and unwritten.is_cut_short(descriptor, run, self._files[path]):
            raise self._refusal(Unwritten(path, run.start, run.stop - run.start))
        explained.append(run)
