"""Finds long runs of zero bytes in a local file, without reading all of it.

A downloader may give a file its full size first. What it then fails to fetch reads as zeros.
"""

import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

from weightferry.units import BLOCK, MIB

_SAMPLES = 8  # places that are read, to find zeros that are not stored as a hole
_TAIL = 64  # the last sample begins this many bytes before the end of the file


class ZeroRun(NamedTuple):
    """A range of a file in which every byte is zero."""

    start: int
    stop: int
    is_hole: bool  # whether the file system says that some of it is not stored


def find(descriptor: int, size: int) -> Iterator[ZeroRun]:
    """Every run around a hole, and those that a few samples meet. Each is given at full length."""
    last = max(0, size - _TAIL)
    samples = [last * number // _SAMPLES for number in range(1, _SAMPLES + 1)]
    reached, hole = 0, _next_hole(descriptor, 0, size)
    while (at := min([hole, *(sample for sample in samples if sample >= reached)])) < size:
        stop = _end_of_zeros(descriptor, at, size)
        if stop >= min(at + BLOCK, size):
            yield ZeroRun(_start_of_zeros(descriptor, at), stop, hole < stop)
        reached = stop + 1
        if hole < reached:
            hole = _next_hole(descriptor, reached, size)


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
