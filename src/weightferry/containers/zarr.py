"""Uncompressed zarr v2 arrays, as Megatron wrote them: a folder of raw chunks named `2.3.0`.

The zarr library rejects Megatron's `bfloat16` dtype, and would read a missing chunk as zeros.
"""

from itertools import product
from math import prod
from typing import Annotated, Any

import msgspec
import numpy as np

from weightferry.containers.documents import MOST_AXES, parsing, read_json
from weightferry.errors import DamagedError
from weightferry.storage import Location
from weightferry.tensors import DType, Region, Stored, Tensor
from weightferry.tensors.tiling import assemble, grid

HEADER = ".zarray"

_Size = Annotated[int, msgspec.Meta(gt=0)]
_Sizes = Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MOST_AXES)]

_DTYPES = {"bfloat16": DType.bfloat16} | {
    np.dtype(dtype.name).str: dtype
    for dtype in DType
    if not dtype.name.startswith(("bfloat", "float8"))
}


class _Header(msgspec.Struct):
    shape: _Sizes
    chunks: _Sizes
    dtype: str
    order: str
    compressor: Any = None
    filters: Any = None


def read(folder: Location) -> Tensor:
    with parsing(folder / HEADER, "zarr header"):
        header = msgspec.convert(read_json(folder / HEADER), _Header)
        if header.compressor or header.filters or header.order != "C":
            raise ValueError("Megatron writes only raw, row-major chunks")
        dtype = _DTYPES[header.dtype]
        counts = grid(header.shape, header.chunks)
    # Where only a few chunks are missing, the loop below names the first.
    if prod(counts) > (present := len(folder.names())) + 1000:
        raise DamagedError(folder, f"it has {present} files for {prod(counts)} chunks")

    chunks = []
    for cell in product(*map(range, counts)):
        file = folder / (".".join(map(str, cell)) or "0")
        file.refuse_lfs_pointer()
        if file.size != (size := prod(header.chunks) * dtype.itemsize):
            raise DamagedError(file, f"it has {file.size:,} bytes where its chunk takes {size:,}")
        chunk: Tensor = Stored.at(Region(file, 0, file.size), header.chunks, dtype)
        file.holds_array(0, header.chunks, dtype.itemsize)
        corner = tuple(index * step for index, step in zip(cell, header.chunks, strict=True))
        for axis, size in enumerate(header.shape):  # chunks at the edge are stored at full size
            chunk = chunk.narrow(axis, 0, min(chunk.shape[axis], size - corner[axis]))
        chunks.append((corner, chunk))
    return assemble(header.shape, chunks)
