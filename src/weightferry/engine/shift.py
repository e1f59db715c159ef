"""Performs tasks on the threads of one process, and reports what came of them."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator

import msgspec

from weightferry.engine import comparing
from weightferry.engine.budget import Budget
from weightferry.engine.schedule import Schedule, Slab
from weightferry.engine.slabs import SlabbedFile
from weightferry.engine.workers import Crew, Worker
from weightferry.storage.location import at_once
from weightferry.storage.target import Writer
from weightferry.tensors.checksums import ChecksumLedger, Run, Sums

_COSTLY_RATE = 2.2e9  # bytes for each second of CPU time. Slabs that are only moved fill faster.


class News(msgspec.Struct):
    """Durable progress. It is a line of the journal, and what a Ray task returns."""

    done: list[tuple[int, str]] = []  # tasks, with their receipts
    output_crcs: list[tuple[int, list[Run]]] = []  # by the index of the file
    source_crcs: list[Sums] = []


class Shift:
    def __init__(self, schedule: Schedule, writer: Writer, budget: Budget) -> None:
        self._schedule = schedule
        self._writer = writer
        self._checksums = ChecksumLedger(shared=True)
        self._crew = Crew(budget.threads, budget.window_bytes, self._checksums)
        self._files = [SlabbedFile(file) for file in schedule.plan.files]
        self._changed = threading.Condition()
        self._filling: set[int] = set()
        self._news = News()
        self._unflushed: set[str] = set()
        self._lag = 0.0  # seconds by which the latest slabs have fallen behind `_COSTLY_RATE`

    def learn(self, news: News) -> None:
        """Take in the CRCs from an earlier run or another machine."""
        with self._changed:
            for file, runs in news.output_crcs:
                self._files[file].learn(runs)
        self._checksums.absorb(news.source_crcs)

    def briefing(self, tasks: Iterable[int]) -> News:
        """What another shift should `learn` before it is given these tasks."""
        slabs = (work for task in tasks if isinstance(work := self._schedule[task], Slab))
        known = ((file, self._files[file].known_for(start, stop)) for file, start, stop in slabs)
        return News(output_crcs=[(file, runs) for file, runs in known if runs])

    def perform(self, tasks: Iterable[int], after_each: Callable[[int], None]) -> None:
        """Tasks come in ascending order. A slab that holds a CRC of bytes which are neither among
        them nor learnt is summed but not written, and stays to be done."""

        def taken() -> Iterator[int]:
            for task in tasks:
                with self._changed:
                    self._filling.add(task)
                yield task

        def work(task: int, worker: Worker) -> None:
            if (receipt := self._perform(task, worker)) is not None:
                with self._changed:
                    self._news.done.append((task, receipt))
                after_each(task)

        self._crew.run(work, taken())

    def _perform(self, task: int, worker: Worker) -> str | None:
        started = time.thread_time()
        try:
            self._read(task, worker)
        finally:
            with self._changed:
                self._filling.remove(task)
                self._changed.notify_all()
        if not isinstance(slab := self._schedule[task], Slab):
            return ""
        owner, out = self._files[slab.file], worker.buffer(slab.stop - slab.start)
        with self._changed:
            while not owner.insert_crcs(slab.start, out):
                # Earlier slabs never wait for this one.
                if min(self._filling, default=task) >= task:
                    return None
                self._changed.wait()
            self._lag = 0.9 * self._lag + time.thread_time() - started - len(out) / _COSTLY_RATE
        receipt = self._writer.write(owner.file.name, slab.start, out.data, costly=self._lag > 0)
        with self._changed:
            self._unflushed.add(owner.file.name)
        return receipt

    def _read(self, task: int, worker: Worker) -> None:
        work, reader = self._schedule[task], worker.reader
        reader.task = task
        with reader.windows.turn() as reader.turn:
            if not isinstance(work, Slab):
                comparing.enforce(work, reader)
                return
            owner = self._files[work.file]
            runs = owner.fill(work.start, worker.buffer(work.stop - work.start), reader)
        if runs:
            with self._changed:
                owner.learn(runs)
                self._news.output_crcs.append((work.file, runs))

    def news(self) -> News:
        """Make durable what was done since the last call, and say what that is."""
        with self._changed:
            news, self._news = self._news, News()
            names, self._unflushed = self._unflushed, set()
        news.source_crcs = self._checksums.news()
        at_once(self._writer.flush, names)  # a drive serves waiting flushes with one
        return news

    def finish_source_crcs(self) -> None:
        self._checksums.finish(repeat=lambda task: self._crew.run(self._read, [task]))
