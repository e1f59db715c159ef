"""Tensors whose values are computed, not only moved, and the float types that they compute with.

Floats are converted by a few whole-array integer operations. NumPy vectorises those, which it does
not do for its own float16, and importing ml_dtypes would take 0.6 s.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightferry.errors import RefusedError
from weightferry.tensors.copying import copy
from weightferry.tensors.dtypes import FLOATS, Bits, DType
from weightferry.tensors.reader import Reader
from weightferry.tensors.tensor import Shape, Tensor

Floats = NDArray[np.floating[Any]]
Box = tuple[slice, ...]
# Gives the values in any box of a larger one that has been read.
Loaded = Callable[[Box], Floats]

# In elements. A block's temporaries stay in the cache, yet each NumPy call on it takes long enough
# that threads seldom queue for the GIL.
BLOCK = 1 << 18
MOST_LOADED = 1 << 21

# The smallest magnitude that rounds to infinity.
_OVERFLOW = {DType.float16: 65520.0, DType.bfloat16: 2.0**128 - 2.0**119}
# Bits of mantissa, and the exponent's bias.
_SMALL_FLOATS = {DType.float16: (10, 15), DType.float8_e4m3fn: (3, 7)}
_MANTISSA, _BIAS = 23, 127  # of float32
# The values of E8M0, which is only an exponent.
_POWERS_OF_TWO = np.array([*(2.0 ** (byte - _BIAS) for byte in range(255)), np.nan], np.float32)


def to_floats(bits: Bits, dtype: DType) -> Floats:
    """The values as float32, or as float64 if that is what they are."""
    if dtype is DType.bfloat16:
        wide = bits.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)
    if dtype is DType.float8_e5m2:  # the top half of float16
        return to_floats(np.asarray(bits.astype(np.uint16) << 8), DType.float16)
    if dtype is DType.float8_e8m0fnu:
        return _POWERS_OF_TWO.take(bits)
    if dtype in _SMALL_FLOATS:
        return _widen(bits, dtype)
    values: Floats = bits.view(dtype.name)
    return values if dtype in FLOATS else values.astype(np.float32)


def _widen(bits: Bits, dtype: DType) -> Floats:
    """Move the fields to float32's places. Multiplying then mends the bias, and subnormals too."""
    mantissa, bias = _SMALL_FLOATS[dtype]
    magnitude, shift = (1 << 8 * dtype.itemsize - 1) - 1, _MANTISSA - mantissa
    signed = bits.view(f"i{dtype.itemsize}")
    wide = signed.astype(np.int32).view(np.uint32)  # which copies the sign into the top bit
    wide <<= shift
    wide &= 1 << 31 | magnitude << shift
    values = wide.view(np.float32)
    values *= 2.0 ** (_BIAS - bias)
    special = 0x7C00 if dtype is DType.float16 else 0x7F  # e4m3fn has a NaN but no infinity
    if signed.max(initial=0) >= special or bits.max(initial=0) > magnitude + special:
        if dtype is DType.float16:
            return bits.view(np.float16).astype(np.float32)
        values[bits & magnitude == special] = np.nan
    return values


def from_floats(values: Floats, dtype: DType, out: Bits | None = None) -> Bits:
    """Round to nearest, ties to even, as torch does. A finite value may not become infinite."""
    if out is None:
        out = np.empty(values.shape, dtype.bits)
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype is DType.float64 or (dtype is DType.float32 and values.dtype == np.float32):
            out.view(dtype.name)[...] = values
            return out
        single = values.astype(np.float32, copy=False)
        limit = _OVERFLOW.get(dtype, np.inf)
        ordinary = -limit < single.min() and single.max() < limit  # false for any NaN
        if not ordinary and (lost := values[np.isfinite(values) & (np.abs(single) >= limit)]).size:
            raise RefusedError(f"the value {lost[0]:g} overflows {dtype}. Choose a wider --dtype.")
        if dtype is DType.bfloat16:
            out[...] = _shift_rounding(single.view(np.uint32), 16)
            if not ordinary:
                out[np.isnan(single)] = 0x7FC0
        elif dtype is DType.float16 and ordinary:
            narrow_floats(single, dtype, out)
        else:
            out.view(dtype.name)[...] = single
    return out


def _shift_rounding(bits: Bits, shift: int) -> Bits:
    rounded = bits >> shift
    rounded &= 1
    rounded += (1 << shift - 1) - 1
    rounded += bits
    rounded >>= shift
    return rounded


def narrow_floats(values: Floats, dtype: DType, out: Bits) -> None:
    """Round float32 values that are known to be within the range of float16 or float8_e4m3fn.

    Each is added to a number so large that its last bit is worth one step of `dtype`. The addition
    rounds, and leaves the mantissa in the low bits, next to the exponent that was put there.
    """
    mantissa, bias = _SMALL_FLOATS[dtype]
    least = _BIAS + 1 - bias  # the exponent at which subnormals begin
    magnitudes = np.abs(values)
    large = magnitudes.view(np.uint32) >> _MANTISSA
    large.clip(np.uint32(least), np.uint32(255), out=large)
    large *= (1 << _MANTISSA) + (1 << mantissa)
    large += (_MANTISSA - mantissa << _MANTISSA) - (least << mantissa)
    magnitudes += large.view(np.float32)
    out[...] = np.signbit(values)
    out *= 1 << 8 * dtype.itemsize - 1
    out |= magnitudes.view(np.uint32).astype(out.dtype)


def _between_halves(bits: Bits, old: DType, new: DType, out: Bits) -> None:
    """bfloat16 to float16 or back, within 16 bits. Only values outside the normal range widen."""
    smallest, span = (0x3880, 0x0F00) if old is DType.bfloat16 else (0x0400, 0x7800)
    above = bits & 0x7FFF
    above -= smallest
    others = np.flatnonzero(above >= span)
    if old is DType.bfloat16:
        above *= 8
        above += 0x0400
    else:
        above = _shift_rounding(above, 3)
        above += 0x3880
    np.bitwise_and(bits, 0x8000, out=out)
    out |= above
    if others.size:
        out.put(others, from_floats(to_floats(bits.take(others), old), new))


def boxes(shape: Shape, most: int) -> Iterator[Box]:
    """Cut an array into boxes of at most `most` elements, in row-major order."""
    whole = tuple(slice(0, size) for size in shape)
    if prod(shape) <= most:
        yield whole
    elif step := most // prod(shape[1:]):
        count = -(-shape[0] // step)
        for i in range(count):
            yield (slice(shape[0] * i // count, shape[0] * (i + 1) // count), *whole[1:])
    else:
        for row in range(shape[0]):
            for rest in boxes(shape[1:], most):
                yield (slice(row, row + 1), *rest)


def moved(start: Shape, box: Box) -> Shape:
    """The corner of `box`, which is counted from `start`."""
    return tuple(first + part.start for first, part in zip(start, box, strict=True))


def read_box(tensor: Tensor, start: Shape, shape: Shape, reader: Reader) -> Bits:
    bits = np.empty(shape, tensor.dtype.bits)
    tensor.fill(start, bits, reader)
    return bits


def load(tensor: Tensor, start: Shape, shape: Shape, reader: Reader) -> Loaded:
    """Read what a box of any float tensor needs. What is computed is not rounded on the way."""
    if isinstance(tensor, Formula):
        return tensor.load(start, shape, reader)
    bits = read_box(tensor, start, shape, reader)
    return lambda box: to_floats(bits[box], tensor.dtype)


class Piecewise(Tensor):
    """Filled in pieces of bounded size, each in row-major order, whatever box is asked for."""

    __slots__ = ()

    @abstractmethod
    def fill_piece(self, start: Shape, out: Bits, reader: Reader) -> None: ...

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        for box in boxes(out.shape, MOST_LOADED):
            wanted = out[box]
            piece = wanted if wanted.flags.c_contiguous else np.empty(wanted.shape, out.dtype)
            self.fill_piece(moved(start, box), piece, reader)
            if piece is not wanted:
                copy(piece, wanted)


class Formula(Piecewise):
    """Values that are worked out in float32, and rounded once to `dtype`."""

    __slots__ = ()

    @abstractmethod
    def load(self, start: Shape, shape: Shape, reader: Reader) -> Loaded:
        """Each box of the result is asked for once, and the caller may overwrite it."""

    def fill_piece(self, start: Shape, out: Bits, reader: Reader) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # NaN and infinity pass, as in torch
            values = self.load(start, out.shape, reader)
            for box in boxes(out.shape, BLOCK):
                from_floats(values(box), self.dtype, out[box])

    def rounded_to(self, dtype: DType) -> Tensor:
        return Cast(self, dtype)


class Computed(Formula):
    """An elementwise function of tensors of one shape."""

    __slots__ = ("function", "inputs")

    def __init__(
        self, function: Callable[..., Floats], inputs: Sequence[Tensor], dtype: DType
    ) -> None:
        super().__init__(inputs[0].shape, dtype)
        self.function = function
        self.inputs = inputs

    def load(self, start: Shape, shape: Shape, reader: Reader) -> Loaded:
        operands = [load(tensor, start, shape, reader) for tensor in self.inputs]
        return lambda box: self.function(*(values(box) for values in operands))


class Cast(Formula):
    """Another tensor in another float type, rounded as torch rounds."""

    __slots__ = ("_base",)

    def __init__(self, base: Tensor, dtype: DType) -> None:
        super().__init__(base.shape, dtype)
        self._base = base

    def load(self, start: Shape, shape: Shape, reader: Reader) -> Loaded:
        return load(self._base, start, shape, reader)

    def fill_piece(self, start: Shape, out: Bits, reader: Reader) -> None:
        halves = {self._base.dtype, self.dtype} == {DType.bfloat16, DType.float16}
        if not halves or isinstance(self._base, Formula):
            super().fill_piece(start, out, reader)
            return
        bits = read_box(self._base, start, out.shape, reader)
        for box in boxes(out.shape, 4 * BLOCK):
            _between_halves(bits[box], self._base.dtype, self.dtype, out[box])


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    """`tensor` in another float type. What is computed anyway is rounded once, not twice."""
    if tensor.dtype is dtype:
        return tensor
    assert tensor.dtype in FLOATS
    if not tensor.shape:  # boxes need an axis
        return cast(tensor.reshape((1,)), dtype).reshape(())
    return tensor.rounded_to(dtype) if isinstance(tensor, Formula) else Cast(tensor, dtype)


def offset(tensor: Tensor, amount: float) -> Tensor:
    return Computed(lambda values: values + amount, [tensor], tensor.dtype)


def scale(tensor: Tensor, factor: float) -> Tensor:
    return Computed(lambda values: values * factor, [tensor], tensor.dtype)
