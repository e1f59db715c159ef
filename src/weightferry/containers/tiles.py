"""An array stored as HDF5 chunks: equal tiles, each through one filter, anywhere in a file.

Tiles are tall and narrow, so a few rows of the array touch a whole strip of them. Weights hardly
compress, and the LZ4 filter then stores a tile as it is, behind a header. So a strip is usually one
read and one strided copy, with no work for each tile.
"""

import struct
import zlib
from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from weightferry.errors import DamagedError, needing
from weightferry.storage.memo import Memo
from weightferry.tensors import DType, Reader, Region, Shape, Tensor
from weightferry.tensors.copying import copy
from weightferry.tensors.dtypes import Bits
from weightferry.tensors.tiling import grid
from weightferry.units import MIB

PLAIN, DEFLATE, LZ4 = 0, 1, 32004  # HDF5's numbers for its filters
MOST_TILE_BYTES = 64 * MIB  # h5py chooses at most 1 MiB
# For what neighbouring slabs both need: the places of tiles, and the strips that they cut through.
CACHE_BYTES = 40 * MIB

_STRIP_BYTES = 8 * MIB
_LZ4_HEADER = struct.Struct(">QI")  # the bytes in all, and in a block
_BLOCK_HEADER = struct.Struct(">I")  # the bytes that this block is stored in
_HEADERS = _LZ4_HEADER.size + _BLOCK_HEADER.size


class Places(NamedTuple):
    """Where the tiles are. Each array has the shape of their grid."""

    offsets: Bits
    sizes: Bits
    filters: Bits


class Tiled(Tensor):
    """A tensor that HDF5 stores in tiles, which may be compressed."""

    __slots__ = ("_cache", "_find", "_name", "_region", "_tile", "_tile_bytes")

    def __init__(
        self,
        name: str,
        shape: Shape,
        dtype: DType,
        tile: Shape,
        region: Region,
        find: Callable[[], Bits],
        cache: Memo[Bits],
    ) -> None:
        """`find` gives the arrays of `Places`, stacked. It is not called until data is wanted."""
        super().__init__(shape, dtype)
        self._name, self._region, self._find, self._cache = name, region, find, cache
        self._tile, self._tile_bytes = tile, prod(tile) * dtype.itemsize

    def fill(self, start: Shape, out: Bits, reader: Reader) -> None:
        *leading, width = self._tile
        count = prod(grid(self.shape, self._tile))
        places = self._cache.get(self._name, self._find, 24 * count)  # three int64 a tile
        # A slab ends within a row. That row and the whole rows beside it must share their strips.
        one_row = out.ndim > 1 and out.size == out.shape[-1]
        left, right = (0, self.shape[-1]) if one_row else (start[-1], start[-1] + out.shape[-1])
        columns = range(left // width, -(-right // width))
        per_strip = max(1, _STRIP_BYTES // self._tile_bytes)

        for cuts in product(*map(_cuts, start, out.shape, leading)):
            cell = tuple(cut.number for cut in cuts)
            used_up = all(cut.inside == slice(0, n) for cut, n in zip(cuts, leading, strict=True))
            for first in columns[::per_strip]:
                stop = min(first + per_strip, columns.stop)
                low = max(start[-1], first * width)
                high = min(start[-1] + out.shape[-1], stop * width)
                if low >= high:
                    continue
                wanted = Places(*(array[cell][first:stop] for array in places))
                if used_up:
                    strip = self._load(wanted, reader)
                else:
                    strip = self._shared((self._name, cell, first, stop), wanted, reader)
                _copy_columns(
                    np.moveaxis(strip, 0, -2)[tuple(cut.inside for cut in cuts)],
                    low - first * width,
                    out[(*(cut.of_box for cut in cuts), slice(low - start[-1], high - start[-1]))],
                )

    def _shared(self, key: Hashable, wanted: Places, reader: Reader) -> Bits:
        nbytes = len(wanted.sizes) * self._tile_bytes
        return self._cache.get(key, lambda: self._load(wanted, reader), nbytes)

    def _load(self, places: Places, reader: Reader) -> Bits:
        """The tiles, one after another. Each slot has room for the header of an LZ4 tile."""
        offsets, sizes, filters = places
        slots = np.empty((len(sizes), _HEADERS + self._tile_bytes), np.uint8)
        fits = (sizes == slots.shape[1]) & (filters == LZ4)
        breaks = (offsets[1:] != offsets[:-1] + sizes[:-1]) | (fits[1:] != fits[:-1])
        as_it_is = struct.pack(">QII", *[self._tile_bytes] * 3)

        for first, stop in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(sizes)]):
            run = slots[first:stop]
            stored = run.reshape(-1) if fits[first] else np.empty(sizes[first:stop].sum(), np.uint8)
            reader.read_range(self._region, int(offsets[first]), stored.data)
            if fits[first] and run[:, :_HEADERS].tobytes() == as_it_is * len(run):
                continue
            ends = np.cumsum(sizes[first:stop])[:-1]
            for slot, data, kind in zip(run, np.split(stored, ends), filters[first:], strict=False):
                slot[_HEADERS:] = np.frombuffer(self._decode(data.data, kind), np.uint8)
        return slots[:, _HEADERS:].view(self.dtype.bits).reshape(len(sizes), *self._tile)

    def _decode(self, stored: memoryview, kind: int) -> bytes | memoryview:
        with needing("lz4", "A compressed Cerebras checkpoint"):
            from lz4.block import LZ4BlockError

        data: bytes | memoryview = stored
        try:
            if kind == LZ4:
                data = b"".join(_lz4_blocks(stored, self._tile_bytes))
            elif kind == DEFLATE:
                data = zlib.decompressobj().decompress(stored, self._tile_bytes + 1)
        except (LZ4BlockError, zlib.error, struct.error, ValueError):
            data = b""
        if len(data) != self._tile_bytes:
            raise DamagedError(self._region.file, f"a chunk of {self._name} does not decompress")
        return data


def _lz4_blocks(stored: memoryview, size: int) -> Iterator[bytes | memoryview]:
    from lz4.block import decompress

    total, block_size = _LZ4_HEADER.unpack_from(stored)
    if total != size:
        raise ValueError("not the size of a tile")
    position = _LZ4_HEADER.size
    for done in range(0, size, block_size):
        wanted = min(block_size, size - done)
        (length,) = _BLOCK_HEADER.unpack_from(stored, position)
        position += _BLOCK_HEADER.size + length
        block = stored[position - length : position]
        yield block if length == wanted else decompress(block, uncompressed_size=wanted)


class _Cut(NamedTuple):
    """Where a box and a tile overlap on one axis."""

    number: int  # of the tile
    inside: slice
    of_box: slice


def _cuts(start: int, length: int, step: int) -> Iterator[_Cut]:
    for number in range(start // step, -(-(start + length) // step)):
        corner = number * step
        low, high = max(start, corner), min(start + length, corner + step)
        yield _Cut(number, slice(low - corner, high - corner), slice(low - start, high - start))


def _copy_columns(tiles: Bits, skip: int, out: Bits) -> None:
    """Fill `out` from [..., tile, column], taken as one axis from `skip` on."""
    width, done = tiles.shape[-1], 0
    while left := out.shape[-1] - done:
        number, column = divmod(skip + done, width)
        count, taken = (
            (1, min(left, width - column)) if column or left < width else (left // width, width)
        )
        part = out[..., done : done + count * taken].reshape(*out.shape[:-1], count, taken)
        copy(tiles[..., number : number + count, column : column + taken], part)
        done += count * taken
