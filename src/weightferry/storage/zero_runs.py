"""Finds long runs of zero bytes in a local file, without reading all of it.

A downloader may give a file its full size first. What it then fails to fetch reads as zeros.
"""

import errno
import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from weightferry.units import BLOCK, MIB

PROBE = 64  # a place is examined if it has this many zero bytes

_SEGMENTS = 8  # a sample is read at the end of each, to find zeros that are not stored as a hole


class ZeroRun(NamedTuple):
    """A range of a file in which every byte is zero."""

    start: int
    stop: int
    is_hole: bool = False  # whether the file system says that some of it is not stored

    @property
    def is_long(self) -> bool:
        return self.stop - self.start >= BLOCK


def find(descriptor: int, inner_ends: Collection[int] = ()) -> Iterator[ZeroRun]:
    """Every run around a hole, and those that a few samples meet. Each is given at full length.

    `inner_ends` are those of the files inside an archive. A run that reaches an end may be short.
    """
    size = os.fstat(descriptor).st_size
    ends = {size, *inner_ends}
    # One connection's gap ends where the next one began, give or take the rounding.
    borders = (size * number // _SEGMENTS - PROBE for number in range(1, _SEGMENTS))
    samples = sorted((max(0, end - PROBE) for end in (*ends, *borders)), reverse=True)
    hole = _next_hole(descriptor, 0, size)
    while (at := min([hole, *samples[-1:]])) < size:
        stop = _end_of_zeros(descriptor, at, size)
        if stop >= min(at + PROBE, size):
            run = ZeroRun(_start_of_zeros(descriptor, at), stop, hole < stop)
            if run.is_long or stop == size or at + PROBE in ends:
                yield run
        while samples and samples[-1] <= stop:
            samples.pop()
        if hole <= stop:
            hole = _next_hole(descriptor, stop + 1, size)


def around(descriptor: int, offset: int) -> ZeroRun:
    stop = _end_of_zeros(descriptor, offset, os.fstat(descriptor).st_size)
    return ZeroRun(_start_of_zeros(descriptor, offset), stop)


def _next_hole(descriptor: int, offset: int, size: int) -> int:
    try:
        return os.lseek(descriptor, offset, os.SEEK_HOLE)
    except (AttributeError, OSError):  # this system cannot say, or the offset is at the end
        return size


def _next_data(descriptor: int, offset: int, size: int) -> int:
    try:
        return os.lseek(descriptor, offset, os.SEEK_DATA)
    except AttributeError:
        return offset
    except OSError as error:
        return size if error.errno == errno.ENXIO else offset


def _end_of_zeros(descriptor: int, offset: int, size: int) -> int:
    step = BLOCK
    while (offset := _next_data(descriptor, offset, size)) < size:
        data = os.pread(descriptor, step, offset)
        if not data or data != bytes(len(data)):
            return offset + len(data) - len(data.lstrip(b"\0"))
        offset, step = offset + len(data), min(2 * step, MIB)
    return size


def _start_of_zeros(descriptor: int, offset: int) -> int:
    step = BLOCK
    while offset:
        start = max(0, offset - step)
        data = os.pread(descriptor, offset - start, start)
        if data != bytes(len(data)):
            return start + len(data.rstrip(b"\0"))
        offset, step = start, min(2 * step, MIB)
    return 0
