"""PyTorch's distributed checkpoint: a pickled `.metadata` that indexes chunks in `.distcp` files.

Each chunk is a whole torch.save archive. Megatron calls the format torch_dist.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from weightferry.containers import torch_file, zips
from weightferry.containers.documents import MOST_AXES, parsing
from weightferry.containers.pickling import Call, Global, Instance, Items, Shared, dumps
from weightferry.containers.torch_file import TorchFile
from weightferry.containers.unpickling import MOST_PICKLE_BYTES, is_record, unpickle
from weightferry.errors import DamagedError
from weightferry.plan import OutputFile
from weightferry.storage import Location
from weightferry.tensors import DType, Region, Shape, Tensor, Zeros
from weightferry.tensors.tensor import StoredRuns, Unopened
from weightferry.tensors.tiling import Chunk, CoverageError, assemble

INDEX = ".metadata"

_STORAGE_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")

# Where the data begins in a chunk's archive, by its shape, its type and the size of the archive.
_DataStarts = dict[tuple[Shape, DType, int], int | None]


class DistributedCheckpoint:
    """Only what is asked for is looked at, so optimizer state may even be missing."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._index = folder / INDEX
        self._files: dict[str, Location] = {}
        self._data_starts: _DataStarts = {}
        metadata = unpickle(self._index.read_all(MOST_PICKLE_BYTES), self._index)
        with parsing(self._index, "checkpoint index"):
            if not is_record(metadata, "Metadata", "MCoreMetadata"):
                raise ValueError("it holds no Metadata; nothing in it was run")
            self._entries = dict(metadata.state["state_dict_metadata"])
            self._places = {
                (index.state["fqn"], index.state.get("offset")): place.state
                for index, place in metadata.state["storage_data"].items()
            }
            if not all(isinstance(key, str) for key in self._entries):
                raise ValueError("a key is not text")
        self.keys: list[str] = list(self._entries)

    def is_tensor(self, key: str) -> bool:
        return is_record(self._entries[key], "TensorStorageMetadata")

    def tensor(self, key: str) -> Tensor:
        with parsing(self._index, f"tensor entry for {key}"):
            entry = self._entries[key].state
            properties = entry["properties"].state
            dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
            dtype, shape = torch_file.dtype_named(dtype), _sizes(entry["size"])
            if not all(shape):  # no chunk holds any data of it
                return Zeros(shape, dtype)
            chunks: list[Chunk] = []
            for chunk in entry["chunks"]:
                corner, sizes = _sizes(chunk.state["offsets"]), _sizes(chunk.state["sizes"])
                if not len(corner) == len(sizes) == len(shape):
                    raise ValueError("a chunk has another rank than its tensor")
                if all(sizes):
                    region = self._region(key, corner)
                    chunks.append((corner, _Chunk(sizes, dtype, region, key, self._data_starts)))
            try:
                return assemble(shape, chunks)
            except CoverageError as error:
                raise DamagedError(self._index, f"in {key}, {error}") from None

    def corners(self, key: str) -> list[Shape]:
        """Where each chunk of a tensor begins."""
        with parsing(self._index, f"tensor entry for {key}"):
            return [_sizes(chunk.state["offsets"]) for chunk in self._entries[key].state["chunks"]]

    def object(self, key: str) -> Any:
        """A pickled object, as inert records."""
        return self.archive(key).content

    def archive(self, key: str) -> TorchFile:
        """The file of a pickled object, for one that has tensors in it."""
        with parsing(self._index, f"object entry for {key}"):
            return TorchFile(self._region(key, None))

    def _region(self, key: str, corner: Shape | None) -> Region:
        place = self._places[key, corner]
        if place.get("transform_descriptors"):
            raise ValueError("its chunks are compressed")
        name, (offset, length) = place["relative_path"], _sizes((place["offset"], place["length"]))
        if name not in self._files:
            self._files[name] = self._folder.inside(name, self._index)
            self._files[name].refuse_lfs_pointer()
        self._files[name].require(offset, length)
        return Region(self._files[name], offset, length)


def _sizes(values: Any) -> Shape:
    if len(values) > MOST_AXES:
        raise ValueError(f"it is past the limit of {MOST_AXES} axes")
    if any(type(value) is not int or value < 0 for value in values):
        raise ValueError("a size or offset is not a whole number")
    return tuple(values)


class _Chunk(Unopened):
    """Its archive is opened only when it is read, so that planning 100,000 chunks stays quick."""

    __slots__ = ("_data_starts", "_key", "_region", "_tensor")

    def __init__(
        self, shape: Shape, dtype: DType, region: Region, key: str, data_starts: _DataStarts
    ) -> None:
        super().__init__(shape, dtype)
        self._region, self._key, self._data_starts = region, key, data_starts
        self._tensor: Tensor | None = None

    def stored_runs(self, first: int, count: int, *, guess: bool = False) -> StoredRuns:
        if not guess:
            yield from self.opened().stored_runs(first, count)
        elif (start := self._likely_data_start()) is not None:
            file, width = self._region.file, self.dtype.itemsize
            yield first, Region(file, self._region.offset + start + first * width, count * width)

    def _likely_data_start(self) -> int | None:
        """Chunks of one kind have the same headers, so the first one answers for all."""
        kind = self.shape, self.dtype, self._region.size
        if kind not in self._data_starts:
            self._data_starts[kind] = None
            with suppress(DamagedError):  # which is reported if the chunk is ever read
                run = next(self.opened().stored_runs(0, self.size), None)
                if run and run[1].size == self.nbytes:
                    self._data_starts[kind] = run[1].offset - self._region.offset
        return self._data_starts[kind]

    def opened(self) -> Tensor:
        if self._tensor is None:
            archive = TorchFile(self._region)
            tensor = archive.tensor(archive.content, self._key)
            if tensor.shape != self.shape or tensor.dtype is not self.dtype:
                raise DamagedError(
                    self._region.file,
                    f"a chunk of {self._key} is {tensor.dtype} {list(tensor.shape)}, "
                    f"where {INDEX} says {self.dtype} {list(self.shape)}",
                )
            self._tensor = tensor
        return self._tensor


class Piece(NamedTuple):
    """One chunk to write, of the tensor `key` whose full shape is `whole`."""

    key: str
    whole: Shape
    corner: Shape
    tensor: Tensor
    also: tuple[str, ...] = ()  # further keys for the same bytes


def lay_out(
    folder: str, pieces: Iterable[Piece], objects: Mapping[str, Any], most_file_bytes: int
) -> list[OutputFile]:
    """The data files and then the index, all with names that start with `folder`."""
    files = [OutputFile(f"{folder}__0_0.distcp")]
    # Cached, so that the places of all chunks in a file share one string.
    file_name = cache(lambda number: files[number - 1].name.removeprefix(folder))

    def place_from(start: int) -> _Place:
        return _Place(file_name(len(files)), start, files[-1].size - start)

    stored: dict[int, Shared] = {}  # the keys of one object share its bytes
    for value in objects.values():
        if id(value) not in stored:
            start = files[-1].size
            files[-1].append(torch_file.without_tensors(value))
            stored[id(value)] = Shared(place_from(start).record())

    # The index stores each different `torch.Size` once.
    size = cache(lambda shape: Shared(_size(shape)))
    tensors: dict[str, _Chunks] = {}
    places: list[tuple[str, int, _Place]] = []
    for key, whole, corner, tensor, also in pieces:
        if files[-1].size and files[-1].size + tensor.nbytes > most_file_bytes:
            files.append(OutputFile(f"{folder}__{len(files)}_0.distcp"))
        files[-1].align(zips.ALIGNMENT)
        outline = torch_file.outline_of_one(tensor.shape, tensor.dtype)
        files[-1].align_with_source(tensor, header=outline.placeholders[0].offset)
        start = files[-1].size
        outline.append_to(files[-1], [(key, tensor)])
        for name in (key, *also):
            if name not in tensors:
                tensors[name] = _Chunks(name, whole, tensor.dtype, [], [])
            chunks = tensors[name]
            places.append((chunks.key, len(chunks.offsets), place_from(start)))
            chunks.offsets.append(size(corner))
            chunks.sizes.append(size(tensor.shape))

    shared = {key: stored[id(value)] for key, value in objects.items()}
    return [*files, OutputFile(folder + INDEX, _index(shared, tensors, places))]


class _Place(NamedTuple):
    """Where a chunk or an object is stored, under torch's names."""

    relative_path: str
    offset: int
    length: int

    def record(self) -> Instance:
        return Instance(_STORAGE_INFO, self._asdict())


class _Chunks(NamedTuple):
    """A whole tensor, and the corner and shape of each of its chunks."""

    key: str
    shape: Shape
    dtype: DType
    offsets: list[Shared]
    sizes: list[Shared]


def _index(
    objects: Mapping[str, Shared],
    tensors: Mapping[str, _Chunks],
    places: Iterable[tuple[str, int, _Place]],
) -> bytes:
    """Each record is made as it is written. A large model has hundreds of thousands."""

    def entries() -> Iterator[tuple[str, Instance]]:
        yield from ((key, Instance(_class("BytesStorageMetadata"), {})) for key in objects)
        yield from ((key, _tensor_entry(chunks)) for key, chunks in tensors.items())

    def storage() -> Iterator[tuple[Instance, Instance | Shared]]:
        for key, shared in objects.items():
            yield Instance(_class("MetadataIndex"), {"fqn": key, "index": None}), shared
        for key, number, place in places:
            index = {"fqn": key, "index": number, "offset": tensors[key].offsets[number]}
            yield Instance(_class("MetadataIndex"), index), place.record()

    state = {
        "state_dict_metadata": Items(entries()),
        "planner_data": None,
        "storage_data": Items(storage()),
    }
    return dumps(Instance(_class("Metadata"), state))


@cache
def _class(name: str) -> Global:
    return Global("torch.distributed.checkpoint.metadata", name)


def _size(shape: Shape) -> Call:
    return Call(Global("torch", "Size"), (shape,))


def _tensor_entry(chunks: _Chunks) -> Instance:
    strided = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(_class("_MEM_FORMAT_ENCODING"), (0,))
    properties = (torch_file.dtype_global(chunks.dtype), strided, False, contiguous, False)
    state = {
        "properties": Instance(_class("TensorProperties"), properties),
        "size": _size(chunks.shape),
        "chunks": [
            Instance(_class("ChunkStorageMetadata"), {"offsets": offsets, "sizes": sizes})
            for offsets, sizes in zip(chunks.offsets, chunks.sizes, strict=True)
        ],
    }
    return Instance(_class("TensorStorageMetadata"), state)
