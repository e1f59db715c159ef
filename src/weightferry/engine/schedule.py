"""A plan as numbered tasks: the pieces of its checks, then the slabs of its files.

The numbers follow from the plan alone, so a journal or another machine can refer to them.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from weightferry.engine import comparing
from weightferry.plan import Check, Plan


class Slab(NamedTuple):
    """A range of one output file, a few MiB long, that is filled in memory and written at once."""

    file: int  # its index in the plan
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Schedule:
    """The list of all tasks of a plan. A task is an index into it, and gives a check or a slab."""

    def __init__(self, plan: Plan, slab_size: Callable[[int], int]) -> None:
        self.plan = plan
        self._checks = list(comparing.pieces(plan.checks))
        self._slab_sizes = [slab_size(file.size) for file in plan.files]
        self._files, self._starts = array("q"), array("q")
        self._begins_step = bytearray(b"\1" * len(self._checks))
        groups = defaultdict(list)
        for index, file in enumerate(plan.files):
            groups[file.group].append(index)
        for group in groups.values():
            self._add_in_step(group)

    def _add_in_step(self, group: list[int]) -> None:
        """Slabs that share a window must be neighbours, so a group's files advance together."""
        size = max(self._slab_sizes[index] for index in group)
        start = 0
        while group := [index for index in group if start < self.plan.files[index].size]:
            begins = True
            for index in group:
                step, stop = self._slab_sizes[index], min(start + size, self.plan.files[index].size)
                for offset in range(-(-start // step) * step, stop, step):
                    self._files.append(index)
                    self._starts.append(offset)
                    self._begins_step.append(begins)
                    begins = False
            start += size

    def __len__(self) -> int:
        return len(self._begins_step)

    def __getitem__(self, task: int) -> Check | Slab:
        if task < len(self._checks):
            return self._checks[task]
        file, start = self._files[task - len(self._checks)], self._starts[task - len(self._checks)]
        return Slab(file, start, min(start + self._slab_sizes[file], self.plan.files[file].size))

    def weight(self, task: int) -> int:
        """The bytes that a task writes, or that it compares."""
        work = self[task]
        return work.size if isinstance(work, Slab) else work.first.nbytes

    def batches(self, tasks: Iterable[int], size: int) -> Iterator[list[int]]:
        """Neighbouring tasks of about `size` bytes, never parting slabs that share their rows."""
        batch: list[int] = []
        held = 0
        for task in tasks:
            if held >= size and self._begins_step[task]:
                yield batch
                batch, held = [], 0
            batch.append(task)
            held += self.weight(task)
        if batch:
            yield batch
