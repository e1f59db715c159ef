"""Sources on a local or network file system."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

from weightferry.errors import DamagedError, StorageError
from weightferry.storage import disk
from weightferry.storage.location import Location

Stamp = tuple[int, int, int]  # size, mtime and ctime: a copy can keep the first two


class LocalPath(Location):
    def __init__(self, path: Path, files_used: dict[Path, Stamp] | None = None) -> None:
        self.path = path
        # Shared by every location derived from one root: the files that make up the source.
        self.files_used = {} if files_used is None else files_used
        self._uncached: set[int] = set()

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name, self.files_used)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Self:
        return type(self)(self.path.parent, self.files_used)

    @property
    def size(self) -> int:
        return self._stamp[0]

    @cached_property
    def _stamp(self) -> Stamp:
        with self._reading():
            status = self.path.stat()
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return self.files_used.setdefault(self.path, stamp)

    def stamps(self) -> Mapping[str, object]:
        return {str(path): stamp for path, stamp in self.files_used.items()}

    def is_file(self) -> bool:
        with self._reading():
            return self.path.is_file()

    def is_dir(self) -> bool:
        with self._reading():
            return self.path.is_dir()

    def is_link(self) -> bool:
        with self._reading():
            return self.path.is_symlink()

    def names(self) -> list[str]:
        with self._reading():
            return sorted(os.listdir(self.path))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.read_scattered([(offset, buffer)])

    def read_scattered(self, pieces: Iterable[tuple[int, memoryview]]) -> None:
        # Opening for each read costs microseconds, and any number of shards fits any `ulimit -n`.
        stamp, flags = self._stamp, os.O_RDONLY | os.O_NONBLOCK  # never wait on a FIFO
        with self._reading(), disk.opened(self.path, flags) as descriptor:
            unread = sum(
                len(part) - disk.read(descriptor, at, part, self._uncached) for at, part in pieces
            )
            status = os.fstat(descriptor)
        if unread or (status.st_size, status.st_mtime_ns) != stamp[:2]:
            raise DamagedError(
                self, "it changed while it was being read", "Run again once it is fully written."
            )

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise DamagedError(self, "this file of the checkpoint is missing") from None
        except OSError as error:
            raise StorageError(
                f"Cannot read {self}: {error.strerror}. Check the file and its permissions."
            ) from error
