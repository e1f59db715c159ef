"""The one interface through which every source byte is read."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Self, TypeVar

from weightferry.errors import DamagedError
from weightferry.storage.overlap import at_once
from weightferry.units import KIB, format_size

_LFS_POINTER = b"version https://git-lfs"

Result = TypeVar("Result")


class Location(ABC):
    """A file or folder that can be read: on disk, in an archive, in a bucket or on the hub.

    `str()` gives the address that messages show.
    """

    remote = False  # whether each read waits for a network
    read_cost = 8 * KIB  # starting a read takes as long as reading this much more

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def __truediv__(self, name: str) -> Self:
        """The entry with a name that we chose. Use `inside` for a name that a file supplied."""

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_dir(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """The entries of this folder, sorted."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill all of `buffer` from `offset`. Any thread may call this."""

    def read_scattered(self, pieces: Iterable[tuple[int, memoryview]]) -> None:
        """`read_into` for each offset and buffer."""
        for offset, buffer in pieces:
            self.read_into(offset, buffer)

    def stamps(self) -> Mapping[str, object]:
        """The files used so far through this location, or through any derived from its root.

        Each has a stamp, such as its ETag, that changes when the file does.
        """
        return {}

    def holds_array(  # noqa: B027
        self, offset: int, shape: Sequence[int], itemsize: int, padding: int | None = None
    ) -> None:
        """Note that this file has an array with no checksum, to be checked for unwritten parts.

        `padding` is for a chunk with a file to itself: how many of its last rows may be zero.
        """

    def is_link(self) -> bool:
        """Whether this entry is a symbolic link, which only a local file system has."""
        return False

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def inside(self, relative: str, named_by: "Location") -> Self:
        """The entry at a path taken from the file `named_by`, which may not lead out of here."""
        path = PurePosixPath(relative)
        if path.is_absolute() or ".." in path.parts or "\0" in relative or not path.parts:
            raise DamagedError(
                named_by,
                f"it names the path {relative!r}, which is outside the checkpoint",
                "Do not trust this file.",
            )
        return self / str(path)

    def require(self, offset: int, length: int) -> None:
        """Refuse a range that the file does not have."""
        if offset < 0 or length < 0 or offset + length > self.size:
            raise DamagedError(
                self, f"truncated: it has {self.size:,} bytes where {offset + length:,} are needed"
            )

    def read(self, offset: int, length: int) -> bytes:
        self.require(offset, length)
        buffer = bytearray(length)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_all(self, limit: int) -> bytes:
        if self.size > limit:
            raise DamagedError(
                self,
                f"it is {format_size(self.size)}, past the limit of {format_size(limit)}",
                "Check that this is the right file.",
            )
        self.refuse_lfs_pointer()
        return self.read(0, self.size)

    def refuse_lfs_pointer(self) -> None:
        if len(_LFS_POINTER) < self.size < 1024 and self.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
            raise DamagedError(self, "this is a Git LFS pointer, not the data", "Run: git lfs pull")


def missing(file: object) -> DamagedError:
    return DamagedError(file, "this file of the checkpoint is missing")


def changed(file: object) -> DamagedError:
    return DamagedError(
        file, "it changed while it was being read", "Run again once it is fully written."
    )


def read_each(read: Callable[[Location], Result], files: Sequence[Location]) -> Iterable[Result]:
    """Call `read` on each file, and on several at once if they are remote."""
    return at_once(read, files) if files and files[0].remote else map(read, files)
