"""HDF5 files with every dataset at the root. h5py handles the metadata, and never the data."""

import io
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from weightferry.containers import tiles
from weightferry.containers.documents import parsing
from weightferry.containers.stream import Stream
from weightferry.errors import DamagedError, needing
from weightferry.plan import OutputFile, block_offset
from weightferry.storage import Location
from weightferry.storage.memo import Memo
from weightferry.tensors import DType, Region, Shape, Stored, Tensor
from weightferry.tensors.dtypes import Bits
from weightferry.tensors.tiling import grid
from weightferry.units import BLOCK, MIB, round_up

with needing("h5py", "A Cerebras checkpoint"):
    import h5py

_HEAP = b"GCOL"
_HEAP_HEADER = struct.Struct("<H6xQ")  # of a heap, and of each string in it
_MOST_HEAP_BYTES = 256 * MIB
_PAGE = 4096


class _CheckedStream(Stream):
    """libhdf5 loops for ever on a heap of strings with zeros in it, as a failed copy leaves."""

    def readinto(self, buffer: Any) -> int:
        start, count = self._position, super().readinto(buffer)
        header = bytes(buffer[: min(count, _HEAP_HEADER.size)])
        if len(header) == _HEAP_HEADER.size and header.startswith(_HEAP):
            size = _HEAP_HEADER.unpack(header)[1]
            if size > _MOST_HEAP_BYTES or not _can_walk(self._file.read(start, size)):
                raise DamagedError(self._file, f"its strings at offset {start:,} are damaged")
        return count


def _can_walk(heap: bytes) -> bool:
    position = _HEAP_HEADER.size
    while position + _HEAP_HEADER.size <= len(heap):
        number, size = _HEAP_HEADER.unpack_from(heap, position)
        # Number 0 is the free space, whose size includes its header.
        position += _HEAP_HEADER.size + round_up(size, 8) if number else size
        if not (number or size):
            return False
    return position <= len(heap)


@contextmanager
def _opened(file: Location) -> Iterator[Any]:
    with parsing(file, "HDF5 file"):
        try:
            with h5py.File(_CheckedStream(file), "r") as root:
                yield root
        except (OSError, RuntimeError) as error:
            raise ValueError(error) from error


class Hdf5File:
    """Valid inside `open`. Its tensors stay valid afterwards, and hold no file open."""

    def __init__(self, file: Location, root: Any) -> None:
        self.file = file
        self.attributes: Mapping[str, Any] = root.attrs
        self._root = root
        self._cache = Memo[Bits](tiles.CACHE_BYTES)
        self._tensors: dict[Any, Tensor] = {}
        self._last: dict[str, Any] = {}  # opening a dataset costs more than each question about it

    @classmethod
    @contextmanager
    def open(cls, file: Location) -> Iterator["Hdf5File"]:
        """Whatever malformed data provokes inside the block is reported with the file's name."""
        with _opened(file) as root:
            yield cls(file, root)

    def names(self) -> list[str]:
        return list(self._root)

    def attributes_of(self, name: str) -> Mapping[str, Any]:
        attributes: Mapping[str, Any] = self._dataset(name).attrs
        return attributes

    def dtype_of(self, name: str) -> DType:
        stored = self._dataset(name).dtype
        if stored.name not in DType.__members__ or stored.byteorder == ">":
            raise ValueError(f"weightferry cannot decode {name}, which has the type {stored.str}")
        return DType[stored.name]

    def scalar(self, name: str) -> Any:
        dataset = self._dataset(name)
        if dataset.shape != ():
            raise ValueError(f"{name} is no scalar")
        return dataset[()].item()

    def tensor(self, name: str, dtype: DType) -> Tensor:
        """The dataset's bits as `dtype`. The names of one dataset give the very same tensor."""
        dataset = self._dataset(name)
        if self.dtype_of(name).itemsize != dtype.itemsize or dataset.shape is None:
            raise ValueError(f"{name} does not hold {dtype}")
        key = h5py.h5o.get_info(dataset.id).addr, dtype
        if key not in self._tensors:
            locate = self._tiled if dataset.chunks else self._contiguous
            self._tensors[key] = locate(name, dataset, dtype)
        return self._tensors[key]

    def _dataset(self, name: str) -> Any:
        """Never through a link, or storage, that could lead to another file."""
        if name in self._last:
            return self._last[name]
        if "/" in name or self._root.id.links.get_info(name.encode()).type != h5py.h5l.TYPE_HARD:
            raise ValueError(f"{name} is a link to somewhere else")
        dataset = self._root[name]
        if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
            raise ValueError(f"{name} is no dataset of this file")
        self._last = {name: dataset}
        return dataset

    def _contiguous(self, name: str, dataset: Any, dtype: DType) -> Tensor:
        offset, size = dataset.id.get_offset(), dataset.id.get_storage_size()
        if offset is None:
            raise DamagedError(self.file, f"the data of {name} was never written")
        self.file.require(offset, size)
        tensor = Stored.at(Region(self.file, offset, size), dataset.shape, dtype)
        self.file.holds_array(offset, tensor.shape, dtype.itemsize)
        return tensor

    def _tiled(self, name: str, dataset: Any, dtype: DType) -> Tensor:
        shape, tile, settings = dataset.shape, dataset.chunks, dataset.id.get_create_plist()
        filters = [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]
        if filters not in ([], [tiles.LZ4], [tiles.DEFLATE]):
            raise ValueError(f"{name} has the filters {filters}; only LZ4 or gzip can be decoded")
        if prod(tile) * dtype.itemsize > tiles.MOST_TILE_BYTES:
            raise ValueError(
                f"a chunk of {name} is past {tiles.MOST_TILE_BYTES:,} bytes, the limit"
            )
        largest = 2 * prod(tile) * dtype.itemsize + _PAGE
        find = partial(_find_tiles, self.file, name, shape, tile, sum(filters), largest)
        whole = Region(self.file, 0, self.file.size)
        return tiles.Tiled(name, shape, dtype, tile, whole, find, self._cache)


def _find_tiles(
    file: Location, name: str, shape: Shape, tile: Shape, kind: int, largest: int
) -> Bits:
    found: list[tuple[Shape, int, int, int]] = []
    counts = grid(shape, tile)
    with _opened(file) as root:
        root[name].id.chunk_iter(found.append)
        if len(found) != prod(counts):
            raise DamagedError(file, f"{name} has {len(found):,} of its {prod(counts):,} chunks")
        corners, skipped, offsets, sizes = (np.array(c, np.int64) for c in zip(*found, strict=True))
        places = np.zeros((3, *counts), np.int64)
        cells = (slice(None), *(corners // tile).T)
        places[cells] = offsets, sizes, np.where(skipped, tiles.PLAIN, kind)
        if places[1].min() <= 0 or sizes.max() > largest or offsets.min() < 0:
            raise ValueError(f"the chunks of {name} are misplaced")
    file.require(0, int((offsets + sizes).max()))
    return places


class Dataset(NamedTuple):
    """A tensor to write, with its HDF5 attributes."""

    tensor: Tensor
    attributes: Mapping[str, Any]


def lay_out(
    name: str,
    attributes: Mapping[str, Any],
    datasets: Mapping[str, Dataset],
    links: Mapping[str, str],
) -> OutputFile:
    """Contiguous, unfiltered datasets, and `links` as further names. bfloat16 is typed int16."""
    metadata = _SparseFile()
    # libhdf5 is not asked to align anything. It would search all of its earlier gaps each time.
    with h5py.File(metadata, "w", libver=("v108", "v108")) as root:
        root.attrs.update(attributes)
        for key, (tensor, own) in datasets.items():
            stored = "int16" if tensor.dtype is DType.bfloat16 else tensor.dtype.name
            _create(root, key, tensor.shape, stored).attrs.update(own)
        for alias, key in links.items():
            root[alias] = root[key]
        root.flush()  # gives all metadata its place, so that only data follows
        placed = _place(root, {key: tensor for key, (tensor, _) in datasets.items() if tensor.size})

    file = OutputFile(name)
    for offset, key in sorted(placed):
        file.append(metadata.between(file.size, offset))
        file.append(datasets[key].tensor, key)
    file.append(metadata.between(file.size, metadata.size))
    return file


def _create(root: Any, key: str | None, shape: Shape, dtype: str) -> Any:
    """A dataset that has no place for its data yet. Without a key, it is freed when dropped."""
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    return root.create_dataset(key, shape, dtype, dcpl=settings, track_times=False)


def _allocate(dataset: h5py.h5d.DatasetID) -> int:
    """Writing one element puts all of the data at the end of the file. Returns its offset."""
    space, one = dataset.get_space(), h5py.h5s.create(h5py.h5s.SCALAR)
    if dataset.rank:
        space.select_elements([(0,) * dataset.rank])
    dataset.write(one, space, np.zeros((), dataset.dtype))
    return int(dataset.get_offset())


def _place(root: Any, tensors: Mapping[str, Tensor]) -> list[tuple[int, str]]:
    """Give each dataset an offset, at which a large one can share the blocks of its source."""
    placed, paddings = [], []
    for key, tensor in tensors.items():
        in_block = block_offset(tensor)
        wanted, modulus = (0, tensor.dtype.itemsize) if in_block is None else (in_block, BLOCK)
        if root.id.get_filesize() % modulus != wanted:
            # It is kept until the end, or libhdf5 would put later data into its space.
            paddings.append(_pad(root, wanted, modulus))
        placed.append((_allocate(h5py.h5d.open(root.id, key.encode())), key))
    return placed


def _pad(root: Any, wanted: int, modulus: int) -> Any:
    """A nameless dataset that moves the end of the file to `wanted`, modulo `modulus`."""
    trial = _create(root, None, (1,), "uint8")  # shows where the file ends after such a header
    size = (wanted - root.id.get_filesize()) % modulus or modulus
    del trial
    padding = _create(root, None, (size,), "uint8").id
    _allocate(padding)
    return padding


class _SparseFile(io.RawIOBase):
    """A file in memory that holds only the pages which were written."""

    def __init__(self) -> None:
        self.size = self._position = 0
        self._pages: dict[int, bytearray] = defaultdict(lambda: bytearray(_PAGE))

    def _pieces(self, start: int, stop: int) -> Iterator[memoryview]:
        for page in range(start // _PAGE, -(-stop // _PAGE)):
            yield memoryview(self._pages[page])[max(0, start - page * _PAGE) : stop - page * _PAGE]

    def between(self, start: int, stop: int) -> bytes:
        return b"".join(self._pieces(start, stop))

    def readinto(self, buffer: Any) -> int:
        start, self._position = self._position, self._position + len(buffer)
        memoryview(buffer).cast("B")[:] = self.between(start, self._position)
        return len(buffer)

    def write(self, buffer: Any) -> int:
        data = memoryview(buffer).cast("B")
        start, self._position = self._position, self._position + len(data)
        for piece in self._pieces(start, self._position):
            piece[:], data = data[: len(piece)], data[len(piece) :]
        self.size = max(self.size, self._position)
        return self._position - start

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size
