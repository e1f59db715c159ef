"""A few threads that take tasks in order and stop at the first failure."""

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from weightferry.tensors import Reader
from weightferry.tensors.checksums import ChecksumLedger
from weightferry.tensors.dtypes import Bits
from weightferry.tensors.memory import allocate
from weightferry.tensors.windows import Windows

Task = TypeVar("Task")


class Worker:
    """What one thread keeps from task to task."""

    def __init__(self, windows: Windows, checksums: ChecksumLedger) -> None:
        self.reader = Reader(windows, checksums)
        self._buffer: Bits = np.empty(0, np.uint8)

    def buffer(self, size: int) -> Bits:
        if len(self._buffer) < size:
            self._buffer = allocate(size)
        return self._buffer[:size]


class Crew:
    def __init__(self, threads: int, window_bytes: int) -> None:
        windows, self.checksums = Windows(window_bytes), ChecksumLedger()
        self._workers = [Worker(windows, self.checksums) for _ in range(threads)]

    def run(
        self,
        work: Callable[[Task, Worker], None],
        tasks: Iterable[Task],
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns or raises only when no thread is at work, so that the caller may clean up."""
        queue, lock = iter(tasks), threading.Lock()
        failures: list[BaseException] = []

        def serve(worker: Worker) -> None:
            try:
                while not failures:
                    with lock:
                        task = next(queue, None)
                    if task is None:
                        return
                    work(task, worker)
            except BaseException as error:
                failures.append(error)
                on_failure()

        # Ctrl-C interrupts only the calling thread, which holds no lock that the others need.
        threads = [threading.Thread(target=serve, args=[worker]) for worker in self._workers]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException as interruption:
            failures.insert(0, interruption)
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
        if failures:
            raise failures[0]
