"""Which tasks are done. The target keeps the record, so that a later run can carry on."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec

from weightferry.engine.executor import Executor, JournalEntry
from weightferry.engine.schedule import Schedule, Slab
from weightferry.storage.target import Target
from weightferry.units import MIB

Progress = Callable[[int, int], None]  # bytes written so far, and in all

# Each entry costs a flush, which must end before the backlog of filled slabs is full.
_ENTRY_BYTES = 112 * MIB
_MOST_UNRECORDED = 640 * MIB  # with the slabs in flight, a kill loses under 1 GB
_ENTRY_SECONDS = 2


class Journal:
    """Keeps track of the tasks that are done, in this run and in the runs that it resumes.

    Every few seconds it has the executor flush its writes, and adds an entry to the target.
    """

    def __init__(self, schedule: Schedule, executor: Executor, target: Target) -> None:
        self._schedule = schedule
        self._executor = executor
        self._target = target
        self._done = bytearray(len(schedule))
        self._recording = threading.Lock()
        self._counting = threading.Lock()
        self._unrecorded = 0
        self._last_entry_time = time.monotonic()
        self._failure: Exception | None = None
        self.receipts: dict[str, dict[int, str]] = defaultdict(dict)
        self.recorded_bytes = 0
        for line in target.history():
            with suppress(msgspec.DecodeError):  # a kill cut it short, so its tasks are redone
                entry = msgspec.json.decode(line, type=JournalEntry)
                executor.add_crcs(entry)
                self._mark(entry)

    def pending(self) -> Iterator[int]:
        return (task for task, done in enumerate(self._done) if not done)

    def count(self, task: int) -> None:
        """Count a finished task, and add an entry if one is due. Any thread may call this."""
        with self._counting:
            self._unrecorded += self._schedule.weight(task)
        if self._is_due() and self._recording.acquire(self._unrecorded >= _MOST_UNRECORDED):
            try:
                if self._is_due():
                    self.record_progress()
            finally:
                self._recording.release()

    def _is_due(self) -> bool:
        waited = time.monotonic() - self._last_entry_time
        return self._unrecorded >= _ENTRY_BYTES or waited >= _ENTRY_SECONDS

    def record_progress(self) -> None:
        # Once an entry has failed, no later one can be trusted. Its CRCs are lost, and the system
        # reports a failed write to only one flush.
        if self._failure:
            raise self._failure
        with self._counting:
            gathered, self._last_entry_time = self._unrecorded, time.monotonic()
        try:
            if (entry := self._executor.flush()) != JournalEntry():
                self.record(entry)
        except Exception as failure:
            self._failure = failure
            raise
        with self._counting:
            self._unrecorded -= gathered

    def record(self, entry: JournalEntry) -> None:
        self._target.record(msgspec.json.encode(entry))
        self._mark(entry)

    def _mark(self, entry: JournalEntry) -> None:
        for task, receipt in entry.done:
            if isinstance(slab := self._schedule[task], Slab) and not self._done[task]:
                self.recorded_bytes += slab.size
                if receipt:
                    self.receipts[self._schedule.plan.files[slab.file].name][slab.start] = receipt
            self._done[task] = True
