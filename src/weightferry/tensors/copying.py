"""Copying between arrays whose memory order differs."""

import numpy as np

from weightferry.tensors.dtypes import Bits

_TILE = 512
# Rows a power of two apart share a few cache sets; this much padding spreads them over all.
_PADDING = 32


def copy(source: Bits, out: Bits) -> None:
    """`out[...] = source`, about ten times faster than NumPy where that is a large transpose."""
    if source.size >= 64 * 64:
        inner, outer = _densest_axis(source), _densest_axis(out)
        if inner != outer:
            source = np.moveaxis(source, (outer, inner), (-2, -1))
            out = np.moveaxis(out, (outer, inner), (-2, -1))
            for index in np.ndindex(source.shape[:-2]):
                _copy_in_tiles(source[index], out[index])
            return
    out[...] = source


def _densest_axis(array: Bits) -> int:
    axes = (axis for axis, size in enumerate(array.shape) if size > 1)
    return min(axes, key=array.strides.__getitem__)


def _copy_in_tiles(source: Bits, out: Bits) -> None:
    rows, columns = source.shape
    scratch = np.empty((min(rows, _TILE), _TILE + _PADDING), source.dtype)
    for row in range(0, rows, _TILE):
        for column in range(0, columns, _TILE):
            box = slice(row, row + _TILE), slice(column, column + _TILE)
            tile = source[box]
            staged = scratch[: tile.shape[0], : tile.shape[1]]
            staged[...] = tile
            out[box] = staged
