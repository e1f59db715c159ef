"""Divides a memory ceiling between the plan, threads, waiting slabs and shared windows."""

import os
from contextlib import suppress
from typing import NamedTuple

from weightferry.engine.slabs import FILL_STEP
from weightferry.errors import UsageError
from weightferry.storage.disk import STAGING
from weightferry.units import MIB, round_up

DEFAULT_MEMORY = 512 * MIB
LEAST_MEMORY = 192 * MIB
BACKLOG = 48 * MIB  # about what two cores cast or transpose while one journal entry is flushed
INTERPRETER = 64 * MIB  # Python and the libraries that every command loads, and some slack
_SCRATCH = 4 * FILL_STEP  # of one thread: for strided reads, and the operands of a cast
_LEAST_WINDOWS = 16 * MIB
_MOST_THREADS = 32


class Budget(NamedTuple):
    """How many threads a run uses, and how much memory they may share."""

    threads: int
    window_bytes: int
    waiting_slabs: int = 0  # how many may wait for the storage, filled

    @staticmethod
    def least(slab_size: int, held: int) -> int:
        """The lowest ceiling that leaves room for one thread."""
        return round_up(INTERPRETER + held + slab_size + _SCRATCH + STAGING + _LEAST_WINDOWS, MIB)

    @classmethod
    def divide(
        cls,
        memory: int,
        threads: int | None,
        slab_size: int,
        *,
        held: int = 24 * MIB,
        peak: int = 0,
        remote: bool = False,
        backlog: int = 0,
    ) -> "Budget":
        """Share out a ceiling of `memory` bytes, or refuse one that cannot be kept.

        `held` is what the plan and the run's own records take, and `peak` the most that the process
        has taken so far. Filled slabs may take up to `backlog` bytes while they wait.
        """
        least = max(cls.least(slab_size, held), peak)
        if memory < max(least, LEAST_MEMORY):
            # `held` and `peak` are measured, so the next run may need a little more than this one.
            enough = round_up(least + least // 20 + 8 * MIB, MIB)
            raise UsageError(
                f"For this checkpoint, --max-memory must be {enough // MIB}MiB or more."
                if enough > LEAST_MEMORY
                else f"--max-memory must be at least {LEAST_MEMORY // MIB}MiB."
            )
        if threads is not None and threads < 1:
            raise UsageError("--threads must be at least 1.")
        available = memory - INTERPRETER - held
        per_thread = slab_size + _SCRATCH + (0 if remote else STAGING)
        # Twice the cores, because each thread spends about half its time waiting for the disk.
        usual = _MOST_THREADS if remote else min(max(2 * cores(), 4), _MOST_THREADS)
        share = available * 3 // 5  # which leaves windows room for the largest expert matrices
        threads = max(1, min(threads or usual, share // per_thread))
        spare = max(0, share - threads * per_thread) if threads > 1 else 0
        waiting = min(backlog, spare) // slab_size
        return cls(threads, available - threads * per_thread - waiting * slab_size, waiting)


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):  # honours a Slurm allocation
        with suppress(OSError):
            return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
