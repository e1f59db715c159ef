"""Optimizers save some of their counters and rates as tensors of one element."""

from typing import Any

from weightferry.containers.torch_file import TorchFile
from weightferry.containers.unpickling import Record
from weightferry.tensors import Tensor
from weightferry.tensors.arithmetic import to_floats


def item(tensor: Tensor) -> float:
    """Raises a ValueError, for `parsing`, if it has another number of elements."""
    if tensor.size != 1:
        raise ValueError(f"a tensor of the shape {list(tensor.shape)} stands for a number")
    bits, dtype = tensor.reshape((1,)).read(), tensor.dtype
    # to_floats would round a large count to float32.
    return float((bits.view(dtype.name) if "int" in dtype.name else to_floats(bits, dtype))[0])


def count(file: TorchFile, value: Any) -> Any:
    """A part of the file's content, as an integer if it was saved as a tensor."""
    return int(item(file.tensor(value, "a counter"))) if isinstance(value, Record) else value
