"""The lazy tensor and the views that rearrange it. Building a view reads no data."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import prod

import numpy as np

from weightferry.tensors.copying import copy
from weightferry.tensors.dtypes import Bits, DType
from weightferry.tensors.reader import Reader
from weightferry.tensors.region import Region
from weightferry.units import KIB, MIB

Shape = tuple[int, ...]
StoredRuns = Iterator[tuple[int, Region]]

LEAST_RUN = 64 * KIB  # a shorter run is not worth sharing


class Tensor(ABC):
    """An array that is not in memory. It has a shape and a type, and can fill any box of itself."""

    __slots__ = ("dtype", "shape")

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape = shape
        self.dtype = dtype

    @abstractmethod
    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        """Copy the non-empty box at `start` into `out`, which gives its size. Any strides do."""

    def read(self, reader: Reader | None = None) -> Bits:
        """The bits of the whole tensor."""
        out = np.empty(self.shape, self.dtype.bits)
        if out.size:
            self.fill((0,) * out.ndim, out, reader or Reader())
        return out

    def stored_runs(self, first: int, count: int, *, guess: bool = False) -> StoredRuns:
        """The long runs of these elements, in row-major order, that lie in a file just as they are.

        Each comes with the number of its first element. To give none is always right. With `guess`,
        a place that is costly to look up may be predicted, which is good enough for planning.
        """
        return iter(())

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def narrow(self, axis: int, start: int, length: int) -> "Tensor":
        assert 0 <= start <= start + length <= self.shape[axis]
        return self if length == self.shape[axis] else self._narrow(axis, start, length)

    def split(self, axis: int, lengths: Sequence[int]) -> list["Tensor"]:
        assert sum(lengths) == self.shape[axis]
        starts = accumulate(lengths, initial=0)
        return [self.narrow(axis, *piece) for piece in zip(starts, lengths, strict=False)]

    def chunk(self, axis: int, count: int) -> list["Tensor"]:
        return self.split(axis, [self.shape[axis] // count] * count)

    def unstack(self, axis: int = 0) -> list["Tensor"]:
        shape = spliced(self.shape, axis)
        return [part.reshape(shape) for part in self.chunk(axis, self.shape[axis])]

    def permute(self, *order: int) -> "Tensor":
        return Permuted(self, order)

    def reshape(self, shape: Shape) -> "Tensor":
        assert prod(shape) == self.size
        return self if shape == self.shape else self._reshape(shape)

    def flatten(self) -> "Tensor":
        return self.reshape((self.size,))

    def _narrow(self, axis: int, start: int, length: int) -> "Tensor":
        return Narrowed(self, axis, start, length)

    def _reshape(self, shape: Shape) -> "Tensor":
        """Merge the axes that change into one, then split that."""
        if not self.size:
            return Zeros(shape, self.dtype)
        old, new, axis = self.shape, shape, 0
        while len(old) > 1 and len(new) > 1 and old[0] == new[0]:
            old, new, axis = old[1:], new[1:], axis + 1
        while len(old) > 1 and len(new) > 1 and old[-1] == new[-1]:
            old, new = old[:-1], new[:-1]
        merged = self if len(old) == 1 else Merged(self, axis, len(old))
        return merged if len(new) == 1 else Unflattened(merged, axis, new)


def spliced(shape: Shape, axis: int, *sizes: int, count: int = 1) -> Shape:
    """`shape` with `count` entries from `axis` on replaced by `sizes`."""
    return shape[:axis] + sizes + shape[axis + count :]


def cut_by_period(
    first: int, count: int, period: int, dtype: DType
) -> Iterator[tuple[int, int, int]]:
    """Cuts a range of elements at each multiple of `period`, unless that leaves only short runs.

    Each piece is the number of its period, its start within that, and its length.
    """
    stop = first + count if period * dtype.itemsize >= LEAST_RUN else first
    while first < stop:
        cycle, within = divmod(first, period)
        yield cycle, within, (length := min(stop - first, period - within))
        first += length


def _along(out: Bits, axis: int, start: int, length: int) -> Bits:
    return out[(slice(None),) * axis + (slice(start, start + length),)]


class Zeros(Tensor):
    """A tensor of zeros, which no file holds."""

    __slots__ = ()

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        out[...] = 0


class Unopened(Tensor):
    """A tensor whose place is costly to look up, so that planning 100,000 of them stays quick."""

    __slots__ = ()

    @abstractmethod
    def opened(self) -> Tensor:
        """The same tensor, with its place looked up."""

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        self.opened().fill(start, out, reader)

    def _reshape(self, shape: Shape) -> Tensor:
        return _FlatUnopened(self) if len(shape) == 1 else super()._reshape(shape)


class Deferred(Unopened):
    """A tensor that a function finds when it is first read."""

    __slots__ = ("_find", "_found")

    def __init__(self, shape: Shape, dtype: DType, find: Callable[[], Tensor]) -> None:
        super().__init__(shape, dtype)
        self._find = find
        self._found: Tensor | None = None

    def opened(self) -> Tensor:
        if self._found is None:
            self._found = self._find()
        return self._found


class Narrowed(Tensor):
    """A range along one axis of another tensor."""

    __slots__ = ("_axis", "_base", "_start")

    def __init__(self, base: Tensor, axis: int, start: int, length: int) -> None:
        super().__init__(spliced(base.shape, axis, length), base.dtype)
        self._base, self._axis, self._start = base, axis, start

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        self._base.fill(spliced(start, self._axis, start[self._axis] + self._start), out, reader)

    def stored_runs(self, first: int, count: int, *, guess: bool = False) -> StoredRuns:
        inner = prod(self.shape[self._axis + 1 :])
        period, base_period = self.shape[self._axis] * inner, self._base.shape[self._axis] * inner
        for cycle, within, length in cut_by_period(first, count, period, self.dtype):
            skipped = cycle * (base_period - period) + self._start * inner
            own = cycle * period + within + skipped
            for start, region in self._base.stored_runs(own, length, guess=guess):
                yield start - skipped, region

    def _reshape(self, shape: Shape) -> Tensor:
        if len(shape) == 1 and self._axis == 0:
            skipped = self._start * prod(self.shape[1:])
            return self._base.flatten().narrow(0, skipped, self.size)
        return super()._reshape(shape)


class Permuted(Tensor):
    """Another tensor with its axes in another order."""

    __slots__ = ("_base", "_inverse")

    def __init__(self, base: Tensor, order: Shape) -> None:
        super().__init__(tuple(base.shape[axis] for axis in order), base.dtype)
        self._base = base
        self._inverse = tuple(map(order.index, range(len(order))))

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        base_start = tuple(start[axis] for axis in self._inverse)
        self._base.fill(base_start, out.transpose(self._inverse), reader)


class Merged(Tensor):
    """`count` neighbouring axes as one."""

    __slots__ = ("_axis", "_base", "_sizes")

    def __init__(self, base: Tensor, axis: int, count: int) -> None:
        self._base, self._axis, self._sizes = base, axis, base.shape[axis : axis + count]
        super().__init__(spliced(base.shape, axis, prod(self._sizes), count=count), base.dtype)

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        axis, done = self._axis, 0
        for corner, sizes in _boxes(self._sizes, start[axis], out.shape[axis]):
            length = prod(sizes)
            # Splitting one axis of an array never copies it, whatever its strides.
            part = _along(out, axis, done, length).reshape(spliced(out.shape, axis, *sizes))
            self._base.fill(spliced(start, axis, *corner), part, reader)
            done += length

    def stored_runs(self, first: int, count: int, *, guess: bool = False) -> StoredRuns:
        return self._base.stored_runs(first, count, guess=guess)

    def _reshape(self, shape: Shape) -> Tensor:
        return self._base.reshape(shape)


class _FlatUnopened(Merged):
    """Reads a range at once where it is stored so. `Merged` would cut it where rows begin."""

    __slots__ = ()
    _base: Unopened

    def __init__(self, base: Unopened) -> None:
        super().__init__(base, 0, len(base.shape))

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        self._base.opened().flatten().fill(start, out, reader)


def _boxes(shape: Shape, start: int, length: int) -> Iterator[tuple[Shape, Shape]]:
    """The few boxes (corner, sizes) that make up a run of elements in row-major order."""
    if len(shape) <= 1:
        yield (start,) * len(shape), (length,) * len(shape)
        return
    row_size = prod(shape[1:])
    while length:
        row, column = divmod(start, row_size)
        if column or length < row_size:
            taken = min(length, row_size - column)
            for corner, sizes in _boxes(shape[1:], column, taken):
                yield (row, *corner), (1, *sizes)
        else:
            taken = length - length % row_size
            yield (row,) + (0,) * (len(shape) - 1), (taken // row_size, *shape[1:])
        start, length = start + taken, length - taken


class Unflattened(Tensor):
    """One axis as several."""

    __slots__ = ("_axis", "_base", "_sizes")

    def __init__(self, base: Tensor, axis: int, sizes: Shape) -> None:
        super().__init__(spliced(base.shape, axis, *sizes), base.dtype)
        self._base, self._axis, self._sizes = base, axis, sizes

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        axis, count = self._axis, len(self._sizes)
        box = out.shape[axis : axis + count]
        steps = [prod(self._sizes[i + 1 :]) for i in range(count)]
        first = sum(index * step for index, step in zip(start[axis:], steps, strict=False))
        span = 1 + sum((size - 1) * step for size, step in zip(box, steps, strict=True))
        base_start = spliced(start, axis, first, count=count)
        base_shape = spliced(out.shape, axis, span, count=count)

        if span == prod(box):
            merged = out.reshape(base_shape)
            if np.may_share_memory(merged, out):
                self._base.fill(base_start, merged, reader)
                return
        else:
            # The box has gaps in the base. Take it piece by piece unless the pieces are so small
            # that reading across the gaps is quicker.
            outer = axis + next(i for i, size in enumerate(box) if size > 1)
            pieces = out.shape[outer]
            if out.nbytes >= pieces * 32 * KIB or prod(base_shape) * out.itemsize > 8 * MIB:
                for i in range(pieces):
                    piece_start = spliced(start, outer, start[outer] + i)
                    self.fill(piece_start, _along(out, outer, i, 1), reader)
                return
        covering = np.empty(base_shape, out.dtype)
        self._base.fill(base_start, covering, reader)
        strides = spliced(covering.strides, axis, *(s * covering.strides[axis] for s in steps))
        copy(np.ndarray(out.shape, out.dtype, covering, 0, strides), out)

    def stored_runs(self, first: int, count: int, *, guess: bool = False) -> StoredRuns:
        return self._base.stored_runs(first, count, guess=guess)

    def _reshape(self, shape: Shape) -> Tensor:
        return self._base.reshape(shape)


class Concatenated(Tensor):
    """Several tensors, one after another along an axis."""

    __slots__ = ("_axis", "_parts", "_starts")

    def __init__(self, parts: Sequence[Tensor], axis: int) -> None:
        self._parts, self._axis = parts, axis
        self._starts = list(accumulate((part.shape[axis] for part in parts), initial=0))
        super().__init__(spliced(parts[0].shape, axis, self._starts[-1]), parts[0].dtype)

    def _overlaps(self, start: int, length: int) -> Iterator[tuple[Tensor, int, int]]:
        """Each part that a range of the axis meets, with the start and length within it."""
        index, stop = bisect_right(self._starts, start) - 1, start + length
        while start < stop:
            end = min(stop, self._starts[index + 1])
            yield self._parts[index], start - self._starts[index], end - start
            start, index = end, index + 1

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        axis, done = self._axis, 0
        for part, first, length in self._overlaps(start[axis], out.shape[axis]):
            part.fill(spliced(start, axis, first), _along(out, axis, done, length), reader)
            done += length

    def stored_runs(self, first: int, count: int, *, guess: bool = False) -> StoredRuns:
        """The parts take turns, once for each index of the axes before theirs."""
        inner, stop = prod(self.shape[self._axis + 1 :]), first + count
        period = self.shape[self._axis] * inner
        if period * self.dtype.itemsize < LEAST_RUN * len(self._parts):
            return
        while first < stop:
            cycle, within = divmod(first, period)
            index = bisect_right(self._starts, within // inner) - 1
            begin, end = self._starts[index] * inner, self._starts[index + 1] * inner
            length, own = min(stop - first, end - within), cycle * (end - begin) + within - begin
            for start, region in self._parts[index].stored_runs(own, length, guess=guess):
                yield first + start - own, region
            first += length

    def _narrow(self, axis: int, start: int, length: int) -> Tensor:
        if axis != self._axis or not length:
            return super()._narrow(axis, start, length)
        overlaps = self._overlaps(start, length)
        return concat([part.narrow(axis, first, taken) for part, first, taken in overlaps], axis)


def concat(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    first = parts[0]
    others = spliced(first.shape, axis)
    assert all(p.dtype is first.dtype and spliced(p.shape, axis) == others for p in parts)
    parts = [part for part in parts if part.shape[axis]] or [first]
    return parts[0] if len(parts) == 1 else Concatenated(parts, axis)


def stack(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return concat([part.reshape(spliced(part.shape, axis, 1, count=0)) for part in parts], axis)


def origins(tensor: Tensor, *, transposed: bool = False) -> Iterator[tuple[Tensor, bool]]:
    """The tensors that `tensor` rearranges, each with whether its last axis was moved."""
    if isinstance(tensor, Concatenated):
        for part in tensor._parts:
            yield from origins(part, transposed=transposed)
    elif isinstance(tensor, Permuted):
        moves = tensor._inverse[-1] != len(tensor.shape) - 1
        yield from origins(tensor._base, transposed=transposed or moves)
    elif isinstance(tensor, Narrowed | Merged | Unflattened):
        yield from origins(tensor._base, transposed=transposed)
    else:
        yield tensor, transposed
