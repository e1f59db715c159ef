"""Between torch's tensors and our lazy ones."""

import numpy as np
import torch
from hypothesis import strategies as st

from weightferry.tensors import DType, Reader, Tensor


class Held(Tensor):
    def __init__(self, values):
        super().__init__(tuple(values.shape), DType[str(values.dtype).removeprefix("torch.")])
        self._bits = values.contiguous().view(torch.uint8).numpy().view(self.dtype.bits)

    def fill(self, start, out, reader):
        out[...] = self._bits[tuple(map(slice, start, np.add(start, out.shape)))]


def _in_torch(bits, dtype):
    raw = torch.from_numpy(np.ascontiguousarray(bits).reshape(-1).view(np.uint8))
    return raw.view(getattr(torch, dtype.name)).reshape(bits.shape)


def evaluated(tensor):
    return _in_torch(tensor.read(), tensor.dtype)


def box_of(tensor, box, *, transposed=False):
    shape = [part.stop - part.start for part in box]
    out = np.empty(shape, tensor.dtype.bits, order="F" if transposed else "C")
    tensor.fill(tuple(part.start for part in box), out, Reader())
    return _in_torch(out, tensor.dtype)


def boxes_in(shape):
    ends = (st.sets(st.integers(0, size), min_size=2, max_size=2) for size in shape)
    return st.tuples(*(pair.map(lambda two: slice(*sorted(two))) for pair in ends))


def assert_same_values(found, expected):
    """Bit for bit, but that any NaN equals any other."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    numbers = ~expected.float().isnan()
    assert torch.equal(~found.float().isnan(), numbers)
    assert torch.equal(found[numbers].view(torch.uint8), expected[numbers].view(torch.uint8))
