"""The rows that make a vocabulary divisible.

Megatron's softmax runs over the padding too. A row of zeros has the logit 0, which beats every
real token of a model whose logits lie far below zero, as GPT-2's do. The mean row has the mean
logit, so the padding takes at most (padding rows / real rows) of the probability.
"""

from itertools import chain

import numpy as np
from numpy.typing import NDArray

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

    __slots__ = ("_blocks", "_matrix", "_row", "_sums", "_unclaimed")

    def __init__(self, matrix: Tensor, count: int) -> None:
        rows, width = matrix.shape
        super().__init__((count, width), matrix.dtype)
        self._matrix = matrix
        # The blocks and their order depend on the shape alone, so the bytes are always the same.
        height = max(1, _BLOCK // width)
        step = max(height, -(-rows // _MOST_BLOCKS))
        self._blocks = [range(top, min(top + height, rows)) for top in range(0, rows, step)]
        self._unclaimed = iter(self._blocks)
        self._sums: dict[range, NDArray[np.float64]] = {}
        self._row: Bits | None = None

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        sums = self._sums
        if self._row is None:
            self._row = self._mean_row(sums, reader)
            self._sums = {}
        out[...] = self._row[start[1] : start[1] + out.shape[1]]

    def _mean_row(self, sums: dict[range, NDArray[np.float64]], reader: Reader) -> Bits:
        """Threads that arrive together share out the blocks.

        None waits for another, which may itself be waiting for a window. So a block that another
        thread has claimed but not finished is summed again.
        """
        width = self.shape[1]
        with np.errstate(invalid="ignore"):
            for block in chain(self._unclaimed, self._blocks):
                if block not in sums:
                    values = load(self._matrix, (block.start, 0), (len(block), width), reader)
                    whole = slice(0, len(block)), slice(0, width)
                    sums[block] = values(whole).sum(axis=0, dtype=np.float64)
            total = sum((sums[block] for block in self._blocks), np.zeros(width))
        return from_floats(total / sum(map(len, self._blocks)), self.dtype)


class Padded(Concatenated):
    """A matrix followed by copies of its mean row, `rows` rows in all."""

    __slots__ = ("real_rows",)

    def __init__(self, matrix: Tensor, rows: int) -> None:
        self.real_rows = matrix.shape[0]
        super().__init__([matrix, MeanRows(matrix, rows - self.real_rows)], axis=0)
