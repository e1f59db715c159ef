"""Runs the plan's checks that two tensors are equal, a piece at a time."""

from collections.abc import Iterable, Iterator

import numpy as np

from weightferry.errors import RefusedError
from weightferry.plan import Check
from weightferry.tensors import Reader
from weightferry.tensors.arithmetic import to_floats

_PIECE = 1 << 19  # elements


def pieces(checks: Iterable[Check]) -> Iterator[Check]:
    for first, second, complaint in checks:
        if first.shape != second.shape:
            raise RefusedError(complaint)
        first, second = first.flatten(), second.flatten()
        for start in range(0, first.size, _PIECE):
            length = min(_PIECE, first.size - start)
            yield Check(first.narrow(0, start, length), second.narrow(0, start, length), complaint)


def enforce(check: Check, reader: Reader) -> None:
    first, second = check.first.read(reader), check.second.read(reader)
    if check.first.dtype is check.second.dtype and np.array_equal(first, second):
        return
    values = to_floats(first, check.first.dtype), to_floats(second, check.second.dtype)
    if not np.array_equal(*values, equal_nan=True):
        with np.errstate(all="ignore"):  # fmax passes over what is not a number
            gap = np.fmax.reduce(np.abs(values[0] - values[1]))
            largest = np.fmax.reduce(np.abs(values[0]))
        raise RefusedError(
            f"{check.complaint} The values differ by up to {gap:.3g}, and are up to "
            f"{largest:.3g} in size."
        )
