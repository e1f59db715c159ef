"""Large buffers, and how much memory this process has."""

import mmap
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightferry.units import KIB, MIB

_HUGE_PAGE = 2 * MIB


def allocate(size: int) -> NDArray[np.uint8]:
    """Aligned bytes that go back when dropped, which malloc's per-thread arenas would not ensure.

    They are on huge pages: a direct read or write pins every page that it uses.
    """
    try:
        memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(error.strerror) from error
    if size >= _HUGE_PAGE:
        with suppress(AttributeError, OSError):  # Linux only, and it can be compiled out
            memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    return whole[-whole.ctypes.data % _HUGE_PAGE :][:size]


def keep_temporaries() -> None:
    """glibc gives freed memory back, to be faulted in again, until it has seen this much freed."""
    np.empty(8 * MIB, np.uint8)


class Resident(NamedTuple):
    """The bytes of this process that are in memory."""

    now: int
    peak: int


def resident() -> Resident:
    try:
        status = Path("/proc/self/status").read_bytes()
        sizes = (status.split(key)[1].split()[0] for key in (b"\nVmRSS:", b"\nVmHWM:"))
        return Resident(*(int(size) * KIB for size in sizes))
    except (OSError, IndexError):  # macOS and some sandboxes tell only the peak
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else KIB
        return Resident(peak, peak)
