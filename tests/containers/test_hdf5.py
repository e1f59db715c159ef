"""HDF5 against h5py, and LZ4 tiles in every arrangement."""

import random
import struct

import h5py
import lz4.block
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import files
from support.arrays import Memory, numbered, stored

from weightferry import DamagedError
from weightferry.containers import hdf5, tiles
from weightferry.storage import locate
from weightferry.tensors import DType, Reader, Region, Stored


def in_blocks(raw, size, squeeze):
    blocks = [raw[start : start + size] for start in range(0, len(raw), size)]
    if squeeze:
        blocks = [min(b, lz4.block.compress(b, store_size=False), key=len) for b in blocks]
    parts = (struct.pack(">I", len(block)) + block for block in blocks)
    return struct.pack(">QI", len(raw), size) + b"".join(parts)


def as_it_is(raw):
    return in_blocks(raw, len(raw), squeeze=False), 0


def save_tiles(file, array, tile, encode=as_it_is, arrange=list):
    with h5py.File(file, "w") as root:
        dataset = root.create_dataset(
            "x",
            array.shape,
            array.dtype,
            chunks=tile,
            compression=tiles.LZ4,
            allow_unknown_filter=True,
        )
        for box in arrange(list(dataset.iter_chunks())):
            padded = np.zeros(tile, array.dtype)
            padded[tuple(map(slice, array[box].shape))] = array[box]
            dataset.id.write_direct_chunk([axis.start for axis in box], *encode(padded.tobytes()))
    return Memory(file.read_bytes())


def tensor_in(file):
    with hdf5.Hdf5File.open(file) as opened:
        return opened.tensor("x", DType.uint32)


@settings(max_examples=120)
@given(shape=st.lists(st.integers(1, 11), min_size=1, max_size=3), seed=st.integers(0, 9999))
def test_any_box_of_any_tiling(shape, seed, tmp_path_factory):
    chance = random.Random(seed)
    array = numbered(shape) // chance.choice([1, 16])  # the second compresses
    tile = tuple(chance.randint(1, size) for size in shape)

    def encode(raw):
        others = (raw, 1), (in_blocks(raw, chance.choice([64, len(raw)]), squeeze=True), 0)
        return chance.choice([as_it_is(raw)] * 3 + [*others])

    def arrange(boxes):
        return chance.sample(boxes, len(boxes)) if seed % 2 else boxes

    file = tmp_path_factory.getbasetemp() / "tiles.h5"
    tensor = tensor_in(save_tiles(file, array, tile, encode, arrange))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_STRIP_BYTES", chance.choice([1, 200, 1 << 20]))
        patch.setattr(tiles, "CACHE_BYTES", chance.choice([1, 1 << 20]))
        for _ in range(4):
            box = tuple(slice(a := chance.randrange(n), chance.randint(a + 1, n)) for n in shape)
            out = np.empty(array[box].shape, array.dtype, order=chance.choice("CF"))
            tensor.fill(tuple(axis.start for axis in box), out, Reader())
            assert np.array_equal(out, array[box])


def test_slabs_read_each_tile_once_and_many_at_a_time(tmp_path):
    array = numbered((512, 1024))
    file = save_tiles(tmp_path / "x.h5", array, (64, 32))
    flat = tensor_in(file).flatten()
    file.reads.clear()
    pieces = [flat.narrow(0, at, min(50_000, flat.size - at)) for at in range(0, flat.size, 50_000)]
    assert np.array_equal(np.concatenate([piece.read() for piece in pieces]), array.reshape(-1))
    assert sum(file.reads) < 1.02 * array.nbytes
    assert len(file.reads) < 256 // 4


@pytest.mark.parametrize("options", [{}, {"chunks": (3, 4)}, {"compression": "gzip"}])
def test_what_h5py_writes_itself(options, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as root:
        root.create_dataset("x", data=numbered((7, 9)), **options)
    assert np.array_equal(tensor_in(locate(tmp_path / "x.h5")).read(), numbered((7, 9)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arrange": lambda boxes: boxes[1:]}, "x has 3 of its 4 chunks"),
        ({"encode": lambda raw: (as_it_is(raw)[0][:-1], 0)}, "does not decompress"),
        ({"encode": lambda raw: (b"\xff" * (len(raw) + 16), 0)}, "does not decompress"),
        ({"encode": lambda raw: (struct.pack(">QII", len(raw), 0, 0), 0)}, "does not decompress"),
    ],
)
def test_damaged_tiles(options, message, tmp_path):
    tensor = tensor_in(save_tiles(tmp_path / "x.h5", numbered((8, 8)), (4, 4), **options))
    with pytest.raises(DamagedError, match=message):
        tensor.read()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda root: root.update(x=h5py.ExternalLink("other.h5", "x")), "link"),
        (lambda root: root.create_dataset("x", (4,), "u4", external=[("raw", 0, 16)]), "this file"),
        (lambda root: root.create_dataset("x", (4,), "u4"), "never written"),
        (lambda root: root.create_dataset("x", (4,), ">u4"), "cannot decode"),
        (lambda root: root.create_dataset("x", (4,), "u4", compression="lzf"), "filters"),
    ],
)
def test_what_is_not_plainly_in_the_file_is_refused(make, message, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as root:
        make(root)
    with pytest.raises(DamagedError, match=message):
        tensor_in(locate(tmp_path / "x.h5"))


def test_h5py_reads_what_is_laid_out(out):
    arrays = {f"a{n}": numbered((n, 777)).astype("f2" if n % 2 else "f8") for n in range(1, 40)}
    datasets = {name: hdf5.Dataset(stored(a), {"rows": len(a)}) for name, a in arrays.items()}
    files.write([hdf5.lay_out("x.h5", {"long": "x" * 100_000}, datasets, {"b": "a3"})], out)
    with h5py.File(out / "x.h5") as root:
        assert (len(root.attrs["long"]), root["b"]) == (100_000, root["a3"])
        for name, array in arrays.items():
            assert (root[name].dtype, root[name].attrs["rows"]) == (array.dtype, len(array))
            assert np.array_equal(root[name], array)


def test_large_datasets_lie_in_their_blocks_as_in_the_source(out):
    source, datasets, wanted = Memory(np.random.default_rng(0).bytes(2 << 20)), {}, {}
    for number, start in enumerate([0, 8, 4094, 4094, 2, 1234, 0]):
        large = Stored.at(Region(source, start, (1 << 20) + 6), ((1 << 19) + 3,), DType.uint16)
        datasets[f"large{number}"], wanted[f"large{number}"] = hdf5.Dataset(large, {}), start
        for dtype in ("u1", "f8"):
            datasets[f"{dtype}{number}"] = hdf5.Dataset(stored(numbered((3,)).astype(dtype)), {})
    files.write([hdf5.lay_out("x.h5", {}, datasets, {})], out)
    with h5py.File(out / "x.h5") as root:
        assert set(root) == set(datasets)
        assert {name: root[name].id.get_offset() % 4096 for name in wanted} == wanted
        for name, (tensor, _) in datasets.items():
            assert root[name][()].tobytes() == tensor.read().tobytes()


def test_small_datasets_leave_no_gaps_for_libhdf5_to_search():
    """It looks at each gap for every later allocation, which takes quadratic time."""
    datasets = {f"a{n}": hdf5.Dataset(stored(numbered((3,))), {"n": n}) for n in range(300)}
    extents = hdf5.lay_out("x.h5", {}, datasets, {}).extents
    assert sum(isinstance(extent.content, bytes) for extent in extents) <= 2
