"""The plan: every output file with every offset known, and the checks that need data.

Formats build it from headers alone. The engine runs it and knows nothing else.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from weightferry.tensors import Tensor
from weightferry.units import BLOCK, MIB, round_up

_offset = attrgetter("offset")


class Extent(NamedTuple):
    """Bytes that we made, or a tensor in row-major order, at an offset of an output file."""

    offset: int
    size: int
    content: bytes | Tensor
    label: str = ""
    crc_at: tuple[int, ...] = ()  # later offsets of the file that receive this extent's CRC-32

    def moved(self, distance: int) -> "Extent":
        offset, size, content, label, crc_at = self
        crc_at = crc_at and tuple(place + distance for place in crc_at)
        return Extent(offset + distance, size, content, label, crc_at)


class OutputFile:
    """Extents in order of offset, with zeros between them."""

    def __init__(self, name: str, content: bytes | Tensor = b"", *, group: str = "") -> None:
        self.name = name
        # Files of one group take columns of the same source rows, so they are written in step.
        self.group = group or name
        self.extents: list[Extent] = []
        self.size = 0
        self.append(content, name)

    def append(self, content: bytes | Tensor, label: str = "") -> None:
        if isinstance(content, Tensor):
            assert self.size % content.dtype.itemsize == 0, "a slab may not split an element"
        if size := len(content) if isinstance(content, bytes) else content.nbytes:
            self.extents.append(Extent(self.size, size, content, label))
            self.size += size

    def extents_in(self, start: int, stop: int) -> Iterator[tuple[Extent, int, int]]:
        """Each extent that meets a range of the file, with the part of the range that it covers."""
        first = max(0, bisect_right(self.extents, start, key=_offset) - 1)
        for extent in self.extents[first : bisect_left(self.extents, stop, key=_offset)]:
            low, high = max(extent.offset, start), min(extent.offset + extent.size, stop)
            if low < high:
                yield extent, low, high

    def align_with_source(self, tensor: Tensor, header: int) -> None:
        """Skip ahead, so that `tensor`, after a header of this size, has its source's block offset.

        A file system can share only whole blocks. The gap is left even on one that shares none,
        so that the output has the same bytes everywhere.
        """
        offset = block_offset(tensor)
        if offset is not None:
            self.size += (offset - header - self.size) % BLOCK

    def align(self, multiple: int) -> None:
        self.size = round_up(self.size, multiple)


def block_offset(tensor: Tensor) -> int | None:
    """Where in a block a large tensor should begin, to be able to share its source's blocks."""
    if tensor.nbytes < MIB:
        return None
    if run := next(tensor.stored_runs(0, tensor.size, guess=True), None):
        offset = (run[1].offset - run[0] * tensor.dtype.itemsize) % BLOCK
        return None if offset % tensor.dtype.itemsize else offset
    return None


class Check(NamedTuple):
    """Two tensors of one shape that must hold the same values."""

    first: Tensor
    second: Tensor
    complaint: str

    def advising(self, way_out: str) -> "Check":
        """For a check whose way out depends on why it was made."""
        return self._replace(complaint=f"{self.complaint} {way_out}")


@dataclass
class Plan:
    """All that a conversion will write and check. It holds no tensor data."""

    files: list[OutputFile]  # the last one makes the checkpoint loadable
    checks: list[Check] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
