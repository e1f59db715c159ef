"""NumPy arrays as lazy tensors, by way of a file in memory."""

import numpy as np

from weightferry.storage import Location
from weightferry.tensors import DType, Region, Stored


class Memory(Location):
    """A file that counts its reads."""

    name = "memory"
    parent = None

    def __init__(self, data):
        self._data = data
        self.reads = []

    @property
    def size(self):
        return len(self._data)

    def read_into(self, offset, buffer):
        self.require(offset, len(buffer))
        self.reads.append(len(buffer))
        buffer[:] = self._data[offset : offset + len(buffer)]

    def is_file(self):
        return True

    def is_dir(self):
        return False

    def names(self):
        return []

    def __truediv__(self, name):
        raise NotImplementedError


def stored(array, dtype=None):
    file = Memory(np.ascontiguousarray(array).tobytes())
    return Stored.at(Region(file, 0, file.size), array.shape, dtype or DType[array.dtype.name])


def numbered(shape, start=0):
    """Every element different, so that any one out of place shows."""
    return np.arange(start, start + np.prod(shape, dtype=int), dtype=np.uint32).reshape(shape)
