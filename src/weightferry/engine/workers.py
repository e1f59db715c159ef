"""A few threads that take tasks in order and stop at the first failure."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from weightferry.errors import despite_interrupts
from weightferry.storage.memory import allocate, keep_temporaries
from weightferry.tensors import Reader
from weightferry.tensors.checksums import ChecksumLedger
from weightferry.tensors.dtypes import Bits
from weightferry.tensors.windows import Windows

Task = TypeVar("Task")


class Worker:
    """The reader and the buffer that one thread keeps from task to task."""

    def __init__(self, windows: Windows, checksums: ChecksumLedger) -> None:
        self.reader = Reader(windows, checksums)
        self._buffer: Bits = np.empty(0, np.uint8)

    def buffer(self, size: int) -> Bits:
        if len(self._buffer) < size:
            self._buffer = allocate(size)
        return self._buffer[:size]


class WorkerPool:
    """Threads that share one limit on buffered source rows, and one record of source CRCs."""

    def __init__(
        self, threads: int, window_bytes: int, checksums: ChecksumLedger | None = None
    ) -> None:
        keep_temporaries()
        windows, self.checksums = Windows(window_bytes), checksums or ChecksumLedger()
        self._workers = [Worker(windows, self.checksums) for _ in range(threads)]

    def run(self, work: Callable[[Task, Worker], None], tasks: Iterable[Task]) -> None:
        """Returns or raises only when no thread is at work, so that the caller may clean up."""
        queue, changed = iter(tasks), threading.Condition()
        failures: list[BaseException] = []
        busy, exhausted = 0, False

        def serve(worker: Worker) -> None:
            nonlocal busy, exhausted
            # With a larger buffer, NumPy would copy a broadcast row before each use. The setting
            # applies to this thread only.
            np.setbufsize(1024)
            with changed:
                busy += 1
            try:
                while not failures:
                    with changed:
                        task = next(queue, None)
                    if task is None:
                        exhausted = True
                        return
                    work(task, worker)
            except BaseException as error:
                failures.append(error)
            finally:
                with changed:
                    busy -= 1
                    changed.notify_all()

        # Not Thread.join: once Ctrl-C has interrupted it, Python 3.11 takes the thread for dead.
        def wait() -> None:
            with changed:
                changed.wait_for(lambda: not busy and (exhausted or failures))

        try:
            for worker in self._workers:
                threading.Thread(target=serve, args=[worker], daemon=True).start()
            wait()
        except BaseException as interruption:
            failures.append(interruption)
            despite_interrupts(wait)
        if failures:
            raise failures[0]
