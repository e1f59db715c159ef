"""Uncompressed zip archives, as ranges of a file.

`zipfile` neither tells where a member's data lies nor lays an archive out before the data exists,
and one torch_dist checkpoint holds 100,000 archives.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from weightferry.errors import DamagedError
from weightferry.plan import Extent, OutputFile
from weightferry.tensors import Region, Tensor
from weightferry.units import BLOCK, KIB, MIB

MOST_DIRECTORY_BYTES = 128 * MIB
ALIGNMENT = 64  # of a member's data, as in torch's own files, unless it is to share blocks

_PRE_ZIP_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # begins torch.save's older format
_LOCAL = struct.Struct("<4sHHHHHIIIHH")
_CENTRAL = struct.Struct("<4sHHHHHHIIIHHHHHII")
_END = struct.Struct("<4sHHHHIIH")
_END64 = struct.Struct("<4sQHHIIQQQQ")
_LOCATOR64 = struct.Struct("<4sIQI")
_FULL = 0xFFFFFFFF  # in a 32-bit field: the value is in the zip64 extra field
_VERSION = 45
_CRC_FOLLOWS_DATA = 0x08
_DATE = 0x21  # 1980-01-01, the earliest
_COMMON = _VERSION, _CRC_FOLLOWS_DATA, 0, 0, _DATE  # the zeros: no compression, and midnight


class _Member(NamedTuple):
    header: int
    size: int
    crc: int
    compression: int


class Archive:
    """The directory of a zip archive, which says where each member lies."""

    def __init__(self, region: Region) -> None:
        self._region = region
        # Directory, pickle and first data header are near the ends: keep both ends at hand.
        self._tail_start = max(0, region.size - 2 * KIB)
        self._tail = self._read_file(self._tail_start, region.size - self._tail_start)
        self._head = self._read_file(0, min(KIB, region.size)) if self._tail_start else b""
        try:
            self.members = self._read_directory()
        except (struct.error, UnicodeDecodeError):
            raise self._damaged("its zip directory is malformed") from None

    def region_of(self, name: str) -> Region:
        if name not in self.members:
            raise self._damaged(f"its zip member {name} is missing")
        header, size, crc, compression = self.members[name]
        if compression:
            raise DamagedError(
                self._region.file,
                f"its member {name} is compressed, which torch.save never does",
                "Repack the archive with `zip -0`.",
            )
        signature, *_, name_size, extra_size = _LOCAL.unpack(self._read(header, _LOCAL.size))
        start = header + _LOCAL.size + name_size + extra_size
        if signature != b"PK\3\4" or start + size > self._region.size:
            raise self._damaged(f"the header of its zip member {name} is malformed")
        # torch.serialization.set_crc32_options(False) leaves the field zero.
        return Region(self._region.file, self._region.offset + start, size, crc or None)

    def read(self, name: str, limit: int) -> bytes:
        _, offset, size, crc = self.region_of(name)
        if size > limit:
            raise self._damaged(f"its member {name} is past the limit of {limit // MIB} MiB")
        data = self._read(offset - self._region.offset, size)
        if crc not in (None, crc32(data)):
            raise self._damaged(f"its member {name} fails its CRC")
        return data

    def _read_directory(self) -> dict[str, _Member]:
        end = self._tail.rfind(b"PK\5\6")
        if end < 0 and (self._head or self._tail).startswith(_PRE_ZIP_MAGIC):
            raise DamagedError(
                self._region.file,
                "it is in the format of torch 1.5 and older",
                "Load it and save it again with a current torch.",
            )
        if end < 0:
            raise self._damaged("it is truncated, or is not a zip archive as torch.save writes")
        *_, size, start, _ = _END.unpack_from(self._tail, end)
        if self._tail[max(0, end - _LOCATOR64.size) : end].startswith(b"PK\6\7"):
            end64 = _LOCATOR64.unpack_from(self._tail, end - _LOCATOR64.size)[2]
            *_, size, start = _END64.unpack(self._read(end64, _END64.size))
        if size > MOST_DIRECTORY_BYTES:
            limit = MOST_DIRECTORY_BYTES // MIB
            raise self._damaged(f"its zip directory is past the limit of {limit} MiB")

        directory, position, members = self._read(start, size), 0, {}
        while position < size:
            fields = _CENTRAL.unpack_from(directory, position)
            if fields[0] != b"PK\1\2":
                raise struct.error
            crc, packed, length, name_size, extra_size, comment_size = fields[7:13]
            header, name_end = fields[16], position + _CENTRAL.size + name_size
            if _FULL in (length, packed, header):
                extra = directory[name_end : name_end + extra_size]
                length, _, header = _widen(extra, length, packed, header)
            name = directory[name_end - name_size : name_end].decode()
            members[name] = _Member(header, length, crc, compression=fields[4])
            position = name_end + extra_size + comment_size
        return members

    def _read(self, start: int, size: int) -> bytes:
        if start + size > self._region.size:
            raise self._damaged("its zip directory points past its end")
        if start >= self._tail_start:
            return self._tail[start - self._tail_start :][:size]
        if start + size <= len(self._head):
            return self._head[start : start + size]
        return self._read_file(start, size)

    def _read_file(self, start: int, size: int) -> bytes:
        return self._region.file.read(self._region.offset + start, size)

    def _damaged(self, problem: str) -> DamagedError:
        file, offset, size, _ = self._region
        return DamagedError(file if size == file.size else f"{file} at offset {offset:,}", problem)


def _widen(extra: bytes, *values: int) -> list[int]:
    """`values`, with those that did not fit 32 bits taken from the zip64 extra field."""
    while (header := struct.unpack_from("<HH", extra))[0] != 1:
        extra = extra[4 + header[1] :]
    wide = iter(struct.unpack_from(f"<{values.count(_FULL)}Q", extra, 4))
    return [next(wide) if value == _FULL else value for value in values]


class Outline(NamedTuple):
    """An archive but for the tensors in it: the bytes around them, and where they will lie."""

    between: list[Extent]  # one more than there are tensors
    placeholders: list[Extent]  # without their content. Zeros fill the gap before each.

    def append_to(self, file: OutputFile, tensors: Sequence[tuple[str, Tensor]]) -> None:
        """Add the archive, with these labelled tensors, at the file's end, which is aligned."""
        extents = [self.between[0]]
        rest = self.between[1:]
        for place, (label, tensor), after in zip(self.placeholders, tensors, rest, strict=True):
            if place.size:
                extents.append(Extent(place.offset, place.size, tensor, label, place.crc_at))
            extents.append(after)
        # The files of many ranks begin with the same archive, and so share its extents in memory.
        file.extents += [extent.moved(file.size) for extent in extents] if file.size else extents
        file.size += extents[-1].offset + extents[-1].size


class Placeholder(NamedTuple):
    """A member that a tensor will fill."""

    size: int
    block_offset: int | None = None  # where in a block it should begin, to share its source's


def outline(members: Sequence[tuple[str, bytes | Placeholder]]) -> Outline:
    """Lay out an archive of these members, by name. The CRC of a `Placeholder` is left as zero."""
    between, unfilled = [], []
    pending, directory, position = b"", bytearray(), 0  # `pending` starts at `position`
    for text, content in members:
        name, header = text.encode(), position + len(pending)
        size, wanted = Placeholder(len(content)) if isinstance(content, bytes) else content
        crc = crc32(content) if isinstance(content, bytes) else 0
        wide = max(size, header) >= _FULL
        local, padding = _local_header(name, header, wanted, wide=wide)
        pending += local
        if isinstance(content, bytes):
            pending += bytes(padding) + content
        else:
            data = header + len(local) + padding
            between.append(Extent(position, len(pending), pending))
            unfilled.append((data, size, len(directory)))
            pending, position = b"", data + size
        pending += struct.pack("<4sIQQ" if wide else "<4sIII", b"PK\7\x08", crc, size, size)
        directory += _directory_entry(name, header, size, crc, wide=wide)

    start = position + len(pending)
    pending += directory + _end_records(start, len(directory), len(members))
    between.append(Extent(position, len(pending), pending))
    # A member's CRC is in the descriptor that follows its data, and in its entry of the directory.
    placeholders = [
        Extent(at, n, b"", crc_at=(at + n + 4, start + entry + 16)) for at, n, entry in unfilled
    ]
    return Outline(between, placeholders)


def _local_header(
    name: bytes, offset: int, block_offset: int | None, *, wide: bool
) -> tuple[bytes, int]:
    """The header, and how many zeros must follow it. They count as an extra field, as in torch."""
    extra = struct.pack("<HHQQ", 1, 16, 0, 0) if wide else b""
    end = offset + _LOCAL.size + len(name) + len(extra) + 4
    padding = -end % ALIGNMENT if block_offset is None else (block_offset - end) % BLOCK
    extra += b"FB" + struct.pack("<H", padding)
    fields = _LOCAL.pack(b"PK\3\4", *_COMMON, 0, 0, 0, len(name), len(extra) + padding)
    return fields + name + extra, padding


def _directory_entry(name: bytes, header: int, size: int, crc: int, *, wide: bool) -> bytes:
    extra = struct.pack("<HHQQQ", 1, 24, size, size, header) if wide else b""
    size, header = (_FULL, _FULL) if wide else (size, header)
    fields = _CENTRAL.pack(
        b"PK\1\2", _VERSION, *_COMMON, crc, size, size, len(name), len(extra), 0, 0, 0, 0, header
    )
    return fields + name + extra


def _end_records(start: int, size: int, count: int) -> bytes:
    """What follows a directory of `count` entries and `size` bytes, which begins at `start`."""
    return (
        _END64.pack(b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, size, start)
        + _LOCATOR64.pack(b"PK\6\7", 0, start + size, 1)
        + _END.pack(b"PK\5\6", 0, 0, *[min(count, 0xFFFF)] * 2, size, min(start, _FULL), 0)
    )
