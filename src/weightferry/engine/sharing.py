"""Finds the blocks of an output that are blocks of a source file, and so need not be written."""

from collections.abc import Iterator

from weightferry.plan import OutputFile, Plan
from weightferry.storage.target import Clone, Target
from weightferry.tensors.tensor import LEAST_RUN
from weightferry.units import BLOCK, round_up


def clones(file: OutputFile, start: int, stop: int, *, guess: bool = False) -> Iterator[Clone]:
    """Those within a range of the file, in order."""
    for (offset, _, tensor, *_), low, high in file.extents_in(start, stop):
        if isinstance(tensor, bytes) or high - low < LEAST_RUN:
            continue
        width = tensor.dtype.itemsize
        first, count = (low - offset) // width, (high - low) // width
        for element, run in tensor.stored_runs(first, count, guess=guess):
            at = offset + element * width
            begin, end = round_up(at, BLOCK), (at + run.size) // BLOCK * BLOCK
            if (run.offset - at) % BLOCK == 0 and end - begin >= LEAST_RUN:
                yield Clone(begin, end - begin, run.file, run.offset + begin - at)


def shared_bytes(plan: Plan, target: Target) -> int:
    """As a run shares them, slab by slab."""
    total = 0
    for file in plan.files if plan.size >= LEAST_RUN and target.can_clone() else ():
        step = target.slab_size(file.size)
        for start in range(0, file.size, step):
            found = clones(file, start, start + step, guess=True)
            total += sum(clone.size for clone in found if target.can_clone(clone.source))
    return total
