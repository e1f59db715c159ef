"""What all quantised tensors share: they give float32 values, and their views stay quantised."""

from collections.abc import Callable

from weightferry.tensors.arithmetic import Cast, Formula, Loaded, cast, load
from weightferry.tensors.dtypes import Bits, DType
from weightferry.tensors.reader import Reader
from weightferry.tensors.tensor import Shape, Tensor

View = Callable[[Tensor], Tensor]


class Quantised(Formula):
    """The values that some codes and scales stand for."""

    __slots__ = ("stored_as",)

    def __init__(self, shape: Shape, stored_as: str) -> None:
        super().__init__(shape, DType.float32)
        self.stored_as = stored_as  # the type that `inspect` shows, such as mxfp4

    def permute(self, *order: int) -> Tensor:
        return self._viewed(lambda tensor: tensor.permute(*order))

    def _narrow(self, axis: int, start: int, length: int) -> Tensor:
        return self._viewed(lambda tensor: tensor.narrow(axis, start, length))

    def _reshape(self, shape: Shape) -> Tensor:
        return self._viewed(lambda tensor: tensor.reshape(shape))

    def _viewed(self, view: View) -> Tensor:
        return _Viewed(self, view)


class _Viewed(Quantised):
    """A view that cannot be taken of the codes and scales, so it is taken of their values."""

    __slots__ = ("_base", "_values", "_view")

    def __init__(self, base: Quantised, view: View) -> None:
        self._base, self._view = base, view
        self._values = view(Cast(base, DType.float32))
        super().__init__(self._values.shape, base.stored_as)

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        self._values.fill(start, out, reader)

    def load(self, start: Shape, shape: Shape, reader: Reader) -> Loaded:
        return load(self._values, start, shape, reader)

    def rounded_to(self, dtype: DType) -> Tensor:
        return _RoundedFirst(self, self._view(cast(self._base, dtype)))

    def _viewed(self, view: View) -> Tensor:
        return _Viewed(self._base, lambda tensor: view(self._view(tensor)))


class _RoundedFirst(Cast):
    """A cast of a view, filled from the same view of a cast, which can use lookup tables."""

    __slots__ = ("_rounded",)

    def __init__(self, base: Tensor, rounded: Tensor) -> None:
        super().__init__(base, rounded.dtype)
        self._rounded = rounded

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        self._rounded.fill(start, out, reader)


class Exponents(Tensor):
    """E8M0 scales that are stored as plain bytes."""

    __slots__ = ("_bytes",)

    def __init__(self, stored: Tensor) -> None:
        super().__init__(stored.shape, DType.float8_e8m0fnu)
        self._bytes = stored

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        self._bytes.fill(start, out, reader)

    def permute(self, *order: int) -> Tensor:
        return Exponents(self._bytes.permute(*order))

    def _narrow(self, axis: int, start: int, length: int) -> Tensor:
        return Exponents(self._bytes.narrow(axis, start, length))

    def _reshape(self, shape: Shape) -> Tensor:
        return Exponents(self._bytes.reshape(shape))
