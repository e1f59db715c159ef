"""Large buffers, without a page fault for each use of them."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from weightferry.units import MIB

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
