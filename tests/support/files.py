"""Between torch's tensors and ours, and from a laid-out file to a real one."""

import torch

from weightferry import engine
from weightferry.plan import Plan
from weightferry.proof.arrays import as_torch
from weightferry.storage.folder import FolderTarget
from weightferry.tensors import DType, Tensor


class InMemory(Tensor):
    def __init__(self, values):
        super().__init__(tuple(values.shape), DType[str(values.dtype).removeprefix("torch.")])
        raw = values.flatten().contiguous().view(torch.uint8).numpy()
        self._bits = raw.view(self.dtype.bits).reshape(self.shape)

    def fill(self, start, out, reader):
        out[...] = self._bits[tuple(slice(a, a + n) for a, n in zip(start, out.shape, strict=True))]


def of_every_dtype():
    random = torch.Generator().manual_seed(0)
    values = torch.rand(3, 5, generator=random) * 100
    tensors = {dtype.name: values.to(getattr(torch, dtype.name)) for dtype in DType}
    return tensors | {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 4)}


def assert_equal(found, expected):
    """Bit for bit. `found` may be lazy."""
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        if isinstance(tensor, Tensor):
            tensor = as_torch(tensor.read(), tensor.dtype)
        assert (tensor.dtype, tensor.shape) == (expected[name].dtype, expected[name].shape), name
        assert InMemory(tensor).read().tobytes() == InMemory(expected[name]).read().tobytes(), name


def write(files, folder):
    target = FolderTarget(folder, overwrite=True, sources=())
    engine.execute(Plan(list(files)), target, engine.Budget.divide(1 << 28, 2, 1 << 22))
    return folder
