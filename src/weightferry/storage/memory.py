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
    """An aligned buffer, whose memory returns to the system as soon as it is dropped.

    malloc would keep it in the thread's arena. The buffer is on huge pages, because a direct read
    or write has to pin every page that it uses.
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
    """Make glibc reuse the memory of NumPy's temporaries, which it would fault in afresh each time.

    It keeps freed blocks up to the size of the largest that it has seen freed.
    """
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
