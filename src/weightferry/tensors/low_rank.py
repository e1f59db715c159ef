"""A matrix plus the product of two thin ones: the merge of a LoRA adapter."""

from math import prod

import numpy as np

from weightferry.tensors.arithmetic import MOST_LOADED, Box, Floats, Formula, Loaded, load
from weightferry.tensors.reader import Reader
from weightferry.tensors.tensor import Shape, Tensor

_TILE_ROWS = 32
_TILE_WORK = 1 << 18  # multiplications, up to which BLAS starts no threads of its own


def as_matrix(shape: Shape) -> Shape:
    """A convolution's weight has a row for each output channel."""
    return shape[0], prod(shape[1:])


class PlusLowRank(Formula):
    """`base + (b @ a) * factor`, in float32. The kernel of a convolution counts as one long row.

    The order in which BLAS sums depends on the sizes that it is given. So the product is always
    taken in the same tiles, and the bytes do not depend on the box that is asked for.
    """

    __slots__ = ("_a", "_b", "_base", "_factor")

    def __init__(self, base: Tensor, b: Tensor, a: Tensor, factor: float) -> None:
        assert b.shape[1] == a.shape[0]
        assert as_matrix(base.shape) == (b.shape[0], a.shape[1])
        super().__init__(base.shape, base.dtype)
        self._base, self._b, self._a, self._factor = base, b, a, factor

    def load(self, start: Shape, shape: Shape, reader: Reader) -> Loaded:
        multiply = self._product if len(shape) == 2 else self._product_as_kernel
        base, product = load(self._base, start, shape, reader), multiply(start, shape, reader)

        def values(box: Box) -> Floats:
            result = product[box] * np.float32(self._factor)
            result += base(box)
            return result

        return values

    def _product_as_kernel(self, start: Shape, shape: Shape, reader: Reader) -> Floats:
        rows, columns = shape[0], self._a.shape[1]
        whole = self._product((start[0], 0), (rows, columns), reader)[:rows, :columns]
        inner = (slice(corner, None) for corner in start[1:])
        return whole.reshape(rows, *self.shape[1:])[:, *inner]

    def _product(self, start: Shape, shape: Shape, reader: Reader) -> Floats:
        rank = self._a.shape[0]
        tile = _TILE_ROWS, min(256, max(16, _TILE_WORK // (_TILE_ROWS * rank) // 16 * 16))
        rows, columns = (
            range(corner // side, -(-(corner + size) // side))
            for corner, size, side in zip(start, shape, tile, strict=True)
        )
        product = np.empty((len(rows), tile[0], len(columns), tile[1]), np.float32)
        tiles = product.transpose(0, 2, 1, 3)
        step = max(1, MOST_LOADED // 4 // (rank * max(tile)))  # tiles of a factor held at once
        for i in range(0, len(rows), step):
            b = _tiles(self._b, 0, rows[i : i + step], tile[0], reader)
            for j in range(0, len(columns), step):
                a = _tiles(self._a, 1, columns[j : j + step], tile[1], reader)
                np.matmul(b[:, None], a[None], out=tiles[i : i + step, j : j + step])
        whole = product.reshape(len(rows) * tile[0], -1)
        return whole[start[0] % tile[0] :, start[1] % tile[1] :]


def _tiles(factor: Tensor, axis: int, numbers: range, side: int, reader: Reader) -> Floats:
    """A stack of pieces along the long axis of a factor. The last is padded with zeros."""
    first, rank = numbers.start * side, factor.shape[1 - axis]
    length = min(len(numbers) * side, factor.shape[axis] - first)
    start, shape = ((0, first), (rank, length)) if axis else ((first, 0), (length, rank))
    box = slice(0, shape[0]), slice(0, shape[1])
    padded = np.zeros((rank, len(numbers) * side) if axis else (len(numbers) * side, rank), "f4")
    padded[box] = load(factor, start, shape, reader)(box)
    if axis:
        return np.ascontiguousarray(padded.reshape(rank, -1, side).transpose(1, 0, 2))
    return padded.reshape(-1, side, rank)
