"""A weight that is read only when asked for, and only the part that is asked for."""

import operator
from collections.abc import Callable
from types import EllipsisType
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from weightferry.proof.arrays import as_numpy, as_torch, require
from weightferry.tensors import Reader, Shape, Tensor
from weightferry.tensors.dtypes import Bits
from weightferry.tensors.tensor import spliced

if TYPE_CHECKING:
    import torch

Index = SupportsIndex | slice | EllipsisType


class LazyWeight:
    """Indexing gives a smaller `LazyWeight` and reads nothing. `numpy` and `torch` read."""

    def __init__(self, tensor: Tensor, read: Callable[[Tensor], Bits]) -> None:
        self._tensor = tensor
        self._read = read
        self.shape: Shape = tensor.shape
        self.ndim: int = len(tensor.shape)
        self.dtype: str = str(tensor.dtype)  # as torch and NumPy name it
        self.nbytes: int = tensor.nbytes

    def __repr__(self) -> str:
        return f"<LazyWeight {self.dtype} {list(self.shape)}>"

    def __getitem__(self, index: Index | tuple[Index, ...]) -> "LazyWeight":
        """Takes integers, slices and `...`, as NumPy does."""
        parts = list(index) if isinstance(index, tuple) else [index]
        at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
        before, after = parts[:at], parts[at + 1 :]
        if (whole := self.ndim - len(before) - len(after)) < 0:
            raise IndexError(f"too many indices for the shape {list(self.shape)}")
        tensor = self._tensor
        for axis, part in reversed(list(enumerate([*before, *[slice(None)] * whole, *after]))):
            tensor = _taken(tensor, axis, part)
        return LazyWeight(tensor, self._read)

    def numpy(self) -> NDArray[Any]:
        """bfloat16 and FP8 have their types from ml_dtypes."""
        return as_numpy(self._read(self._tensor), self._tensor.dtype)

    def torch(self) -> "torch.Tensor":
        require("A torch tensor", "torch")
        return as_torch(self._read(self._tensor), self._tensor.dtype)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)


def _taken(tensor: Tensor, axis: int, index: Any) -> Tensor:
    places = range(tensor.shape[axis])
    if not isinstance(index, slice):
        try:
            place = places[operator.index(index)]
        except IndexError:
            raise IndexError(
                f"index {index} is outside axis {axis} of size {len(places)}"
            ) from None
        return tensor.narrow(axis, place, 1).reshape(spliced(tensor.shape, axis))
    chosen = places[index]
    if len(chosen) <= 1 or chosen.step == 1:
        return tensor.narrow(axis, chosen[0] if chosen else 0, len(chosen))
    return _Stepped(tensor, axis, chosen)


class _Stepped(Tensor):
    """Reads the whole span of its places, as skipping small gaps would be slower."""

    __slots__ = ("_axis", "_base", "_places")

    def __init__(self, base: Tensor, axis: int, places: range) -> None:
        super().__init__(spliced(base.shape, axis, len(places)), base.dtype)
        self._base, self._axis, self._places = base, axis, places

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        axis = self._axis
        places = self._places[start[axis] : start[axis] + out.shape[axis]]
        low, high = sorted((places[0], places[-1]))
        span = np.empty(spliced(out.shape, axis, high + 1 - low), out.dtype)
        self._base.fill(spliced(start, axis, low), span, reader)
        out[...] = span[(slice(None),) * axis + (slice(None, None, places.step),)]
