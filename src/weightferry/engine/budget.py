"""Divides a memory ceiling between threads and shared windows."""

import os
from typing import NamedTuple

from weightferry.errors import UsageError
from weightferry.units import MIB

DEFAULT_MEMORY = 512 * MIB
LEAST_MEMORY = 192 * MIB
_INTERPRETER = 80 * MIB  # Python, the libraries and the plan
_SLABS_PER_THREAD = 4  # the slab itself, scratch for strided reads, and the operands of a cast


class Budget(NamedTuple):
    threads: int
    window_bytes: int

    @classmethod
    def divide(cls, memory: int, threads: int | None, slab_size: int) -> "Budget":
        if memory < LEAST_MEMORY:
            raise UsageError(f"--max-memory must be at least {LEAST_MEMORY // MIB}MiB.")
        if threads is not None and threads < 1:
            raise UsageError("--threads must be at least 1.")
        available, per_thread = memory - _INTERPRETER, _SLABS_PER_THREAD * slab_size
        # Twice the cores, because each thread spends about half its time waiting for the disk.
        threads = threads or min(max(2 * _cores(), 4), 32)
        threads = max(1, min(threads, available * 3 // 5 // per_thread))
        return cls(threads, available - threads * per_thread)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # honours a Slurm allocation
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
