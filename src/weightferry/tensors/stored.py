"""The leaf of every lazy tensor: a strided view of bytes in a file."""

from functools import lru_cache
from math import prod
from operator import mul

from weightferry.errors import DamagedError
from weightferry.storage import Location
from weightferry.tensors.dtypes import Bits, DType
from weightferry.tensors.reader import Reader
from weightferry.tensors.region import Region
from weightferry.tensors.tensor import Shape, StoredRuns, Tensor, cut_by_period, spliced


@lru_cache(maxsize=256)  # thousands of experts have the same few shapes
def dense_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape)))


@lru_cache(maxsize=256)
def _shared(shape: Shape) -> Shape:
    """One tuple for all the tensors of a shape, of which a large model has 100,000."""
    return shape


class Stored(Tensor):
    """Views of it are only new offsets and strides, both in bytes."""

    __slots__ = ("_offset", "_origin", "_region", "_strides")

    def __init__(
        self, shape: Shape, dtype: DType, region: Region, origin: int, offset: int, strides: Shape
    ) -> None:
        super().__init__(shape, dtype)
        self._region = region
        self._origin = origin  # where the array that this views begins: its rows count from here
        self._offset = offset
        self._strides = strides

    @classmethod
    def at(
        cls,
        region: Region,
        shape: Shape,
        dtype: DType,
        offset: int = 0,
        strides: Shape | None = None,
    ) -> "Stored":
        """The array at `offset` within `region`, which must hold all of it."""
        if strides is None:
            strides = dense_strides(shape, dtype.itemsize)
        end = offset + sum(map(mul, shape, strides)) - sum(strides) + dtype.itemsize
        if min(offset, 0, *shape, *strides) < 0 or (all(shape) and end > region.size):
            raise DamagedError(
                region.file,
                f"a tensor of shape {list(shape)} does not fit the {region.size:,} bytes it has",
            )
        origin = region.offset + offset if offset else region.offset  # one int, not two
        return cls(_shared(shape), dtype, region, origin, origin, strides)

    @classmethod
    def bytes_of(cls, file: Location) -> "Stored":
        return cls.at(Region(file, 0, file.size), (file.size,), DType.uint8)

    @property
    def file(self) -> Location:
        return self._region.file

    def _view(self, shape: Shape, offset: int, strides: Shape) -> "Stored":
        return Stored(shape, self.dtype, self._region, self._origin, offset, strides)

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        offset = self._offset + sum(map(mul, start, self._strides))
        reader.read(self._region, self._origin, offset, self._strides, out)

    def stored_runs(self, first: int, count: int, *, guess: bool = False) -> StoredRuns:
        size = self.dtype.itemsize
        # The axes from `outer` on have no gaps, so each index of those before them is one run.
        outer, period = len(self.shape), 1
        while outer and (self._strides[outer - 1] == period * size or self.shape[outer - 1] == 1):
            outer -= 1
            period *= self.shape[outer]
        for cycle, within, length in cut_by_period(first, count, period, self.dtype):
            offset, rest = self._offset + within * size, cycle
            for axis in reversed(range(outer)):
                rest, index = divmod(rest, self.shape[axis])
                offset += index * self._strides[axis]
            yield cycle * period + within, Region(self.file, offset, length * size)

    def _narrow(self, axis: int, start: int, length: int) -> Tensor:
        offset = self._offset + start * self._strides[axis]
        return self._view(spliced(self.shape, axis, length), offset, self._strides)

    def permute(self, *order: int) -> Tensor:
        shape = tuple(self.shape[axis] for axis in order)
        return self._view(shape, self._offset, tuple(self._strides[axis] for axis in order))

    def _reshape(self, shape: Shape) -> Tensor:
        itemsize = self.dtype.itemsize
        if self._strides == dense_strides(self.shape, itemsize):
            return self._view(shape, self._offset, dense_strides(shape, itemsize))
        return super()._reshape(shape)
