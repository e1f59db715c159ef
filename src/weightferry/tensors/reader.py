"""Turns a request for a strided box of a file into few, large reads."""

from collections.abc import Sequence
from operator import mul

import numpy as np

from weightferry.storage.memory import allocate
from weightferry.tensors.checksums import ChecksumLedger
from weightferry.tensors.copying import copy
from weightferry.tensors.dtypes import Bits
from weightferry.tensors.region import Region
from weightferry.tensors.windows import Rows, Windows
from weightferry.units import MIB

_MOST_SCRATCH = 8 * MIB


class Reader:
    """Reads for one thread. The threads of one job share `windows` and `checksums`."""

    def __init__(
        self, windows: Windows | None = None, checksums: ChecksumLedger | None = None
    ) -> None:
        self.windows = windows or Windows(256 * MIB)
        self.checksums = checksums or ChecksumLedger()
        self.turn = 0  # from `Windows.turn`, in a job with several threads
        self.task = 0  # the engine's number for the work at hand
        self._scratch: Bits = np.empty(0, np.uint8)

    def read(
        self, region: Region, origin: int, offset: int, strides: tuple[int, ...], out: Bits
    ) -> None:
        """Fill `out` from the elements at `offset` plus any multiples of `strides`."""
        # Put the axes in the order of the file, and drop those of size one.
        axes = sorted(range(out.ndim), key=lambda i: (out.shape[i] > 1, -strides[i]))
        strides = tuple(strides[i] for i in axes if out.shape[i] > 1)
        out = out.transpose(axes).squeeze()
        span = _span(out, strides)
        large = min(16 * region.file.read_cost, MIB)  # worth a read of its own

        if out.flags.c_contiguous and out.strides == strides:
            self.read_range(region, offset, out.reshape(-1).data.cast("B"))
        elif span <= min(max(out.nbytes, large), _MOST_SCRATCH):
            scratch = self._read_to_scratch(region, offset, span)
            copy(np.ndarray(out.shape, out.dtype, scratch, 0, strides), out)
        else:
            pitch, width = strides[0], _span(out[0, ...], strides[1:])
            row, column = divmod(offset - origin, pitch)
            if out[0, ...].nbytes >= large or column + width > pitch or width > MIB:
                for index in range(len(out)):
                    self.read(region, origin, offset + index * pitch, strides[1:], out[index, ...])
            else:
                rows = Rows(region, origin, pitch, row, row + len(out), column, column + width)
                self._read_through_windows(rows, strides[1:], out)

    def _read_through_windows(self, wanted: Rows, strides: tuple[int, ...], out: Bits) -> None:
        while len(out):
            with self.windows.borrow(wanted, self.turn, self._read_rows) as window:
                held = window.rows
                part = out[: held.stop - wanted.start]
                corner = (wanted.start - held.start) * held.width + wanted.left - held.left
                view = np.ndarray(
                    part.shape, part.dtype, window.buffer, corner, (held.width, *strides)
                )
                copy(view, part)
                del view  # or it would keep the window's memory while we wait for the next
                window.count_taken(part.nbytes)
            out, wanted = out[len(part) :], wanted._replace(start=wanted.start + len(part))

    def _read_rows(self, rows: Rows, out: Bits) -> None:
        region, pitch, width = rows.region, rows.pitch, rows.width
        first, count = rows.origin + rows.start * pitch, rows.stop - rows.start
        end = min(first + count * pitch, region.offset + region.size)  # the last row may be short
        if width == pitch:
            self.read_range(region, first, out[: end - first].data)
        elif rows.reads_across_gaps:
            self._read_to_scratch(region, first, end - first, room=count * pitch)
            whole = self._scratch[: count * pitch].reshape(count, pitch)
            out.reshape(count, width)[...] = whole[:, rows.left : rows.right]
        else:
            data = out.data
            offsets = enumerate(range(first + rows.left, end, pitch))
            self._read_pieces(
                region,
                [(at, data[i * width : i * width + min(width, end - at)]) for i, at in offsets],
            )

    def _read_to_scratch(self, region: Region, offset: int, size: int, room: int = 0) -> Bits:
        if len(self._scratch) < max(size, room):
            self._scratch = allocate(max(size, room))
        self.read_range(region, offset, self._scratch[:size].data)
        return self._scratch

    def read_range(self, region: Region, offset: int, buffer: memoryview) -> None:
        self._read_pieces(region, [(offset, buffer)])

    def _read_pieces(self, region: Region, pieces: Sequence[tuple[int, memoryview]]) -> None:
        region.file.read_scattered(pieces)
        if region.crc is not None:
            for offset, buffer in pieces:
                self.checksums.record(region, offset, buffer, self.task)


def _span(array: Bits, strides: tuple[int, ...]) -> int:
    """Bytes of the file from the first element of `array` to the end of its last."""
    return sum(map(mul, array.shape, strides)) - sum(strides) + array.itemsize
