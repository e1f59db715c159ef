"""Element types. Buffers hold their bits as unsigned integers, so moving one never changes it."""

from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[Any]


class DType(Enum):
    """Named as in torch. The values are the size and the safetensors code."""

    float64 = 8, "F64"
    float32 = 4, "F32"
    float16 = 2, "F16"
    bfloat16 = 2, "BF16"
    float8_e4m3fn = 1, "F8_E4M3"
    float8_e5m2 = 1, "F8_E5M2"
    float8_e4m3fnuz = 1, "F8_E4M3FNUZ"
    float8_e5m2fnuz = 1, "F8_E5M2FNUZ"
    float8_e8m0fnu = 1, "F8_E8M0"
    complex64 = 8, "C64"
    int64 = 8, "I64"
    int32 = 4, "I32"
    int16 = 2, "I16"
    int8 = 1, "I8"
    uint64 = 8, "U64"
    uint32 = 4, "U32"
    uint16 = 2, "U16"
    uint8 = 1, "U8"
    bool = 1, "BOOL"

    def __init__(self, itemsize: int, code: str) -> None:
        self.itemsize = itemsize
        self.code = code
        self.bits = np.dtype(f"<u{itemsize}")

    def __str__(self) -> str:
        return self.name


FLOATS = (DType.bfloat16, DType.float16, DType.float32, DType.float64)
