"""Packed 4-bit codes with one scale for each group of them, as the values that they stand for."""

import threading
from collections.abc import Callable
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from weightferry.errors import RefusedError
from weightferry.tensors.arithmetic import (
    BLOCK,
    MOST_LOADED,
    Box,
    Cast,
    Floats,
    Loaded,
    boxes,
    from_floats,
    moved,
    read_box,
    to_floats,
)
from weightferry.tensors.copying import copy
from weightferry.tensors.dtypes import Bits, DType
from weightferry.tensors.quantised import Quantised
from weightferry.tensors.reader import Reader
from weightferry.tensors.tensor import Shape, Tensor, spliced

# The values of FP4's 16 codes. The top bit is the sign.
E2M1 = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))

_BYTES = 256
_LONGEST_RUN = 32
_MOST_SCALES = 8192  # in one table. That is every bfloat16 of either sign within 32 powers of two.


class Packing(NamedTuple):
    """How a scheme's codes become values. The low bits of a word hold its first code."""

    name: str
    levels: tuple[float, ...]  # the value of each code, before it is scaled
    group: int  # how many neighbouring codes share a scale; it fills whole words
    # Joins the scale of a group with that of the whole tensor, if there is one.
    join: Callable[[Floats, Floats], Floats] = np.multiply


class _Runs(NamedTuple):
    """What a box needs, widened to whole runs. The codes of a run share a scale."""

    codes: Bits  # [..., runs, bytes]
    scales: Bits  # [..., runs]
    skipped: int  # the values in each row that come before the box


class FourBit(Quantised):
    """Each code's level times its group's scale.

    `codes` and `scales` have the packed axis last, and the values have it at `axis`. A view that
    leaves that axis whole is taken of the codes and scales, so no value is decoded in vain.
    """

    __slots__ = ("_axis", "_codes", "_global_scale", "_packing", "_scales")

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        packing: Packing,
        global_scale: Tensor | None = None,
        axis: int = -1,
    ) -> None:
        self._codes, self._scales, self._global_scale = codes, scales, global_scale
        self._packing, self._axis = packing, axis % len(codes.shape)
        length = codes.shape[-1] * codes_per_word(codes.dtype)
        super().__init__(spliced(codes.shape[:-1], self._axis, length, count=0), packing.name)

    def load(self, start: Shape, shape: Shape, reader: Reader) -> Loaded:
        runs = self._read(self._packed_last(start), self._packed_last(shape), reader)
        factors = self._factors(runs.scales, reader)
        run = 2 * runs.codes.shape[-1]

        def values(box: Box) -> Floats:
            rows, columns = (*box[: self._axis], *box[self._axis + 1 :]), box[self._axis]
            first, stop = runs.skipped + columns.start, runs.skipped + columns.stop
            met = (*rows, slice(first // run, -(-stop // run)))
            result = self._values(runs.codes[met], factors[met])[..., first % run :]
            return np.moveaxis(result[..., : stop - first], -1, self._axis)

        return values

    def rounded_to(self, dtype: DType) -> Tensor:
        return _LookedUp(self, dtype)

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        self.rounded_to(self.dtype).fill(start, out, reader)

    @property
    def _levels(self) -> Floats:
        return np.array(self._packing.levels, np.float32)

    def _values(self, codes: Bits, factors: Floats) -> Floats:
        """The rows that some runs stand for."""
        (pairs,) = _in_pairs(self._levels.view(np.uint32)[None])
        values: Floats = pairs.take(codes, mode="wrap").view(np.float32)
        with np.errstate(all="ignore"):  # NaN and infinity pass, as in torch
            values *= factors[..., None]
        return values.reshape(*values.shape[:-2], -1)

    def _packed_last(self, sizes: Shape) -> Shape:
        return (*spliced(sizes, self._axis), sizes[self._axis])

    def _read(self, start: Shape, shape: Shape, reader: Reader) -> _Runs:
        """`start` and `shape` have the packed axis last."""
        group = self._packing.group
        run = gcd(group, _LONGEST_RUN)
        first, stop = start[-1] // run, -(-(start[-1] + shape[-1]) // run)

        def columns(tensor: Tensor, left: int, right: int) -> Bits:
            return read_box(tensor, (*start[:-1], left), (*shape[:-1], right - left), reader)

        words = run // codes_per_word(self._codes.dtype)
        codes = columns(self._codes, first * words, stop * words).view(np.uint8)
        groups = np.arange(first, stop) * run // group
        scales = columns(self._scales, int(groups[0]), int(groups[-1]) + 1)
        if run != group:
            scales = scales.take(groups - groups[0], -1)
        return _Runs(codes.reshape(*scales.shape, run // 2), scales, start[-1] % run)

    def _factors(self, scales: Bits, reader: Reader) -> Floats:
        factors = to_floats(scales, self._scales.dtype)
        if (whole := self._global_scale) is None:
            return factors
        with np.errstate(all="ignore"):
            return self._packing.join(factors, to_floats(whole.read(reader), whole.dtype))

    def _with(self, view: Callable[[Tensor], Tensor], axis: int) -> "FourBit":
        codes, scales = view(self._codes), view(self._scales)
        return FourBit(codes, scales, self._packing, self._global_scale, axis)

    def _stored_axis(self, axis: int) -> int:
        return axis - (axis > self._axis)

    def permute(self, *order: int) -> Tensor:
        others = [self._stored_axis(axis) for axis in order if axis != self._axis]
        if others == sorted(others):
            return self._with(lambda stored: stored, order.index(self._axis))
        return self._with(
            lambda stored: stored.permute(*others, len(others)), order.index(self._axis)
        )

    def _narrow(self, axis: int, start: int, length: int) -> Tensor:
        if axis == self._axis:
            return super()._narrow(axis, start, length)
        axis = self._stored_axis(axis)
        return self._with(lambda stored: stored.narrow(axis, start, length), self._axis)

    def _reshape(self, shape: Shape) -> Tensor:
        packed = prod(self.shape[: self._axis]), self.shape[self._axis]
        for axis, size in enumerate(shape):
            if (prod(shape[:axis]), size) == packed:
                others = spliced(shape, axis)
                break
        else:
            return super()._reshape(shape)
        return self._with(lambda stored: stored.reshape((*others, stored.shape[-1])), axis)


def codes_per_word(dtype: DType) -> int:
    return 2 * dtype.itemsize


def _in_pairs(values: Bits) -> Bits:
    """For each row of 16 values, the two that each byte stands for, as one wider integer."""
    low = values.astype(f"<u{2 * values.itemsize}")
    high = low << 8 * values.itemsize
    pairs: Bits = high[:, :, None] | low[:, None, :]
    return pairs.reshape(-1, _BYTES)


class _LookedUp(Cast):
    """Few different scales occur, so one table has the two values of each byte under each scale."""

    __slots__ = ()
    _base: FourBit

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        base = self._base
        start, out = base._packed_last(start), np.moveaxis(out, base._axis, -1)
        for piece in boxes(out.shape, MOST_LOADED):
            self._fill_rows(moved(start, piece), out[piece], reader)

    def _fill_rows(self, start: Shape, out: Bits, reader: Reader) -> None:
        """`start` and `out` have the packed axis last."""
        runs = self._base._read(start, out.shape, reader)
        table, offsets = self._table(runs.scales, out.size, reader)
        run_bytes = runs.codes.shape[-1]
        codes = runs.codes.reshape(*out.shape[:-1], -1)
        for box in boxes(out.shape, max(BLOCK, out.shape[-1])):
            rows, wanted = box[:-1], out[box]
            if table is None:
                factors = self._base._factors(runs.scales[rows], reader)
                values = from_floats(self._base._values(runs.codes[rows], factors), self.dtype)
            else:
                places = offsets[rows].repeat(run_bytes, -1)
                places |= codes[rows]
                if wanted.flags.c_contiguous and wanted.size == 2 * places.size:
                    table.take(places, out=wanted.view(table.dtype), mode="wrap")
                    continue
                values = table.take(places, mode="wrap").view(out.dtype)
            copy(values[..., runs.skipped :][..., : out.shape[-1]], wanted)

    def _table(self, scales: Bits, size: int, reader: Reader) -> tuple[Bits | None, Bits]:
        """The table, if one pays for `size` values, and where each scale's part of it begins."""
        base = self._base
        if scales.itemsize > 2 or self.dtype.itemsize > 4:
            return None, scales
        kind = base._packing, base._scales.dtype, self.dtype
        table = _shared_table(*kind) if base._global_scale is None else _Table(*kind)
        offsets = table.offsets_of(scales, size, lambda new: base._factors(new, reader))
        return (None, scales) if offsets is None else (table.pairs, offsets)


class _Table:
    """The two values of each byte, under each scale that has occurred so far."""

    def __init__(self, packing: Packing, scale_type: DType, dtype: DType) -> None:
        self._levels, self._dtype = np.array(packing.levels, np.float32), dtype
        possible = 1 << 8 * scale_type.itemsize
        room = min(possible, _MOST_SCALES) * _BYTES
        self.pairs: Bits = np.empty(room, f"<u{2 * dtype.itemsize}")
        # No scale's part begins at an odd place, so that marks a scale without one.
        self._offsets: Bits = np.ones(possible, np.min_scalar_type(room - 1))
        self._used = 0
        self._lock = threading.Lock()

    def offsets_of(self, scales: Bits, size: int, factors: Callable[[Bits], Floats]) -> Bits | None:
        offsets = self._offsets.take(scales, mode="wrap")
        if not np.bitwise_or.reduce(offsets, axis=None) & 1:
            return offsets
        occurs = np.zeros(len(self._offsets), bool)
        occurs[scales.astype(np.intp)] = True
        with self._lock:
            new = np.flatnonzero(occurs & (self._offsets == 1))
            start, stop = self._used, self._used + len(new) * _BYTES
            if stop > len(self.pairs) or stop - start > size:
                return None
            if len(new):
                try:
                    with np.errstate(all="ignore"):
                        values = factors(new.astype(scales.dtype))[:, None] * self._levels
                        rounded = from_floats(values, self._dtype)
                except RefusedError:  # perhaps for a code that does not occur
                    return None
                self.pairs[start:stop], self._used = _in_pairs(rounded).ravel(), stop
                self._offsets[new] = np.arange(start, stop, _BYTES)
        return self._offsets.take(scales, mode="wrap")


# Without a scale of their own, all tensors of a checkpoint can use one table.
_shared_table = lru_cache(maxsize=4)(_Table)
