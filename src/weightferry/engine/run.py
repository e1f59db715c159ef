"""Executes a plan: every task that an earlier run has not done, then the commit."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

from weightferry.engine.budget import Budget
from weightferry.engine.executor import Executor
from weightferry.engine.journal import Journal, Progress
from weightferry.engine.schedule import Schedule, Slab
from weightferry.errors import Preempted, StorageError, UsageError, despite_interrupts
from weightferry.plan import Plan
from weightferry.storage.target import OutageError, Target


def execute(
    plan: Plan,
    target: Target,
    budget: Budget,
    progress: Progress | None = None,
    verify: Callable[[], None] | None = None,
    *,
    fingerprint: str = "",
    ray: str | None = None,
) -> int:
    """Write the plan to the target, and commit it.

    An earlier run with the same `fingerprint` is resumed. Returns the bytes taken over from it.
    """
    schedule, journal, resumed = Schedule(plan, target.slab_size), None, 0
    show_progress = progress or (lambda done, total: None)
    sizes = {file.name: file.size for file in plan.files}
    try:
        writer = target.begin(sizes, fingerprint or os.urandom(16).hex())
        if writer is None:
            return plan.size
        executor = Executor(schedule, writer, budget)
        journal = Journal(schedule, executor, target)
        resumed = journal.recorded_bytes
        show_progress(resumed, plan.size)
        if ray is None:
            _perform_here(schedule, executor, journal, show_progress)
        else:
            from weightferry.engine import cluster

            cluster.perform(ray, schedule, writer, budget, executor, journal, show_progress)
        assert next(journal.pending(), None) is None
        executor.finish_source_crcs()
        if verify:
            verify()
        target.commit(journal.receipts)
    except BaseException as stop:
        keep = isinstance(stop, Preempted | OutageError)
        try:
            if journal and isinstance(stop, Preempted):
                with suppress(StorageError, UsageError):
                    journal.record_progress()
            if journal:
                # A mistyped option or a full disk must not cost what an earlier run did.
                curable = isinstance(stop, UsageError | StorageError | MemoryError) and resumed > 0
                keep = curable or (keep and journal.recorded_bytes > 0)
        finally:
            despite_interrupts(target.suspend if keep else target.abandon)
        raise
    return resumed


def _perform_here(
    schedule: Schedule, executor: Executor, journal: Journal, show_progress: Progress
) -> None:
    done, total, lock = journal.recorded_bytes, schedule.plan.size, threading.Lock()

    def after_each(task: int) -> None:
        nonlocal done
        journal.count(task)
        if isinstance(slab := schedule[task], Slab):
            with lock:
                done += slab.size
                show_progress(done, total)

    executor.perform(journal.pending(), after_each)
    journal.record_progress()
