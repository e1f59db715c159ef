"""The rows that make a vocabulary divisible.

Megatron's softmax runs over the padding too. A row of zeros has the logit 0, which beats every
real token of a model whose logits lie far below zero, as GPT-2's do. The mean row has the mean
logit, so the padding takes at most (padding rows / real rows) of the probability.
"""

import numpy as np

from weightferry.tensors.arithmetic import from_floats, load
from weightferry.tensors.dtypes import Bits
from weightferry.tensors.reader import Reader
from weightferry.tensors.tensor import Concatenated, Shape, Tensor

_BLOCK = 1 << 20  # elements
# Of a larger matrix, this many evenly spaced blocks stand for all. Reading a whole head a second
# time would slow a conversion by a tenth or more, and hardly move the mean.
_MOST_BLOCKS = 64


class MeanRows(Tensor):
    """`count` rows, each the mean row of `matrix`."""

    __slots__ = ("_matrix", "_row")

    def __init__(self, matrix: Tensor, count: int) -> None:
        super().__init__((count, matrix.shape[1]), matrix.dtype)
        self._matrix = matrix
        self._row: Bits | None = None

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        # There is no lock, because a reader may wait for another thread's window. Threads that
        # arrive together each compute the same row.
        if self._row is None:
            self._row = _mean_row(self._matrix, reader)
        out[...] = self._row[start[1] : start[1] + out.shape[1]]


class Padded(Concatenated):
    """A matrix followed by copies of its mean row, `rows` rows in all."""

    __slots__ = ("real_rows",)

    def __init__(self, matrix: Tensor, rows: int) -> None:
        self.real_rows = matrix.shape[0]
        super().__init__([matrix, MeanRows(matrix, rows - self.real_rows)], axis=0)


def _mean_row(matrix: Tensor, reader: Reader) -> Bits:
    """The blocks and their order depend on the shape alone, so the bytes are always the same."""
    rows, width = matrix.shape
    height = max(1, _BLOCK // width)
    step = max(height, -(-rows // _MOST_BLOCKS))
    total, counted = np.zeros(width, np.float64), 0
    with np.errstate(invalid="ignore"):
        for first in range(0, rows, step):
            count = min(height, rows - first)
            values = load(matrix, (first, 0), (count, width), reader)
            total += values((slice(0, count), slice(0, width))).sum(axis=0, dtype=np.float64)
            counted += count
    return from_floats(total / counted, matrix.dtype)
