"""Rounds values to MXFP4: FP4 codes, and a power of two as the scale of each 32."""

from abc import abstractmethod

import numpy as np

from weightferry.errors import RefusedError
from weightferry.tensors.arithmetic import (
    BLOCK,
    MOST_LOADED,
    Floats,
    Piecewise,
    boxes,
    load,
    moved,
    to_floats,
)
from weightferry.tensors.dtypes import Bits, DType
from weightferry.tensors.reader import Reader
from weightferry.tensors.tensor import Shape, Tensor

GROUP = 32

# The values halfway between FP4's magnitudes. A tie goes to the even code.
_HALFWAY = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def quantise(values: Tensor) -> tuple[Tensor, Tensor]:
    """Two codes to a byte, and E8M0 scales, both as uint8. The groups run along the last axis.

    A scale is the least that clips nothing, so values that came from MXFP4 are kept exactly.
    """
    return _Codes(values, 2), _Scales(values, GROUP)


def _exponents(groups: Floats) -> Bits:
    """For each group, the E8M0 byte of the least power of two that brings its peak within 6."""
    magnitudes = np.abs(groups).view(np.int32).ravel()  # as integers, they are in the same order
    peaks = np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.size, GROUP))
    if peaks.max() >= 0x7F80_0000:
        raise RefusedError("there is a NaN or an infinity, which MXFP4 cannot scale. Drop --dtype.")
    # 6 is 1.5 * 2**2. The addition carries into the exponent if the mantissa is above 1.5.
    exponents: Bits = (peaks + 0x3F_FFFF >> 23) - 2
    return exponents.clip(0).astype(np.uint8).reshape(groups.shape[:-1])


class _FromGroups(Piecewise):
    """One byte for every `step` values. It reads whole groups, wherever a box begins and ends."""

    __slots__ = ("_step", "_values")

    def __init__(self, values: Tensor, step: int) -> None:
        super().__init__((*values.shape[:-1], values.shape[-1] // step), DType.uint8)
        self._values, self._step = values, step

    @abstractmethod
    def _encode(self, groups: Floats) -> Bits: ...

    def fill_piece(self, start: Shape, out: Bits, reader: Reader) -> None:
        per_group = GROUP // self._step
        for piece in boxes(out.shape, MOST_LOADED // self._step):
            corner, wanted = moved(start, piece), out[piece]
            first, skipped = divmod(corner[-1], per_group)
            count = -(-(skipped + wanted.shape[-1]) // per_group)
            shape = (*wanted.shape[:-1], count * GROUP)
            values = load(self._values, (*corner[:-1], first * GROUP), shape, reader)
            for box in boxes(shape, max(BLOCK, shape[-1])):
                rows = np.ascontiguousarray(values(box), np.float32)
                encoded = self._encode(rows.reshape(*rows.shape[:-1], count, GROUP))
                encoded = encoded.reshape(*rows.shape[:-1], -1)
                wanted[box[:-1]] = encoded[..., skipped : skipped + wanted.shape[-1]]


class _Scales(_FromGroups):
    __slots__ = ()

    def _encode(self, groups: Floats) -> Bits:
        return _exponents(groups)


class _Codes(_FromGroups):
    """Works its scales out again: keeping those of a whole model would not be constant memory."""

    __slots__ = ()

    def _encode(self, groups: Floats) -> Bits:
        magnitudes = np.abs(groups)
        magnitudes *= to_floats(254 - _exponents(groups), DType.float8_e8m0fnu)[..., None]
        codes: Bits = np.signbit(groups).view(np.uint8) * np.uint8(8)
        for below, halfway in enumerate(_HALFWAY):
            above = magnitudes >= halfway if below % 2 else magnitudes > halfway
            codes += above.view(np.uint8)
        pairs = codes.view("<u2")
        packed: Bits = (pairs | pairs >> 4).astype(np.uint8)
        return packed
