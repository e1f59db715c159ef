"""INT4, as compressed-tensors packs it: eight codes to an int32, each its value plus 8."""

from dataclasses import dataclass

import numpy as np

from weightferry.codecs.interface import SCALE_TYPES, Decoded, Parts, Scheme
from weightferry.plan import Check
from weightferry.tensors import DType
from weightferry.tensors.four_bit import FourBit, Packing, codes_per_word
from weightferry.tensors.in_memory import Array

PER_WORD = codes_per_word(DType.int32)

_LEVELS = tuple(map(float, range(-8, 8)))


@dataclass(frozen=True)
class Int4(Scheme):
    title = "INT4"
    groups: frozenset[int | None]  # how many codes may share a scale; None stands for a whole row

    def decode(self, name: str, stored: Parts) -> Decoded | None:
        codes = stored.tensors[name]
        if codes.dtype is not DType.int32 or not name.endswith("weight_packed"):
            return None
        weight = name.removesuffix("_packed")
        scale, shape = weight + "_scale", weight + "_shape"
        scales = stored.scales(name, scale, *SCALE_TYPES)
        columns = codes.shape[-1] * PER_WORD
        groups = sorted(group or max(columns, 1) for group in self.groups)
        group = next((g for g in groups if scales.shape[-1:] == (columns // g,)), groups[0])
        stored.require_groups(name, scale, group)
        values = FourBit(codes, scales, Packing("int4", _LEVELS, group))
        if shape not in stored.tensors:
            return Decoded(weight, values, (scale,))

        # Only this tensor's data tells whether the last word of a row is padded.
        stored.require_dtype(shape, DType.int64, DType.int32)
        stored.require_shape(shape, (len(values.shape),))
        recorded = stored.tensors[shape]
        expected = Array(np.array(values.shape, recorded.dtype.name), recorded.dtype)
        complaint = f"{stored.where}: {shape} is not {list(values.shape)}, as its codes imply."
        stored.findings.checks.append(Check(recorded, expected, complaint))
        return Decoded(weight, values, (scale, shape))
