"""Executes a plan: checks first, then every slab once, then the commit."""

import threading
from collections.abc import Callable

from weightferry.engine import comparing, slabs
from weightferry.engine.budget import Budget
from weightferry.engine.slabs import Slab
from weightferry.engine.workers import Crew, Worker
from weightferry.plan import Check, Plan
from weightferry.storage.target import Target

Progress = Callable[[int, int], None]  # bytes written so far, and in all


def execute(
    plan: Plan,
    target: Target,
    budget: Budget,
    progress: Progress | None = None,
    verify: Callable[[], None] | None = None,
) -> None:
    crew = Crew(budget.threads, budget.window_bytes)
    try:
        target.begin({file.name: file.size for file in plan.files})
        crew.run(_enforce, comparing.pieces(plan.checks))
        _write(plan, target, crew, progress or (lambda done, total: None))
        crew.checksums.finish()
        crew.run(lambda file, _: target.finish(file.name), plan.files)
        if verify:
            verify()
        target.commit()
    except BaseException:
        target.abandon()
        raise


def _enforce(check: Check, worker: Worker) -> None:
    reader = worker.reader
    with reader.windows.turn() as reader.turn:
        comparing.enforce(check, reader)


def _write(plan: Plan, target: Target, crew: Crew, progress: Progress) -> None:
    files = slabs.cut(plan.files, target.slab_size)
    done, total, lock = 0, plan.size, threading.Lock()

    def write_slab(slab: Slab, worker: Worker) -> None:
        nonlocal done
        out, reader = worker.buffer(slab.stop - slab.start), worker.reader
        with reader.windows.turn() as reader.turn:
            slab.owner.fill(slab.start, out, reader)
        slab.owner.insert_crcs(slab.start, out)
        target.write(slab.owner.file.name, slab.start, out.data)
        with lock:
            done += len(out)
            progress(done, total)

    def abort() -> None:
        for file in files:
            file.abort()

    progress(done, total)
    crew.run(write_slab, slabs.in_order(files), abort)
