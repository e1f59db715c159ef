"""Tensors whose values are computed, not only moved: casts, offsets and scales.

bfloat16 is the top half of float32, so a few integer operations convert it. That spares every cast
the 0.6 s which importing ml_dtypes takes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightferry.errors import RefusedError
from weightferry.tensors.copying import copy
from weightferry.tensors.dtypes import FLOATS, Bits, DType
from weightferry.tensors.reader import Reader
from weightferry.tensors.tensor import Shape, Tensor

Floats = NDArray[np.floating[Any]]

_BLOCK = 1 << 16  # elements: the temporaries of one block stay in the L2 cache
# The smallest magnitude that rounds to infinity.
_OVERFLOW = {DType.float16: 65520.0, DType.bfloat16: 2.0**128 - 2.0**119}


def to_floats(bits: Bits, dtype: DType) -> Floats:
    """The values as float32, or as float64 if that is what they are."""
    if dtype is DType.bfloat16:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)
    values: Floats = bits.view(dtype.name)
    return values if dtype in (DType.float32, DType.float64) else values.astype(np.float32)


def from_floats(values: Floats, dtype: DType) -> Bits:
    """Round to nearest, ties to even, as torch does. A finite value may not become infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        if dtype is DType.float64:
            return values.astype(np.float64).view(np.uint64)
        single = values.astype(np.float32, copy=False)
        limit = _OVERFLOW.get(dtype, np.inf)
        ordinary = -limit < single.min() and single.max() < limit  # false for any NaN
        if not ordinary and (lost := values[np.isfinite(values) & (np.abs(single) >= limit)]).size:
            raise RefusedError(
                f"the value {lost[0]:g} overflows {dtype}. Choose a wider --dtype, or leave it out."
            )
        if dtype is not DType.bfloat16:
            return single.astype(dtype.name, copy=False).view(dtype.bits)
    bits = single.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    if not ordinary:
        rounded[np.isnan(single)] = 0x7FC0
    return rounded


class Computed(Tensor):
    """An elementwise function of tensors of one shape, in float32, rounded once to `dtype`."""

    __slots__ = ("function", "inputs")

    def __init__(
        self, function: Callable[..., Floats], inputs: Sequence[Tensor], dtype: DType
    ) -> None:
        super().__init__(inputs[0].shape, dtype)
        self.function = function
        self.inputs = inputs

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        operands = []
        for tensor in self.inputs:
            bits = np.empty(out.shape, tensor.dtype.bits)
            tensor.fill(start, bits, reader)
            operands.append((bits.reshape(-1), tensor.dtype))
        result = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        flat = result.reshape(-1)
        for first in range(0, out.size, _BLOCK):
            block = slice(first, first + _BLOCK)
            values = self.function(*(to_floats(bits[block], dtype) for bits, dtype in operands))
            flat[block] = from_floats(values, self.dtype)
        if result is not out:
            copy(result, out)


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    """`tensor` in another float type. What is computed anyway is rounded once, not twice."""
    if tensor.dtype is dtype:
        return tensor
    assert tensor.dtype in FLOATS
    if isinstance(tensor, Computed):
        return Computed(tensor.function, tensor.inputs, dtype)
    return Computed(np.asarray, [tensor], dtype)


def offset(tensor: Tensor, amount: float) -> Tensor:
    return Computed(lambda values: values + amount, [tensor], tensor.dtype)


def scale(tensor: Tensor, factor: float) -> Tensor:
    return Computed(lambda values: values * factor, [tensor], tensor.dtype)
