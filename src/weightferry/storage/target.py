"""The one interface through which every output byte is written."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from weightferry.errors import StorageError, UsageError, some
from weightferry.storage.location import Location
from weightferry.units import MIB

WORK = ".weightferry-partial"  # the hidden folder in which a run keeps its unfinished work

Receipts = Mapping[str, Mapping[int, str]]  # such as ETags, by file name and offset

# Given a destination and the names of the new files, returns the files of the checkpoint that is
# there now, as relative paths. It raises a `UsageError` if that may not be replaced. Storage knows
# no formats, so the caller passes this in.
OldFiles = Callable[[Location, Collection[str]], list[str]]


def no_old_files(destination: Location, new: Collection[str]) -> list[str]:
    return []


class OccupiedError(UsageError):
    """The destination holds something, and may not be overwritten."""

    @classmethod
    def of(cls, destination: object, entries: Iterable[str]) -> "OccupiedError":
        return cls(
            f"{destination} is not empty: it holds {some(entries, 3)}. "
            "Name another destination, or pass --overwrite, which replaces an earlier checkpoint "
            "there and keeps all other files."
        )


class BusyError(UsageError):
    """Another run has the destination."""

    @classmethod
    def of(cls, destination: object) -> "BusyError":
        return cls(
            f"Another weightferry is writing {destination}. "
            "Wait for it, or name another destination."
        )


class OutageError(StorageError):
    """A service stayed out of reach. The work done so far is kept for the next run."""


def would_remove_source(destination: object, source: object) -> UsageError:
    return UsageError(
        f"{destination} holds {source}, a file of the source, and writing there could remove it. "
        "Name another destination."
    )


class Clone(NamedTuple):
    """Whole blocks of an output file that are the same as blocks of a source file."""

    offset: int
    size: int
    source: Location
    source_offset: int


class Writer(ABC):
    """Writes the output of one run in slabs, which are ranges of a file a few MiB long.

    It can be pickled, and then works on another machine.
    """

    @abstractmethod
    def write(self, name: str, offset: int, slab: memoryview) -> str:
        """Write one slab from page-aligned memory, and return what the commit must know of it.

        Any thread may call this, in any order, and again for the same slab.
        """

    def write_sharing(
        self, name: str, offset: int, slab: memoryview, clones: Iterable[Clone]
    ) -> str:
        """Like `write`, but the parts in `clones` may share the source's blocks instead."""
        return self.write(name, offset, slab)

    @abstractmethod
    def flush(self, name: str) -> None:
        """Make what has been written to a file survive a power loss."""


class Target(ABC):
    """A destination. The output is written there out of sight, and then appears whole.

    A run calls `begin`, writes and records, and ends with `commit`, `suspend` or `abandon`.
    """

    remote = False  # whether each write waits for a network

    def slab_size(self, file_size: int) -> int:
        """The size of every slab of such a file but the last. It must be a multiple of 4,096."""
        return 4 * MIB

    def can_clone(self, source: Location | None = None) -> bool:
        """Whether the output can share the blocks of this file, or of any file at all."""
        return False

    @abstractmethod
    def free_space(self) -> int | None:
        """Bytes that the output may take, where the storage has such a limit."""

    @abstractmethod
    def preview(self, names: Collection[str]) -> list[str]:
        """The files that a commit of these would remove or replace, as relative paths.

        It changes nothing, and raises what it can foresee that `begin` or `commit` would raise.
        """

    @abstractmethod
    def begin(self, sizes: dict[str, int], fingerprint: str) -> Writer | None:
        """Reserve these files, of which the last makes the checkpoint loadable.

        What an earlier run left is taken over if it had this fingerprint, and else removed.
        Returns None if that run got so far that its output is now in place.
        """

    @abstractmethod
    def history(self) -> Iterator[bytes]:
        """The journal entries of the runs that were taken over. A kill may have cut one short."""

    @abstractmethod
    def record(self, entry: bytes) -> None:
        """Add one line to the journal, durably."""

    @abstractmethod
    def staged(self) -> Location:
        """The whole output, before the commit."""

    @abstractmethod
    def commit(self, receipts: Receipts) -> None:
        """Put the finished output in place."""

    @abstractmethod
    def suspend(self) -> None:
        """Let go of the destination, and keep the work for the next run."""

    @abstractmethod
    def abandon(self) -> None:
        """Leave the destination as it was before any run began."""
