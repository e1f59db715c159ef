"""Tensors whose values are in memory already."""

from typing import Any

import numpy as np

from weightferry.tensors.dtypes import Bits, DType
from weightferry.tensors.reader import Reader
from weightferry.tensors.tensor import Shape, Tensor


class InMemory(Tensor):
    """A small file that we wrote or changed, as a tensor of its bytes."""

    __slots__ = ("data",)

    def __init__(self, data: bytes) -> None:
        super().__init__((len(data),), DType.uint8)
        self.data = data

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        out[...] = np.frombuffer(self.data, np.uint8, out.size, start[0])


class Array(Tensor):
    """A caller's torch tensor on any device, or anything that NumPy can index and convert."""

    __slots__ = ("_array",)

    def __init__(self, array: Any, dtype: DType) -> None:
        super().__init__(tuple(array.shape), dtype)
        self._array = array

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        box = tuple(slice(at, at + size) for at, size in zip(start, out.shape, strict=True))
        part = self._array[(*box, ...)]
        if hasattr(part, "detach"):
            import torch

            # NumPy cannot take torch's bfloat16 or FP8, so they pass as integers of their size.
            part = part.detach().cpu().view(getattr(torch, f"int{8 * out.itemsize}")).numpy()
        out[...] = np.asarray(part).view(out.dtype)
