"""Turns a request for a strided box of a file into few, large reads."""

from functools import partial
from operator import mul

import numpy as np

from weightferry.tensors.checksums import ChecksumLedger, Region
from weightferry.tensors.copying import copy
from weightferry.tensors.dtypes import Bits
from weightferry.tensors.windows import Rows, Windows
from weightferry.units import KIB, MIB

__all__ = ["Reader", "Region"]

# A read of this size costs more for its bytes than for being a read.
_LARGE_READ = 128 * KIB
_MOST_SCRATCH = 8 * MIB


class Reader:
    """Reads for one thread. The threads of one job share `windows` and `checksums`."""

    def __init__(
        self, windows: Windows | None = None, checksums: ChecksumLedger | None = None
    ) -> None:
        self.windows = windows or Windows(256 * MIB)
        self.checksums = checksums or ChecksumLedger()
        self.turn = 0  # from `Windows.turn`, in a job with several threads
        self._scratch = np.empty(0, np.uint8)

    def read(
        self, region: Region, origin: int, offset: int, strides: tuple[int, ...], out: Bits
    ) -> None:
        """Fill `out` from the elements at `offset` plus any multiples of `strides`."""
        # Put the axes in the order of the file, and drop those of size one.
        axes = sorted(range(out.ndim), key=lambda i: (out.shape[i] > 1, -strides[i]))
        strides = tuple(strides[i] for i in axes if out.shape[i] > 1)
        out = out.transpose(axes).squeeze()
        span = _span(out, strides)

        if out.flags.c_contiguous and out.strides == strides:
            self.read_range(region, offset, out.reshape(-1).data.cast("B"))
        elif span <= min(max(out.nbytes, _LARGE_READ), _MOST_SCRATCH):
            if len(self._scratch) < span:
                self._scratch = np.empty(span, np.uint8)
            self.read_range(region, offset, self._scratch[:span].data)
            copy(np.ndarray(out.shape, out.dtype, self._scratch, 0, strides), out)
        else:
            pitch, width = strides[0], _span(out[0, ...], strides[1:])
            row, column = divmod(offset - origin, pitch)
            if out[0, ...].nbytes >= _LARGE_READ or column + width > pitch or width > MIB:
                for index in range(len(out)):
                    self.read(region, origin, offset + index * pitch, strides[1:], out[index, ...])
            else:
                rows = Rows(region, origin, pitch, row, row + len(out), column, column + width)
                self._read_through_windows(rows, strides[1:], out)

    def _read_through_windows(self, wanted: Rows, strides: tuple[int, ...], out: Bits) -> None:
        read = partial(self.read_range, wanted.region)
        while len(out):
            with self.windows.borrow(wanted, self.turn, read) as window:
                held = window.rows
                part = out[: held.stop - wanted.start]
                corner = (wanted.start - held.start) * held.width + wanted.left - held.left
                view = np.ndarray(
                    part.shape, part.dtype, window.buffer, corner, (held.width, *strides)
                )
                copy(view, part)
                window.count_taken(part.nbytes)
            out, wanted = out[len(part) :], wanted._replace(start=wanted.start + len(part))

    def read_range(self, region: Region, offset: int, buffer: memoryview) -> None:
        region.file.read_into(offset, buffer)
        if region.crc is not None:
            self.checksums.record(region, offset, buffer)


def _span(array: Bits, strides: tuple[int, ...]) -> int:
    """Bytes of the file from the first element of `array` to the end of its last."""
    return sum(map(mul, array.shape, strides)) - sum(strides) + array.itemsize
