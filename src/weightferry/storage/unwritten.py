"""Tells the zeros of an unfinished download from the zeros that a model really has.

Both may be holes, since some file systems and `cp --sparse` store no zeros. But a model's zeros
are whole rows or a few whole tensors, and a download stops anywhere.
"""

import os
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from weightferry.storage import disk, zero_runs
from weightferry.storage.zero_runs import ZeroRun

_BY_CHANCE = 16  # this many of a run's zero bytes may belong to the ordinary values beside it
_MOST_ZERO_MATRICES = 4  # side by side in one hole, as all of one layer's attention would be


class _Array(NamedTuple):
    start: int
    stop: int
    row: int  # in bytes


class Arrays:
    """Where one file keeps arrays that have no checksum. A model may have a million."""

    def __init__(self) -> None:
        self._numbers = array("q")

    def add(self, offset: int, size: int, row: int) -> None:
        if size:
            self._numbers.extend((offset, offset + size, row))

    def in_order(self) -> list[_Array]:
        return sorted(set(map(_Array, *(self._numbers[i::3] for i in range(3)))))


class Unwritten(NamedTuple):
    """A range of a weight file that looks as if a download never reached it."""

    path: Path
    offset: int
    size: int


def find(files: Mapping[Path, Arrays]) -> list[Unwritten]:
    """For each file that has one, the first run of zeros that its arrays do not explain."""
    found, all_blank = [], True
    for path, listed in files.items():
        with disk.opened(path, os.O_RDONLY) as descriptor:
            arrays, blank = None, False
            for run in zero_runs.find(descriptor, os.fstat(descriptor).st_size):
                arrays = listed.in_order() if arrays is None else arrays
                first = bisect_right(arrays, run.start, key=attrgetter("stop"))
                touched = arrays[first : bisect_left(arrays, run.stop, key=attrgetter("start"))]
                if not touched:
                    continue
                blank = run.start <= arrays[0].start and arrays[-1].stop <= run.stop
                if _is_unexplained(run, touched, arrays[-1]):
                    found.append(Unwritten(path, run.start, run.stop - run.start))
                    break
        all_blank &= blank
    # If every file has only its header, the model is not a download but a dummy made for a test.
    return [] if all_blank else found


def _is_unexplained(run: ZeroRun, touched: list[_Array], last_in_file: _Array) -> bool:
    first, last = touched[0], touched[-1]
    # The bytes by which the run reaches into a row that it does not fill, at either end.
    before = (first.start - run.start) % first.row if run.start > first.start else 0
    after = (run.stop - last.start) % last.row if run.stop < last.stop else 0
    # A shorter run is the padding at the end of one row.
    if max(before, after) > _BY_CHANCE and run.stop - run.start > min(first.row, last.row):
        return True
    whole = [a for a in touched if run.start <= a.start and a.stop <= run.stop]
    matrices = sum(a.stop - a.start > a.row for a in whole)
    if matrices and len(whole) > 1 and whole[-1] == last_in_file:
        return True
    return run.is_hole and matrices > _MOST_ZERO_MATRICES
