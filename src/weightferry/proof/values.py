"""Compares pairs of tensors value by value, reading each once."""

import threading
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from weightferry.engine import Progress
from weightferry.engine.workers import Worker
from weightferry.proof.passes import PIECE, Pass, runs
from weightferry.tensors import DType, Tensor
from weightferry.tensors.arithmetic import BLOCK, Floats, to_floats
from weightferry.tensors.dtypes import Bits

Key = TypeVar("Key")


class Tolerance(NamedTuple):
    """A value b passes for a if |a - b| <= absolute + relative * |a|."""

    absolute: float = 0.0
    relative: float = 0.0


class Gap(NamedTuple):
    """How two tensors differ. A NaN is infinitely far from any number, and equal to a NaN."""

    largest: float = 0.0
    at: int = 0  # the flat index of the first such error
    beyond: int = 0  # how many values are outside the tolerance

    def joined(self, other: "Gap") -> "Gap":
        worst = max(self, other, key=lambda gap: (gap.largest, -gap.at))
        return Gap(worst.largest, worst.at, self.beyond + other.beyond)


def paired(
    first: Mapping[Key, Tensor], second: Mapping[Key, Tensor]
) -> dict[Key, tuple[Tensor, Tensor]]:
    """The tensors that both have, in one shape."""
    return {
        key: (tensor, other)
        for key, tensor in first.items()
        if (other := second.get(key)) and other.shape == tensor.shape
    }


def gaps(
    pairs: Mapping[Key, tuple[Tensor, Tensor]],
    tolerance: Tolerance,
    reading: Pass,
    progress: Progress | None = None,
) -> dict[Key, Gap]:
    """Those of the pairs whose values are not all equal, in the order given."""
    found: dict[Key, Gap] = {}
    done, total = 0, sum(first.nbytes + second.nbytes for first, second in pairs.values())
    lock = threading.Lock()

    def pieces() -> Iterator[tuple[Key, Tensor, Tensor, slice]]:
        for key, pair in pairs.items():
            first, second = (tensor.flatten() for tensor in pair)
            for run in runs(first.size, max(first.dtype.itemsize, second.dtype.itemsize)):
                yield key, first, second, run

    def compare(piece: tuple[Key, Tensor, Tensor, slice], worker: Worker) -> None:
        nonlocal done
        key, first, second, run = piece
        buffer, count = worker.buffer(2 * PIECE), run.stop - run.start
        ours = buffer[:PIECE].view(first.dtype.bits)[:count]
        theirs = buffer[PIECE:].view(second.dtype.bits)[:count]
        first.fill((run.start,), ours, worker.reader)
        second.fill((run.start,), theirs, worker.reader)
        gap = _gap(ours, first.dtype, theirs, second.dtype, tolerance)
        with lock:
            if gap.largest:
                found[key] = found.get(key, Gap()).joined(gap._replace(at=run.start + gap.at))
            done += ours.nbytes + theirs.nbytes
            if progress:
                progress(done, total)

    reading.run(compare, pieces())
    return {key: found[key] for key in pairs if key in found}


def _gap(ours: Bits, our_type: DType, theirs: Bits, their_type: DType, tolerance: Tolerance) -> Gap:
    gap, word = Gap(), ours.dtype if ours.nbytes % 8 else np.dtype(np.uint64)
    if our_type is their_type and np.array_equal(ours.view(word), theirs.view(word)):
        return gap
    with np.errstate(invalid="ignore", over="ignore"):
        for start in range(0, len(ours), BLOCK):
            block = slice(start, start + BLOCK)
            first, second = to_floats(ours[block], our_type), to_floats(theirs[block], their_type)
            gap = gap.joined(_gap_of_values(first, second, tolerance, start))
    return gap


def _gap_of_values(first: Floats, second: Floats, tolerance: Tolerance, start: int) -> Gap:
    """Overwrites `first`, which is quicker than a fresh array for each step."""
    errors = first - second
    np.abs(errors, out=errors)
    at = errors.argmax()  # that of a NaN, if there is one
    if not np.isfinite(errors[at]):
        errors[np.isnan(errors)] = np.inf
        errors[(first == second) | (np.isnan(first) & np.isnan(second))] = 0
        first, at = np.nan_to_num(first, posinf=0, neginf=0), errors.argmax()
    gap = Gap(float(errors[at]), start + int(at))
    if gap.largest <= tolerance.absolute:
        return gap
    allowed: float | Floats = tolerance.absolute
    if tolerance.relative:
        allowed = np.abs(first, out=first)
        allowed *= tolerance.relative
        allowed += tolerance.absolute
    return gap._replace(beyond=int(np.count_nonzero(errors > allowed)))
