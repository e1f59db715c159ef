"""A small file that we wrote or changed, as a tensor of its bytes."""

import numpy as np

from weightferry.tensors.dtypes import Bits, DType
from weightferry.tensors.reader import Reader
from weightferry.tensors.tensor import Shape, Tensor


class InMemory(Tensor):
    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        super().__init__((len(data),), DType.uint8)
        self.data = data

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        out[...] = np.frombuffer(self.data, np.uint8, out.size, start[0])
