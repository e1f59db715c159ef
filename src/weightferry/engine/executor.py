"""Performs tasks on the threads of one process, and reports what came of them."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import msgspec

from weightferry.engine import comparing, sharing
from weightferry.engine.backlog import Backlog
from weightferry.engine.budget import Budget
from weightferry.engine.schedule import Schedule, Slab
from weightferry.engine.slabs import SlabbedFile
from weightferry.engine.workers import Worker, WorkerPool
from weightferry.storage.overlap import at_once
from weightferry.storage.target import Writer
from weightferry.tensors import Reader
from weightferry.tensors.checksums import ChecksumLedger, Run, Sums
from weightferry.tensors.dtypes import Bits


class JournalEntry(msgspec.Struct):
    """Tasks whose bytes are safely stored, and the CRCs that they computed.

    It is one line of the journal, and it is what a Ray task returns.
    """

    done: list[tuple[int, str]] = []  # tasks, with their receipts
    output_crcs: list[tuple[int, list[Run]]] = []  # by the index of the file
    source_crcs: list[Sums] = []


class Executor:
    """Runs tasks of a schedule on the threads of one process.

    For each slab it reads the source, inserts the CRCs that zip files need, and writes the result.
    A local run has one executor, and a run on Ray has one for each batch of tasks.
    """

    def __init__(self, schedule: Schedule, writer: Writer, budget: Budget) -> None:
        self._schedule = schedule
        self._writer = writer
        self._budget = budget
        self._checksums = ChecksumLedger(shared=True)
        self._pool = WorkerPool(budget.threads, budget.window_bytes, self._checksums)
        self._files = [SlabbedFile(file) for file in schedule.plan.files]
        self._changed = threading.Condition()
        self._filling: set[int] = set()
        self._unreported = JournalEntry()
        self._unflushed: set[str] = set()

    def add_crcs(self, entry: JournalEntry) -> None:
        """Take in the CRCs from an earlier run or another machine."""
        with self._changed:
            for file, runs in entry.output_crcs:
                self._files[file].add_crcs(runs)
        self._checksums.absorb(entry.source_crcs)

    def crcs_needed_by(self, tasks: Iterable[int]) -> JournalEntry:
        """The CRCs that an executor on another machine must know to write these tasks."""
        slabs = (work for task in tasks if isinstance(work := self._schedule[task], Slab))
        known = ((file, self._files[file].known_for(start, stop)) for file, start, stop in slabs)
        return JournalEntry(output_crcs=[(file, runs) for file, runs in known if runs])

    def perform(self, tasks: Iterable[int], after_each: Callable[[int], None]) -> None:
        """Run `tasks`, which must be in ascending order.

        A slab may hold the CRC of bytes that are in other tasks. If that CRC is not known yet, the
        slab's own CRCs are computed, but it is not written and stays to be done.
        """

        def taken() -> Iterator[int]:
            for task in tasks:
                with self._changed:
                    self._filling.add(task)
                yield task

        backlog = Backlog(self._budget.waiting_slabs, writers=max(1, self._budget.threads // 2))

        def finish(task: int, receipt: str) -> None:
            with self._changed:
                self._unreported.done.append((task, receipt))
            after_each(task)

        def work(task: int, worker: Worker) -> None:
            if not isinstance(slab := self._schedule[task], Slab):
                with self._while_filling(task):
                    self._read(task, worker.reader, worker.buffer(0))
                finish(task, "")
                return
            with self._while_filling(task):
                buffer = backlog.buffer(slab.size)
                self._read(task, worker.reader, out := buffer[: slab.size])
            if self._insert_crcs(task, slab, out):
                backlog.add(buffer, lambda: finish(task, self._write(slab, out)))

        self._pool.run(work, taken())

    @contextmanager
    def _while_filling(self, task: int) -> Iterator[None]:
        """Later slabs wait for this task's CRCs until the block ends, even by an error."""
        try:
            yield
        finally:
            with self._changed:
                self._filling.remove(task)
                self._changed.notify_all()

    def _read(self, task: int, reader: Reader, out: Bits) -> None:
        """Make a check, or fill `out` with a slab."""
        work, reader.task = self._schedule[task], task
        with reader.windows.turn() as reader.turn:
            if not isinstance(work, Slab):
                comparing.enforce(work, reader)
            elif runs := self._files[work.file].fill(work.start, out, reader):
                with self._changed:
                    self._files[work.file].add_crcs(runs)
                    self._unreported.output_crcs.append((work.file, runs))

    def _insert_crcs(self, task: int, slab: Slab, out: Bits) -> bool:
        with self._changed:
            while not self._files[slab.file].insert_crcs(slab.start, out):
                # Earlier slabs never wait for this one.
                if min(self._filling, default=task) >= task:
                    return False
                self._changed.wait()
        return True

    def _write(self, slab: Slab, out: Bits) -> str:
        name = self._files[slab.file].file.name
        clones = sharing.clones(self._files[slab.file].file, slab.start, slab.stop)
        receipt = self._writer.write_sharing(name, slab.start, out.data, clones)
        with self._changed:
            self._unflushed.add(name)
        return receipt

    def flush(self) -> JournalEntry:
        """Flush what was written since the last call, and return the entry that records it."""
        with self._changed:
            entry, self._unreported = self._unreported, JournalEntry()
            names, self._unflushed = self._unflushed, set()
        entry.source_crcs = self._checksums.take_recorded()
        at_once(self._writer.flush, names)  # a drive merges flushes that wait together
        return entry

    def finish_source_crcs(self) -> None:
        """Check the CRCs of the source regions that the tasks read only in part."""

        def read(task: int, worker: Worker) -> None:
            self._read(task, worker.reader, worker.buffer(self._schedule.weight(task)))

        self._checksums.finish(repeat=lambda task: self._pool.run(read, [task]))
