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

# The rows of zeros that a vocabulary may end with: those of the release, and Megatron's for a rank.
_OWN_PADDING, _PADDING_PER_CHUNK = 512, 128
_GLANCE = 64  # bytes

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


def read(folder: Location, *, may_be_zero: bool = False) -> Tensor:
    """`may_be_zero` is for a tensor that starts as zeros, which are then no sign of damage."""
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
        file = _file_of(folder, cell)
        file.refuse_lfs_pointer()
        if file.size != (size := prod(header.chunks) * dtype.itemsize):
            raise DamagedError(file, f"it has {file.size:,} bytes where its chunk takes {size:,}")
        chunk: Tensor = Stored.at(Region(file, 0, file.size), header.chunks, dtype)
        if not may_be_zero:
            file.holds_array(0, header.chunks, dtype.itemsize, _padding(folder, header, cell))
        corner = tuple(index * step for index, step in zip(cell, header.chunks, strict=True))
        for axis, size in enumerate(header.shape):  # chunks at the edge are stored at full size
            chunk = chunk.narrow(axis, 0, min(chunk.shape[axis], size - corner[axis]))
        chunks.append((corner, chunk))
    return assemble(header.shape, chunks)


def _file_of(folder: Location, cell: tuple[int, ...]) -> Location:
    return folder / (".".join(map(str, cell)) or "0")


def _padding(folder: Location, header: _Header, cell: tuple[int, ...]) -> int:
    """How many of a chunk's last rows may be zero. Only a vocabulary is not stacked by layers."""
    if len(header.shape) != 2 or header.chunks[0] == 1:
        return 0
    rows, step = header.shape[0], header.chunks[0]
    first_spare = max(1, rows - _OWN_PADDING - _PADDING_PER_CHUNK * (rows // step))
    stop = (cell[0] + 1) * step
    if first_spare < stop < rows:  # padding would go on in the next chunk
        following = _file_of(folder, (cell[0] + 1, cell[1]))
        if any(following.read(0, min(_GLANCE, following.size))):
            return 0
    return min(max(0, stop - first_spare), step)
