"""What a quantisation scheme must provide, and the checks that all of them make."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from weightferry.errors import DamagedError, RefusedError
from weightferry.findings import Findings
from weightferry.plan import Check
from weightferry.tensors import DType, Shape, Tensor, Zeros
from weightferry.tensors.dtypes import FLOATS
from weightferry.tensors.four_bit import codes_per_word
from weightferry.tensors.quantised import Exponents

WRONG_CONFIG = "Check that config.json belongs to these weights."


class Decoded(NamedTuple):
    """One weight, under the name that it has in an unquantised checkpoint."""

    name: str
    values: Tensor
    parts: tuple[str, ...]  # the stored tensors beside its codes, such as its scales


@dataclass(frozen=True)
class Parts:
    """The codes, scales and other tensors that a quantised checkpoint stores."""

    tensors: Mapping[str, Tensor]
    where: object
    findings: Findings

    def beside(self, codes: str, name: str) -> Tensor:
        """A tensor that the matrix `codes` cannot be decoded without."""
        if name not in self.tensors or len(self.tensors[codes].shape) < 2:
            dtype = self.tensors[codes].dtype
            raise DamagedError(
                self.where, f"{codes} is {dtype}, but is not a matrix with a {name} beside it"
            )
        return self.tensors[name]

    def require_dtype(self, name: str, *dtypes: DType) -> None:
        if (found := self.tensors[name].dtype) not in dtypes:
            raise RefusedError(
                f"{self.where}: {name} is {found}, and weightferry decodes it only as "
                f"{' or '.join(map(str, dtypes))}. Convert the unquantised checkpoint."
            )

    def require_shape(self, name: str, shape: Shape) -> None:
        if (found := self.tensors[name].shape) != shape:
            raise DamagedError(
                self.where,
                f"{name} has the shape {list(found)}, but its codes call for {list(shape)}",
                WRONG_CONFIG,
            )

    def scales(self, codes: str, name: str, *dtypes: DType) -> Tensor:
        """Scales of one of these types. Plain bytes are taken for E8M0 exponents."""
        scales = self.beside(codes, name)
        self.require_dtype(name, *dtypes)
        return Exponents(scales) if scales.dtype is DType.uint8 else scales

    def require_groups(self, codes: str, scales: str, group: int) -> None:
        """There must be one scale for every `group` of the 4-bit codes in a row."""
        packed = self.tensors[codes]
        count, rest = divmod(packed.shape[-1] * codes_per_word(packed.dtype), group)
        if rest:
            problem = f"the rows of {codes} do not divide into groups of {group}"
            raise DamagedError(self.where, problem, WRONG_CONFIG)
        self.require_shape(scales, (*packed.shape[:-1], count))


SCALE_TYPES = tuple(dtype for dtype in FLOATS if dtype is not DType.float64)
EXPONENT_TYPES = DType.float8_e8m0fnu, DType.uint8


class Scheme(ABC):
    """One way to store weights as codes and scales. A checkpoint may use several."""

    title: ClassVar[str]  # what messages call it

    @abstractmethod
    def decode(self, name: str, stored: Parts) -> Decoded | None:
        """The weight whose codes are stored under `name`, if they are codes of this scheme."""


def require_zero(name: str, stored: Parts) -> None:
    """Some writers store the zero points of a symmetric scheme."""
    tensor = stored.tensors[name]
    complaint = f"{stored.where}: {name} is not zero, though the scheme is symmetric."
    stored.findings.checks.append(Check(tensor, Zeros(tensor.shape, tensor.dtype), complaint))
