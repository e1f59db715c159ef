"""safetensors: an 8-byte length, a JSON header, then the tensors with no gaps."""

from collections import Counter
from collections.abc import Mapping
from math import prod

import msgspec

from weightferry.containers.documents import MOST_AXES, parsing
from weightferry.errors import DamagedError, RefusedError
from weightferry.plan import OutputFile, block_offset
from weightferry.storage import Location
from weightferry.tensors import DType, Region, Stored, Tensor
from weightferry.units import BLOCK

MOST_HEADER_BYTES = 100_000_000  # the format's own limit

_DTYPES = {dtype.code: dtype for dtype in DType}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def read(file: Location) -> dict[str, Tensor]:
    return read_with_metadata(file)[0]


def read_with_metadata(file: Location) -> tuple[dict[str, Tensor], bytes]:
    """The tensors, and the header's metadata as JSON."""
    file.refuse_lfs_pointer()
    header_size = int.from_bytes(file.read(0, 8), "little")
    if header_size > MOST_HEADER_BYTES:
        raise DamagedError(file, "not a safetensors file, or its header is past the 100 MB limit")
    with parsing(file, "safetensors header"):
        header = msgspec.json.decode(file.read(8, header_size), type=dict[str, msgspec.Raw])
        metadata = bytes(header.pop("__metadata__", b"{}"))
        entries = {name: msgspec.json.decode(raw, type=_Entry) for name, raw in header.items()}

    tensors: dict[str, Tensor] = {}
    base, reached = 8 + header_size, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in _DTYPES:
            raise RefusedError(
                f"{file}: {name} has the dtype {entry.dtype}, which weightferry cannot decode. "
                "Convert the unquantised checkpoint instead."
            )
        dtype, (start, stop) = _DTYPES[entry.dtype], entry.data_offsets
        if start != reached:
            raise DamagedError(file, f"the data of {name} overlaps another tensor or leaves a gap")
        if len(entry.shape) > MOST_AXES:
            raise DamagedError(file, f"{name} is past the limit of {MOST_AXES} axes")
        if stop - start != prod(entry.shape) * dtype.itemsize:
            raise DamagedError(file, f"the shape of {name} does not match its {stop - start} bytes")
        tensors[name] = Stored.at(Region(file, base + start, stop - start), entry.shape, dtype)
        reached = stop
    file.require(base, reached)
    if base + reached < file.size:
        raise DamagedError(file, f"{file.size - base - reached:,} bytes follow its last tensor")
    for name, entry in entries.items():
        file.holds_array(base + entry.data_offsets[0], entry.shape, tensors[name].dtype.itemsize)
    return tensors, metadata


def lay_out(name: str, tensors: Mapping[str, Tensor]) -> OutputFile:
    # Widest dtype first aligns every tensor, as the format allows no padding between them.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, tensor in ordered:
        header[key] = _Entry(tensor.dtype.code, tensor.shape, (offset, offset + tensor.nbytes))
        offset += tensor.nbytes
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    text += b" " * _padding_to_share([tensor for _, tensor in ordered], 8 + len(text))

    file = OutputFile(name, len(text).to_bytes(8, "little") + text)
    for key, tensor in ordered:
        file.append(tensor, key)
    return file


def _padding_to_share(tensors: list[Tensor], start: int) -> int:
    """The spaces to end the header with, so that most bytes can share their source's blocks.

    Nothing else can move a tensor, since the format allows no gaps.
    """
    votes = Counter[int]()
    for tensor in tensors:
        if (offset := block_offset(tensor)) is not None and not (offset - start) % 8:
            votes[(offset - start) % BLOCK] += tensor.nbytes
        start += tensor.nbytes
    return max(votes, key=votes.__getitem__, default=0)
