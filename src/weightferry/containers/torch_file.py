"""What `torch.save` writes: a zip with a pickle, and one member for each storage."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import count
from math import prod
from typing import Any

from weightferry.containers import zips
from weightferry.containers.documents import MOST_AXES, MOST_DEPTH, parsing
from weightferry.containers.pickling import Call, Global, Reference, dumps
from weightferry.containers.unpickling import MOST_PICKLE_BYTES, Record, is_record, unpickle
from weightferry.errors import DamagedError
from weightferry.plan import OutputFile, block_offset
from weightferry.storage import Location
from weightferry.tensors import Deferred, DType, Region, Shape, Stored, Tensor
from weightferry.tensors.stored import dense_strides
from weightferry.units import KIB

MOST_ENTRIES = 5_000_000

_STORAGES = {
    DType.float64: "DoubleStorage",
    DType.float32: "FloatStorage",
    DType.float16: "HalfStorage",
    DType.bfloat16: "BFloat16Storage",
    DType.complex64: "ComplexFloatStorage",
    DType.int64: "LongStorage",
    DType.int32: "IntStorage",
    DType.int16: "ShortStorage",
    DType.int8: "CharStorage",
    DType.uint8: "ByteStorage",
    DType.bool: "BoolStorage",
}
_DTYPES = {name: dtype for dtype, name in _STORAGES.items()} | DType.__members__


def dtype_named(value: Any) -> DType:
    """The dtype that a pickled `torch.bfloat16` or `torch.BFloat16Storage` stands for."""
    if value.name not in _DTYPES:
        raise ValueError(f"weightferry cannot decode the dtype {value.name}")
    return _DTYPES[value.name]


def dtype_global(dtype: DType) -> Global:
    return Global("torch", dtype.name)


class TorchFile:
    """`content` is what was saved, as inert records. No tensor data is read."""

    def __init__(self, region: Region, *, while_copying: bool = False) -> None:
        """`while_copying` is for a file that is opened while other threads fill their buffers."""
        self.file = region.file
        self._archive = zips.Archive(region)
        self._folder, data = _pickle_of(self._archive)
        read = _unpickle_small if len(data) < KIB else partial(unpickle, busy=while_copying)
        self.content = read(data, self.file)
        order = f"{self._folder}/byteorder"  # "little" or "big", so its size tells without a read
        if order in self._archive.members and self._archive.members[order].size != len("little"):
            raise DamagedError(self.file, "it is big-endian", "Save it on a little-endian machine.")

    @classmethod
    def open(cls, file: Location, *, while_copying: bool = False) -> "TorchFile":
        return cls(_whole(file), while_copying=while_copying)

    def tensor(self, value: Any, name: str, *, lazily: bool = False) -> Tensor:
        """The tensor that a part of `content` describes.

        With `lazily`, its place in the archive is looked up only when it is read.
        """
        if is_record(value, "_rebuild_from_type_v2") and _is_plain_with_attributes(value):
            value = value.arguments[0](*value.arguments[2])
        if is_record(value, "_rebuild_parameter", "_rebuild_parameter_with_state"):
            value = next(iter(value.arguments), None)
        if not is_record(value, "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            found = f"a call of {value}" if isinstance(value, Record) else type(value).__name__
            raise DamagedError(
                self.file,
                f"{name} should be a tensor but is {found}, which was not run",
                "Only plain tensors can be converted.",
            )
        with parsing(self.file, f"tensor {name}"):
            if isinstance(flags := value.arguments[-1], dict) and any(flags.values()):
                raise ValueError("it is a view that torch negates or conjugates as it reads")
            storage, offset, shape, strides = value.arguments[:4]
            _, storage_type, key, _device, _count = storage.arguments[0]
            dtype = dtype_named(value.arguments[6] if value.name.endswith("3") else storage_type)
            numbers = offset, *shape, *strides
            if len(shape) > MOST_AXES or any(type(number) is not int for number in numbers):
                raise ValueError("its shape or strides are malformed")
            strides = tuple(step * dtype.itemsize for step, _ in zip(strides, shape, strict=True))
            member, shape = self._folder + "/data/" + key, tuple(shape)
        find = partial(
            _stored, self._archive, member, shape, dtype, offset * dtype.itemsize, strides
        )
        # On remote storage each member's header costs a request, which the engine's threads make.
        return Deferred(shape, dtype, find) if lazily or self.file.remote else find()

    def entries(self, state: Any) -> Iterator[tuple[str, Any]]:
        """The values in a nested state dict, which is a part of `content`, under dotted names."""
        if not isinstance(state, dict):
            raise DamagedError(self.file, "it holds no dictionary of weights where one belongs")
        stack, seen = [("", iter(state.items()))], 0
        while stack:
            prefix, items = stack.pop()
            for key, value in items:
                seen += 1
                if len(stack) > MOST_DEPTH or seen > MOST_ENTRIES:
                    limits = f"{MOST_DEPTH} levels and {MOST_ENTRIES:,} entries"
                    raise DamagedError(self.file, f"its weights are past the limits of {limits}")
                if not isinstance(key, str | int):
                    raise DamagedError(
                        self.file,
                        f"a key among its weights is a {type(key).__name__}, not a name",
                        "Save the model's state dict by itself.",
                    )
                if isinstance(value, dict) and not str(key).endswith("_extra_state"):
                    stack += [(prefix, items), (f"{prefix}{key}.", iter(value.items()))]
                    break
                yield f"{prefix}{key}", value


def _is_plain_with_attributes(value: Any) -> bool:
    """Whether it is a tensor to which a program has attached attributes, as DeepSpeed does."""
    if len(value.arguments) != 4:
        return False
    rebuild, kind, arguments, _ = value.arguments
    is_plain = isinstance(kind, type) and getattr(kind, "name", None) in ("Tensor", "Parameter")
    is_call = isinstance(rebuild, type) and issubclass(rebuild, Record)
    return is_plain and is_call and isinstance(arguments, tuple) and len(arguments) <= 8


def require_archive(file: Location) -> None:
    """Refuse a torch.save file that is cut short, without unpickling it."""
    zips.Archive(_whole(file))


def pickle_in(file: Location) -> bytes:
    """The pickle of a torch.save file, unread."""
    return _pickle_of(zips.Archive(_whole(file)))[1]


def _whole(file: Location) -> Region:
    file.refuse_lfs_pointer()
    return Region(file, 0, file.size)


def _pickle_of(archive: zips.Archive) -> tuple[str, bytes]:
    """The archive's one folder, and the pickle in it."""
    folder = next(iter(archive.members), "").partition("/")[0]
    return folder, archive.read(f"{folder}/data.pkl", MOST_PICKLE_BYTES)


def _stored(
    archive: zips.Archive, member: str, shape: Shape, dtype: DType, offset: int, strides: Shape
) -> Tensor:
    return Stored.at(archive.region_of(member), shape, dtype, offset, strides)


@lru_cache(maxsize=256)
def _unpickle_small(data: bytes, file: Location) -> Any:
    """Thousands of torch_dist chunks have the very same pickle."""
    return unpickle(data, file)


def _rebuild_call(shape: Shape, dtype: DType, key: int) -> Call:
    """The call with which torch rebuilds a dense tensor from the storage `key`."""
    size, hooks = prod(shape), Call(Global("collections", "OrderedDict"))
    view = 0, shape, dense_strides(shape, 1), False, hooks
    if dtype in _STORAGES:
        storage = Reference(("storage", Global("torch", _STORAGES[dtype]), str(key), "cpu", size))
        return Call(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *view))
    untyped = Global("torch.storage", "UntypedStorage")
    storage = Reference(("storage", untyped, str(key), "cpu", size * dtype.itemsize))
    return Call(Global("torch._utils", "_rebuild_tensor_v3"), (storage, *view, dtype_global(dtype)))


def _outline(pickle: bytes, placeholders: Sequence[zips.Placeholder]) -> zips.Outline:
    storages = [(f"archive/data/{key}", place) for key, place in enumerate(placeholders)]
    return zips.outline([("archive/data.pkl", pickle), *storages, ("archive/version", b"3\n")])


@lru_cache(maxsize=256)
def outline_of_one(shape: Shape, dtype: DType) -> zips.Outline:
    """The archive of a bare tensor."""
    pickle = dumps(_rebuild_call(shape, dtype, 0))
    return _outline(pickle, [zips.Placeholder(prod(shape) * dtype.itemsize)])


def without_tensors(content: Any) -> bytes:
    """The whole archive of a value that holds no tensor."""
    (whole,) = _outline(dumps(content), []).between
    assert isinstance(whole.content, bytes)
    return whole.content


# By the structure of a file: its pickle, and its archive for each placing of the tensors in blocks.
_Outlines = dict[Hashable, tuple[bytes, dict[Hashable, zips.Outline]]]


def lay_out(
    name: str,
    content: Mapping[str, Any],
    *,
    group: str = "",
    outlines: _Outlines | None = None,
) -> OutputFile:
    """A file that `torch.load` reads as `content`, nested dictionaries with tensors in them.

    Files that differ only in their tensors' data, as ranks do, share their headers in `outlines`.
    """
    tensors: list[tuple[str, Tensor]] = []
    structure, keys = _structure(content, tensors), count()
    outlines = {} if outlines is None else outlines
    if structure not in outlines:
        calls = _replace_tensors(content, lambda t: _rebuild_call(t.shape, t.dtype, next(keys)))
        outlines[structure] = dumps(calls), {}
    pickle, by_offsets = outlines[structure]
    offsets = tuple(block_offset(tensor) for _, tensor in tensors)
    if offsets not in by_offsets:
        placeholders = [
            zips.Placeholder(t.nbytes, at) for (_, t), at in zip(tensors, offsets, strict=True)
        ]
        by_offsets[offsets] = _outline(pickle, placeholders)
    file = OutputFile(name, group=group)
    by_offsets[offsets].append_to(file, tensors)
    return file


def _structure(content: Mapping[str, Any], tensors: list[tuple[str, Tensor]]) -> Hashable:
    """All of `content` but the data of its tensors, which are added to `tensors`."""
    parts: list[Hashable] = []
    for key, value in content.items():
        if isinstance(value, Tensor):
            tensors.append((key, value))
            parts.append((key, value.shape, value.dtype))
        elif isinstance(value, dict):
            parts.append((key, _structure(value, tensors)))
        else:
            parts.append((key, None if value is None else dumps(value)))
    return tuple(parts)


def _replace_tensors(content: Mapping[str, Any], by: Callable[[Tensor], Call]) -> Any:
    replaced = dict(content)
    for key, value in content.items():
        if isinstance(value, Tensor):
            replaced[key] = by(value)
        elif isinstance(value, dict):
            replaced[key] = _replace_tensors(value, by)
    return replaced
