"""Tensors that no file holds."""

import numpy as np

from weightferry.tensors.arithmetic import from_floats
from weightferry.tensors.dtypes import FLOATS, Bits, DType
from weightferry.tensors.reader import Reader
from weightferry.tensors.tensor import Shape, Tensor


class Constant(Tensor):
    """A tensor that has one value everywhere."""

    __slots__ = ("_bits",)

    def __init__(self, shape: Shape, dtype: DType, value: float) -> None:
        super().__init__(shape, dtype)
        values = np.array([value], np.float64 if dtype in FLOATS else dtype.name)
        self._bits = from_floats(values, dtype) if dtype in FLOATS else values.view(dtype.bits)

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        out[...] = self._bits[0]


class Normal(Tensor):
    """A random matrix. Each row has its own seed, so the values do not depend on how it is cut."""

    __slots__ = ("_deviation",)

    def __init__(self, shape: Shape, dtype: DType, deviation: float) -> None:
        super().__init__(shape, dtype)
        self._deviation = deviation

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        first, skipped = start
        for number, row in enumerate(out, first):
            values = np.random.default_rng(number).standard_normal(skipped + len(row), np.float32)
            row[:] = from_floats(values[skipped:] * self._deviation, self.dtype)
