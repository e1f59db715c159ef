"""NVFP4: FP4 codes, an FP8 scale for each 16 of them, and a global scale for the whole tensor."""

from dataclasses import dataclass

import numpy as np

from weightferry.codecs.interface import SCALE_TYPES, Decoded, Parts, Scheme
from weightferry.tensors import DType
from weightferry.tensors.four_bit import E2M1, FourBit, Packing

GROUP = 16


@dataclass(frozen=True)
class Nvfp4(Scheme):
    """The two suffixes follow the name of the weight."""

    title = "NVFP4"
    codes: str
    global_scale: str
    packing: Packing

    def decode(self, name: str, stored: Parts) -> Decoded | None:
        codes, weight = stored.tensors[name], name.removesuffix(self.codes)
        if codes.dtype is not DType.uint8 or not name.endswith("weight" + self.codes):
            return None
        scale, global_scale = weight + "_scale", weight + self.global_scale
        scales = stored.scales(name, scale, DType.float8_e4m3fn)
        stored.require_groups(name, scale, GROUP)
        whole = stored.scales(name, global_scale, *SCALE_TYPES)
        if whole.size != 1:
            stored.require_shape(global_scale, (1,))
        values = FourBit(codes, scales, self.packing, whole.reshape((1,)))
        return Decoded(weight, values, (scale, global_scale))


COMPRESSED_TENSORS = Nvfp4("_packed", "_global_scale", Packing("nvfp4", E2M1, GROUP, np.divide))
# ModelOpt decodes the code for -0 as +0.
MODELOPT = Nvfp4("", "_scale_2", Packing("nvfp4", tuple(level or 0.0 for level in E2M1), GROUP))
