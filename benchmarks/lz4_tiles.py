"""Stores a Cerebras checkpoint's tensors again as its own saver does: lz4_tiles.py FOLDER.

That is in h5py's automatic chunks, each through the LZ4 filter.
"""

import struct
import sys
from pathlib import Path

import h5py
import lz4.block
import numpy as np

from weightferry.containers.tiles import LZ4


def filtered(tile):
    raw = tile.tobytes()
    block = min(raw, lz4.block.compress(raw, store_size=False), key=len)
    return struct.pack(">QII", len(raw), len(raw), len(block)) + block


def rewrite(file):
    with h5py.File(file) as source, h5py.File(file.with_suffix(".new"), "w") as target:
        target.attrs.update(source.attrs)
        for name, dataset in source.items():
            tiled = target.create_dataset(
                name, dataset.shape, dataset.dtype, compression=LZ4, allow_unknown_filter=True
            )
            tiled.attrs.update(dataset.attrs)
            values = dataset[...]
            for box in tiled.iter_chunks():
                tile = np.zeros(tiled.chunks, values.dtype)
                tile[tuple(map(slice, values[box].shape))] = values[box]
                tiled.id.write_direct_chunk([axis.start for axis in box], filtered(tile))
    file.with_suffix(".new").replace(file)


if __name__ == "__main__":
    rewrite(Path(sys.argv[1], "model.mdl"))
