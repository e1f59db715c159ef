"""Tells the zeros of an unfinished download from the zeros that a model really has.

Both may be holes, since some file systems and `cp --sparse` store no zeros. But a model's zeros
are whole rows or a few whole tensors, and a download stops anywhere.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from weightferry.storage import disk, zero_runs
from weightferry.storage.arrays import Array, Arrays
from weightferry.storage.zero_runs import ZeroRun
from weightferry.units import BLOCK, MIB

_BY_CHANCE = 16  # this many of a run's zero bytes may belong to the ordinary values beside it
_MOST_ZERO_MATRICES = 4  # side by side in one hole, as all of one layer's attention would be
_MOST_PRUNED_ROWS = 32  # at the end of a chunk
_MOST_PADDING_ROWS = 2048  # at the end of a file


class Unwritten(NamedTuple):
    """A range of a weight file that looks as if a download never reached it."""

    path: Path
    offset: int
    size: int


def find(files: Mapping[Path, Arrays]) -> list[Unwritten]:
    """For each file that has one, the first run of zeros that its arrays do not explain."""
    found, is_dummy = [], True
    for path, arrays in files.items():
        with disk.opened(path, os.O_RDONLY) as descriptor:
            has_only_header = False
            for run in zero_runs.find(descriptor, arrays.chunk_ends):
                if not (touched := arrays.within(run.start, run.stop)):
                    continue
                every = arrays.in_order()
                has_only_header = 0 < run.start <= every[0].start and every[-1].stop <= run.stop
                if is_cut_short(descriptor, run, arrays) or _is_too_much(run, touched, every):
                    found.append(Unwritten(path, run.start, run.stop - run.start))
                    break
        is_dummy &= has_only_header
    return [] if is_dummy else found  # no download stops at the very end of every header


def is_cut_short(descriptor: int, run: ZeroRun, arrays: Arrays) -> bool:
    """Whether the run begins or ends where no zeros of a model, or of an optimizer, would."""
    if not (touched := arrays.within(run.start, run.stop)):
        return False
    first, last = touched[0], touched[-1]
    if first.is_chunk and first.stop - first.padding - _BY_CHANCE <= run.start and first is last:
        return False
    if _is_whole_pieces(run, first, arrays.in_order()[-1]):
        return True
    if run.stop - run.start <= min(first.row, last.row):  # the padding at the end of one row
        return False
    # The bytes by which the run reaches into a row that it does not fill, at either end.
    before = (first.start - run.start) % first.row if run.start > first.start else 0
    after = (run.stop - last.start) % last.row if run.stop < last.stop else 0
    earlier = range(max(first.start, run.start - _vicinity(first)), run.start)
    later = range(run.stop, min(last.stop, run.stop + _vicinity(last)))
    return _stands_out(descriptor, before, earlier) or _stands_out(descriptor, after, later)


def _vicinity(array: Array) -> int:
    return min(2 * array.row + BLOCK, MIB)


def _stands_out(descriptor: int, zeros: int, beside: range) -> bool:
    """In a pruned matrix, or one with padded columns, the next rows have such zeros too."""
    return zeros > _BY_CHANCE and (
        zeros > 2 * len(beside)
        or bytes(zeros // 2) not in os.pread(descriptor, len(beside), beside.start)
    )


def _is_whole_pieces(run: ZeroRun, first: Array, last_in_file: Array) -> bool:
    """Downloaders fetch whole MiB, and in an aligned file those are whole rows as well."""
    begins = run.start > first.start and -run.start % MIB <= _BY_CHANCE
    ends = run.stop % MIB <= _BY_CHANCE or run.stop >= last_in_file.stop
    return begins and ends and run.stop - run.start >= MIB


def _is_too_much(run: ZeroRun, touched: list[Array], in_file: list[Array]) -> bool:
    """Whether the run covers more than the zeros of any weights would."""
    if any(_is_end_of_chunk(run, array) for array in touched):
        return True
    if not in_file[-1].is_chunk and _is_end_of_file(run, in_file[-1]):
        return True
    matrices = sum(a.is_matrix and run.start <= a.start and a.stop <= run.stop for a in touched)
    if touched[0].is_chunk or not matrices:
        return False
    reached = [a for a in touched if a.stop - run.start >= a.row]
    if in_file[-1].stop <= run.stop and (len(reached) > 1 or len(in_file) == 1):
        return True
    return run.is_hole and matrices > _MOST_ZERO_MATRICES


def _is_end_of_file(run: ZeroRun, last: Array) -> bool:
    """Short rows, such as those of scales, often end where a block does."""
    is_inside = last.start < run.start and last.stop <= run.stop
    rows = (last.stop - run.start) // last.row
    return is_inside and rows > _MOST_PADDING_ROWS and -run.start % BLOCK <= _BY_CHANCE


def _is_end_of_chunk(run: ZeroRun, array: Array) -> bool:
    """A chunk has no header, so a download may well stop between two of its rows."""
    if not (array.is_chunk and array.is_matrix and array.stop <= run.stop):
        return False
    zeros, size = array.stop - max(run.start, array.start), array.stop - array.start
    pruned = max(array.row, min(_MOST_PRUNED_ROWS * array.row, size // 4))
    return zeros == size > array.padding or zeros > max(pruned, array.padding) + _BY_CHANCE
