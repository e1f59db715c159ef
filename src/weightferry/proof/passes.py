"""Reads tensors with the engine's threads and shared windows, and checks their CRCs on the way."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from weightferry.engine import Budget, comparing
from weightferry.engine.workers import Worker, WorkerPool
from weightferry.plan import Check
from weightferry.storage import Location
from weightferry.tensors import Reader, Tensor
from weightferry.tensors.dtypes import Bits
from weightferry.units import MIB

Task = TypeVar("Task")

MEMORY = 256 * MIB
PIECE = 4 * MIB  # of one tensor at a time


def runs(size: int, itemsize: int) -> Iterator[slice]:
    """Cuts `size` elements into pieces."""
    step = PIECE // itemsize
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


class Pass:
    """One reading of some sources, at whose end their CRCs are checked."""

    def __init__(
        self, sources: Iterable[Location], threads: int | None = None, memory: int = MEMORY
    ) -> None:
        remote = any(source.remote for source in sources)
        budget = Budget.divide(memory, threads, 2 * PIECE, remote=remote)
        self._pool = WorkerPool(budget.threads, budget.window_bytes)
        self.reader = Reader(checksums=self._pool.checksums)  # for the calling thread

    def run(self, work: Callable[[Task, Worker], None], tasks: Iterable[Task]) -> None:
        def take_turn(task: Task, worker: Worker) -> None:
            with worker.reader.windows.turn() as worker.reader.turn:
                work(task, worker)

        self._pool.run(take_turn, tasks)

    def enforce(self, checks: Sequence[Check]) -> None:
        if checks:
            self.run(lambda check, w: comparing.enforce(check, w.reader), comparing.pieces(checks))

    def read(self, tensor: Tensor) -> Bits:
        out = np.empty(tensor.shape, tensor.dtype.bits)
        self.read_into(tensor, out)
        return out

    def read_into(self, tensor: Tensor, out: Bits) -> None:
        """`out` is contiguous, and has the shape of the tensor."""
        if tensor.nbytes > PIECE:
            flat, values = tensor.flatten(), out.reshape(-1)
            self.run(
                lambda run, worker: flat.fill((run.start,), values[run], worker.reader),
                runs(tensor.size, out.itemsize),
            )
        elif tensor.size:
            tensor.fill((0,) * out.ndim, out, self.reader)

    def finish(self) -> None:
        self._pool.checksums.finish()
