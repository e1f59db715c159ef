"""A destination that is only read: it tells whether a folder already holds what a run writes."""

from collections.abc import Iterator
from dataclasses import dataclass

from weightferry.storage.location import Location
from weightferry.storage.target import Receipts, Target, Writer


class DiffersError(Exception):
    """The folder lacks a file of the output, or has other bytes in it."""


@dataclass(frozen=True)
class _Comparer(Writer):
    folder: Location

    def write(self, name: str, offset: int, slab: memoryview) -> str:
        found = bytearray(len(slab))
        (self.folder / name).read_into(offset, memoryview(found))
        if found != slab:
            raise DiffersError(name)
        return ""

    def flush(self, name: str) -> None:
        """Nothing was written."""


class ComparingTarget(Target):
    """Compares each slab with the file that is there.

    It raises `DiffersError` at the first that differs. It keeps no journal and commits nothing.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def free_space(self) -> None:
        return None

    def preview(self, names: object) -> list[str]:
        return []

    def begin(self, sizes: dict[str, int], fingerprint: str) -> Writer:
        return _Comparer(self._folder)

    def history(self) -> Iterator[bytes]:
        return iter(())

    def staged(self) -> Location:
        return self._folder

    def record(self, entry: bytes) -> None:
        pass

    def commit(self, receipts: Receipts) -> None:
        pass

    def suspend(self) -> None:
        pass

    def abandon(self) -> None:
        pass
