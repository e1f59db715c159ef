"""The bits of a tensor as a NumPy array or a torch tensor, without a copy."""

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from weightferry.errors import UsageError
from weightferry.tensors import DType
from weightferry.tensors.dtypes import Bits

if TYPE_CHECKING:
    import torch


def require(purpose: str, *packages: str) -> None:
    if absent := [package for package in packages if not find_spec(package)]:
        raise UsageError(
            f"{purpose} needs {' and '.join(absent)}. Run: pip install 'weightferry[check]'"
        )


def as_numpy(bits: Bits, dtype: DType) -> NDArray[Any]:
    if dtype.name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401 (teaches NumPy these names)
    return bits.view(dtype.name)


def as_torch(bits: Bits, dtype: DType) -> "torch.Tensor":
    import torch

    return torch.from_numpy(bits.view(f"i{bits.itemsize}")).view(getattr(torch, dtype.name))
