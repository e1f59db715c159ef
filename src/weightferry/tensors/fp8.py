"""FP8 codes with one scale for each block of them: to the values that they stand for, and back."""

from collections.abc import Iterator
from functools import cache
from math import prod

import numpy as np

from weightferry.errors import RefusedError
from weightferry.tensors.arithmetic import (
    BLOCK,
    MOST_LOADED,
    Box,
    Cast,
    Computed,
    Floats,
    Loaded,
    Piecewise,
    boxes,
    from_floats,
    load,
    moved,
    narrow_floats,
    read_box,
    to_floats,
)
from weightferry.tensors.dtypes import Bits, DType
from weightferry.tensors.quantised import Quantised
from weightferry.tensors.reader import Reader
from weightferry.tensors.tensor import Shape, Tensor, spliced
from weightferry.tensors.tiling import grid

CODES = (DType.float8_e4m3fn, DType.float8_e5m2)

_EVERY_CODE = np.arange(256, dtype=np.uint8)
_LARGEST_CODE = np.float32(448)


class Dequantised(Quantised):
    """Each code times its block's scale, in float32. So any view of this has the right values."""

    __slots__ = ("block", "codes", "scales")

    def __init__(self, codes: Tensor, scales: Tensor, block: Shape) -> None:
        super().__init__(codes.shape, str(codes.dtype))
        self.codes, self.scales, self.block = codes, scales, block

    def load(self, start: Shape, shape: Shape, reader: Reader) -> Loaded:
        codes = read_box(self.codes, start, shape, reader)
        # For each index along each axis, its block, counted from the first that the box meets.
        first = tuple(corner // step for corner, step in zip(start, self.block, strict=True))
        places = [
            np.arange(corner, corner + size) // step - corner // step
            for corner, size, step in zip(start, shape, self.block, strict=True)
        ]
        met = tuple(int(place[-1]) + 1 for place in places)
        scales = to_floats(read_box(self.scales, first, met, reader), self.scales.dtype)
        for axis in reversed(range(len(shape))):
            if axis != len(shape) - 2 and met[axis] > 1:  # rows are spread block by block, below
                scales = scales.take(places[axis], axis)

        def values(box: Box) -> Floats:
            result = to_floats(codes[box], self.codes.dtype)
            part = [cut if count > 1 else slice(None) for cut, count in zip(box, met, strict=True)]
            rows = places[-2][box[-2]]
            part[-2] = slice(rows[0], rows[-1] + 1)
            factors = scales[tuple(part)]
            result *= factors if rows[0] == rows[-1] else factors.take(rows - rows[0], -2)
            return result

        return values

    def rounded_to(self, dtype: DType) -> Tensor:
        large = len(self.shape) == 2 and self.block[0] >= 32 and prod(self.block) >= 4096
        return _LookedUp(self, dtype) if large else super().rounded_to(dtype)

    # The views that unstack and unfuse experts keep the codes and scales in sight where they can.

    def _narrow(self, axis: int, start: int, length: int) -> Tensor:
        step = self.block[axis]
        first, last = start // step, (start + length - 1) // step
        if not length or (start % step and first != last):
            return super()._narrow(axis, start, length)
        scales = self.scales.narrow(axis, first, last + 1 - first)
        return Dequantised(self.codes.narrow(axis, start, length), scales, self.block)

    def _reshape(self, shape: Shape) -> Tensor:
        if self.shape != (1, *shape) or len(shape) < 2:
            return super()._reshape(shape)
        scales = self.scales.reshape(spliced(self.scales.shape, 0))
        return Dequantised(self.codes.reshape(shape), scales, self.block[1:])


class _LookedUp(Cast):
    """A block has only 256 different values, so it is quicker to work those out and look up."""

    __slots__ = ()
    _base: Dequantised

    def fill_piece(self, start: Shape, out: Bits, reader: Reader) -> None:
        base, (height, width) = self._base, self._base.block
        first = start[0] // height, start[1] // width
        last = grid((start[0] + out.shape[0], start[1] + out.shape[1]), base.block)
        met = last[0] - first[0], last[1] - first[1]
        scales = to_floats(read_box(base.scales, first, met, reader), base.scales.dtype)
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                tables = from_floats(scales[..., None] * _values_of(base.codes.dtype), self.dtype)
        except RefusedError:  # perhaps for a code that does not occur
            super().fill_piece(start, out, reader)
            return
        codes = read_box(base.codes, start, out.shape, reader)
        blocks = np.arange(start[1], start[1] + out.shape[1]) // width - first[1]
        offsets = (blocks * len(_EVERY_CODE)).astype(np.min_scalar_type(tables[0].size - 1))
        for number, table in enumerate(tables, first[0]):
            rows = slice(max(0, number * height - start[0]), (number + 1) * height - start[0])
            band, wanted = codes[rows], out[rows]
            for box in boxes(band.shape, 2 * BLOCK):
                table.take(band[box] + offsets[box[1]], out=wanted[box], mode="wrap")


@cache
def _values_of(dtype: DType) -> Floats:
    return to_floats(_EVERY_CODE, dtype)


def quantise(matrix: Tensor, block: Shape, shared: Shape = ()) -> tuple[Tensor, Tensor]:
    """float8_e4m3fn codes and float32 scales. A block's largest magnitude gets the largest code.

    Along the axes in `shared`, all blocks get the same scale.
    """
    kept = block, tuple(map(min, block, matrix.shape))  # a small matrix is one short block
    if isinstance(matrix, Dequantised) and matrix.block in kept and matrix.codes.dtype is CODES[0]:
        return matrix.codes, matrix.scales
    peaks: Tensor = _Peaks(matrix, block)
    if shared:
        peaks = _Greatest(peaks, shared)
    scales = Computed(_scales_for, [peaks], DType.float32)
    return _Codes(matrix, block, peaks if shared else None), scales


def _peaks_of(values: Floats, width: int) -> Floats:
    """The largest magnitude of each block in one row of them."""
    peaks = np.maximum(values.max(axis=0), -values.min(axis=0))
    if not np.isfinite(peaks).all():
        raise RefusedError("there is a NaN or an infinity, which FP8 cannot scale. Drop --dtype.")
    return np.maximum.reduceat(peaks, np.arange(0, len(peaks), width))


def _scales_for(peaks: Floats) -> Floats:
    scales = np.maximum(peaks / _LARGEST_CODE, np.finfo(np.float32).tiny)
    return np.where(peaks > 0, scales, np.float32(1))


class _Greatest(Tensor):
    """A small float32 matrix with each value raised to the greatest along some axes."""

    __slots__ = ("_axes", "_base", "_found")

    def __init__(self, base: Tensor, axes: Shape) -> None:
        super().__init__(base.shape, base.dtype)
        self._base, self._axes = base, axes
        self._found: Bits | None = None

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        if self._found is None:
            values = to_floats(self._base.read(reader), self.dtype)
            greatest = values.max(self._axes, keepdims=True).view(np.uint32)
            self._found = np.broadcast_to(greatest, self.shape)
        out[...] = self._found[start[0] :, start[1] :][: out.shape[0], : out.shape[1]]


class _FromBlocks(Piecewise):
    """Reads whole blocks of a matrix, so the result does not depend on where a box ends."""

    __slots__ = ("_block", "_matrix")

    def __init__(self, shape: Shape, dtype: DType, matrix: Tensor, block: Shape) -> None:
        super().__init__(shape, dtype)
        self._matrix, self._block = matrix, block

    def _bands(self, first: Shape, count: Shape, reader: Reader) -> Iterator[tuple[Shape, Floats]]:
        """The values in `count` blocks from `first` on: runs of one row of blocks, with corners."""
        (height, width), (rows, columns) = self._block, self._matrix.shape
        for part in boxes(count, max(1, MOST_LOADED // (height * width))):
            top, left = (
                index * step for index, step in zip(moved(first, part), self._block, strict=True)
            )
            met = (part[0].stop - part[0].start, part[1].stop - part[1].start)
            shape = (min(met[0] * height, rows - top), min(met[1] * width, columns - left))
            values = load(self._matrix, (top, left), shape, reader)
            run = max(1, 2 * BLOCK // (height * width)) * width
            for row in range(0, shape[0], height):
                for column in range(0, shape[1], run):
                    box = (
                        slice(row, min(row + height, shape[0])),
                        slice(column, min(column + run, shape[1])),
                    )
                    yield (top + row, left + column), values(box).astype(np.float32, copy=False)


class _Peaks(_FromBlocks):
    """The largest magnitude in each block."""

    __slots__ = ()

    def __init__(self, matrix: Tensor, block: Shape) -> None:
        super().__init__(grid(matrix.shape, block), DType.float32, matrix, block)

    def fill_piece(self, start: Shape, out: Bits, reader: Reader) -> None:
        height, width = self._block
        for (top, left), values in self._bands(start, out.shape, reader):
            peaks = _peaks_of(values, width).view(np.uint32)
            out[top // height - start[0], left // width - start[1] :][: len(peaks)] = peaks


class _Codes(_FromBlocks):
    """Works its scales out again: keeping those of a whole model would not be constant memory."""

    __slots__ = ("_peaks",)

    def __init__(self, matrix: Tensor, block: Shape, peaks: Tensor | None) -> None:
        super().__init__(matrix.shape, CODES[0], matrix, block)
        self._peaks = peaks  # where a block does not have its own

    def fill_piece(self, start: Shape, out: Bits, reader: Reader) -> None:
        (height, width), (row, column) = self._block, start
        first = (row // height, column // width)
        rows, columns = grid((row + out.shape[0], column + out.shape[1]), self._block)
        for (top, left), values in self._bands(
            first, (rows - first[0], columns - first[1]), reader
        ):
            peaks = _peaks_of(values, width)
            if self._peaks:
                corner = top // height, left // width
                peaks = read_box(self._peaks, corner, (1, len(peaks)), reader)[0].view(np.float32)
            scales = _scales_for(peaks).repeat(width)[: values.shape[1]]
            above, before = max(0, row - top), max(0, column - left)
            wanted = out[top + above - row :, left + before - column :]
            values = values[above:, before:][: wanted.shape[0], : wanted.shape[1]]
            values /= scales[before:][: wanted.shape[1]]
            narrow_floats(values, self.dtype, wanted[: values.shape[0], : values.shape[1]])
