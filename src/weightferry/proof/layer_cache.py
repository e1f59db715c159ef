"""Keeps the weights of one layer in memory, as they are stored, and gives them out as float32."""

from typing import Any

import numpy as np

from weightferry.proof.arrays import as_torch
from weightferry.proof.passes import Pass
from weightferry.storage.memory import allocate
from weightferry.tensors import DType, Reader, Shape, Tensor
from weightferry.tensors.copying import copy
from weightferry.tensors.dtypes import FLOATS, Bits
from weightferry.units import GIB

# Room for a layer or the head of a 70B model. What is beyond it is read again for each variant.
MOST_HELD = 3 * GIB
_ALIGNMENT = 64  # bytes, a line of the CPU's cache


class LayerCache:
    """Holds each tensor from its first use until `clear`, while there is room."""

    def __init__(self, reading: Pass, model_bytes: int) -> None:
        self._reading = reading
        # Every layer uses the same memory, since fresh pages cost more than reading into them.
        self._memory = allocate(min(MOST_HELD, model_bytes))
        self._free = self._memory[:0]
        self._held: dict[Tensor, Bits] = {}

    def clear(self, *, hold: bool = True) -> None:
        self._held.clear()
        self._free = self._memory if hold else self._memory[:0]

    def get(self, tensor: Tensor) -> Bits | None:
        if tensor not in self._held and (size := tensor.nbytes) <= len(self._free):
            room, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
            self._held[tensor] = room.view(tensor.dtype.bits).reshape(tensor.shape)
            self._reading.read_into(tensor, self._held[tensor])
        return self._held.get(tensor)


class Cached(Tensor):
    """A tensor that is read through the cache."""

    __slots__ = ("_base", "_cache")

    def __init__(self, base: Tensor, cache: LayerCache) -> None:
        super().__init__(base.shape, base.dtype)
        self._base, self._cache = base, cache

    def held(self, start: Shape, shape: Shape) -> Bits | None:
        """A box of the tensor without a copy, unless the cache has no room for it."""
        bits = self._cache.get(self._base)
        box = [slice(at, at + size) for at, size in zip(start, shape, strict=True)]
        index: tuple[Any, ...] = (*box, ...)  # the dots keep a scalar an array
        return None if bits is None else bits[index]

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        if (bits := self.held(start, out.shape)) is None:
            self._base.fill(start, out, reader)
        elif out.flags.c_contiguous:  # torch copies on all cores, but is slow to transpose
            as_torch(out, self.dtype).copy_(as_torch(bits, self.dtype))
        else:
            copy(bits, out)


class Switched(Tensor):
    """A weight as the running variant has it, so that the views of it are built only once.

    A matrix is widened to float32 here, which takes a single copy if `current` is in the cache.
    """

    __slots__ = ("current",)

    def __init__(self, current: Tensor) -> None:
        is_matrix = len(current.shape) > 1 and current.dtype in FLOATS
        super().__init__(current.shape, DType.float32 if is_matrix else current.dtype)
        self.current = current

    def held(self, start: Shape, shape: Shape) -> Bits | None:
        """A box in the stored type without a copy, if the variant leaves this weight as it is."""
        return self.current.held(start, shape) if isinstance(self.current, Cached) else None

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        current = self.current
        if (bits := self.held(start, out.shape)) is None:
            bits = np.empty(out.shape, current.dtype.bits)
            current.fill(start, bits, reader)
        as_torch(out, self.dtype).copy_(as_torch(bits, current.dtype))
