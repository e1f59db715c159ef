"""Writes slabs into the files of a local folder, or clones them where the file system can."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from weightferry.errors import StorageError
from weightferry.storage import disk
from weightferry.storage.local import LocalPath
from weightferry.storage.location import Location
from weightferry.storage.target import Clone, Writer
from weightferry.units import BLOCK


@dataclass(frozen=True)
class FolderWriter(Writer):
    """Writes into the work folder. Errors name the destination that the user gave, `shown`."""

    folder: Path
    shown: Path
    clones: bool  # whether the file system can share blocks with a source

    def write(self, name: str, offset: int, slab: memoryview) -> str:
        with writing(self.shown / name):
            disk.write(self.folder / name, offset, slab)
        return ""

    def write_sharing(
        self, name: str, offset: int, slab: memoryview, clones: Iterable[Clone]
    ) -> str:
        done = 0
        for at, size, source, source_offset in clones if self.clones else ():
            if isinstance(source, LocalPath):
                with (
                    writing(self.shown / name),
                    source.opened() as origin,
                    disk.opened(self.folder / name, os.O_WRONLY) as file,
                ):
                    if not disk.clone(origin, source_offset, file, at, size):
                        continue
                self.write(name, offset + done, slab[done : at - offset])
                done = at - offset + size
        return self.write(name, offset + done, slab[done:])

    def flush(self, name: str) -> None:
        with writing(self.shown / name):
            disk.flush(self.folder / name)


class CloneProbe:
    """Tries cloning where `folder` would be, since it depends on how the file system was made."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_source: dict[Path, bool] = {}

    @cached_property
    def clones(self) -> bool:
        with suppress(OSError), temporary_near(self._folder) as origin:
            origin.truncate(BLOCK)
            return self._takes_a_block_of(origin.fileno())
        return False

    def clones_from(self, source: Location) -> bool:
        """A source may be on another file system."""
        if not isinstance(source, LocalPath):
            return False
        if source.path not in self._by_source:
            with source.opened() as origin:
                self._by_source[source.path] = self._takes_a_block_of(origin)
        return self._by_source[source.path]

    @property
    def found_a_source(self) -> bool:
        return any(self._by_source.values())

    def _takes_a_block_of(self, origin: int) -> bool:
        with suppress(OSError), temporary_near(self._folder) as file:
            return disk.clone(origin, 0, file.fileno(), 0, BLOCK)
        return False


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        way_out = "Free some space" if full else "Check the folder and its permissions"
        raise StorageError(
            f"Cannot write {path}: {error.strerror}. {way_out}, or name another destination."
        ) from error


def temporary_near(folder: Path) -> IO[bytes]:
    """A file that leaves no trace, where `folder` would be made. It raises what that would."""
    import tempfile

    for place in (folder, *folder.parents):
        with suppress(FileNotFoundError):
            place.lstat()
            break
    return tempfile.TemporaryFile(dir=place)
