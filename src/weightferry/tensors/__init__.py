"""The lazy tensor: a shape, a dtype, and how to fill a buffer with any box of it."""

from weightferry.tensors.dtypes import DType
from weightferry.tensors.reader import Reader
from weightferry.tensors.region import Region
from weightferry.tensors.stored import Stored
from weightferry.tensors.tensor import Deferred, Shape, Tensor, Zeros, concat, stack

__all__ = [
    "DType",
    "Deferred",
    "Reader",
    "Region",
    "Shape",
    "Stored",
    "Tensor",
    "Zeros",
    "concat",
    "stack",
]
