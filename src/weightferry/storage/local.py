"""Sources on a local or network file system."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from weightferry.errors import StorageError
from weightferry.storage import disk, unwritten
from weightferry.storage.arrays import Arrays
from weightferry.storage.location import Location, changed, missing
from weightferry.storage.unwritten import Unwritten
from weightferry.storage.zero_watch import ZeroWatch

Stamp = tuple[int, int, int]  # size, mtime and ctime, since a copy can keep the first two


def absolute_path(text: str) -> Path:
    """The path that the system would open. After a link, `..` is the parent of its target.

    Later links stay as they are: in a hub cache, a file's neighbours lie beside its link.
    """
    path = Path(os.path.expanduser(text)).absolute()
    last_step_up = next((part for part in (path, *path.parents) if part.name == ".."), None)
    if last_step_up is None or not os.path.exists(last_step_up):
        return path
    return last_step_up.resolve() / path.relative_to(last_step_up)


@dataclass
class FilesUsed:
    """The files that make up one source. Every location derived from its root shares this."""

    stamps: dict[Path, Stamp] = field(default_factory=dict)
    arrays: dict[Path, Arrays] = field(default_factory=lambda: defaultdict(Arrays))
    watch: ZeroWatch | None = None


class LocalPath(Location):
    """A file or folder on a local or network file system."""

    def __init__(self, path: Path, files_used: FilesUsed | None = None) -> None:
        self.path = path
        self.files_used = files_used or FilesUsed()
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
        return self.files_used.stamps.setdefault(self.path, _stamp_of(status))

    def stamps(self) -> Mapping[str, object]:
        return {str(path): stamp for path, stamp in self.files_used.stamps.items()}

    def holds_array(
        self, offset: int, shape: Sequence[int], itemsize: int, padding: int | None = None
    ) -> None:
        self.files_used.arrays[self.path].add(offset, shape, itemsize, padding)

    def unwritten(self) -> list[Unwritten]:
        """The parts of the source's weight files that look as if they were never written."""
        with self._reading():
            return unwritten.find(self.files_used.arrays)

    def watch_reads(self, refusal: Callable[[Unwritten], Exception] | None) -> None:
        """From now on, raise `refusal` for such a part if a read meets one. None ends that."""
        self.files_used.watch = ZeroWatch(self.files_used.arrays, refusal) if refusal else None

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
        watch = self.files_used.watch if self.path in self.files_used.arrays else None
        with self._reading(), self.opened() as descriptor:
            for at, part in pieces:
                if disk.read(descriptor, at, part, self._uncached) < len(part):
                    raise changed(self)
                if watch:
                    watch.look(self.path, self.size, descriptor, at, part)

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Open the file, and afterwards check that it has not changed since it was first seen."""
        # Opening it for each read costs microseconds, and keeps many shards within `ulimit -n`.
        stamp, flags = self._stamp, os.O_RDONLY | os.O_NONBLOCK  # never wait on a FIFO
        with disk.opened(self.path, flags) as descriptor:
            yield descriptor
            if _stamp_of(os.fstat(descriptor)) != stamp:
                raise changed(self)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise missing(self) from None
        except OSError as error:
            raise StorageError(
                f"Cannot read {self}: {error.strerror}. Check the file and its permissions."
            ) from error


def _stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
