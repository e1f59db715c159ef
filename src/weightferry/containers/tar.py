"""A tar archive as a folder whose files are ranges of it."""

import gzip
import os
import posixpath
import shutil
import tarfile
import tempfile
import weakref
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from weightferry.containers.documents import MOST_DEPTH
from weightferry.containers.stream import Stream
from weightferry.errors import DamagedError, StorageError
from weightferry.storage import LocalPath, Location
from weightferry.storage.inner_path import InnerPath
from weightferry.units import MIB

MOST_MEMBERS = 2_000_000  # zarr keeps a file for each chunk

_GZIP = b"\x1f\x8b"


def is_compressed(file: Location) -> bool:
    return file.size > 2 and file.read(0, 2) == _GZIP


class _Archive:
    """Where each member lies. `data` is the file to read them from."""

    def __init__(self, file: Location) -> None:
        file.refuse_lfs_pointer()
        self.address = str(file)
        self.data = self._unpacked(file) if is_compressed(file) else file
        self.files: dict[str, tuple[int, int]] = {}  # offset and size
        self.folders: dict[str, set[str]] = defaultdict(set)
        try:
            with tarfile.open(fileobj=Stream(self.data), mode="r:") as archive:
                for count, member in enumerate(archive):
                    if count > MOST_MEMBERS:
                        raise DamagedError(
                            file, f"it is past the limit of {MOST_MEMBERS:,} members"
                        )
                    self._add(member)
        except (tarfile.TarError, ValueError, MemoryError, RecursionError) as error:
            raise DamagedError(file, f"it is truncated, or not a tar archive ({error})") from None

    def _add(self, member: tarfile.TarInfo) -> None:
        if member.isdir():
            return
        path = posixpath.normpath(member.name)
        # tar stores the second name of a file as a hard link to the first.
        earlier = self.files.get(posixpath.normpath(member.linkname)) if member.islnk() else None
        if (
            path.startswith(("/", ".."))
            or path.count("/") > MOST_DEPTH
            or not (member.isreg() or earlier)
            or member.issparse()
        ):
            raise DamagedError(
                self.address,
                f"its member {member.name!r} is a link or leads outside the archive",
                "Do not trust this file.",
            )
        self.files[path] = earlier or (member.offset_data, member.size)
        self.data.require(*self.files[path])
        while path:
            path, name = posixpath.split(path)
            self.folders[path].add(name)

    def _unpacked(self, file: Location) -> Location:
        """gzip cannot be read in ranges, so it is unpacked once, to where TMPDIR says."""
        try:
            # A file without a name goes when this process does, even by kill -9.
            with tempfile.TemporaryFile() as out, gzip.GzipFile(fileobj=Stream(file)) as packed:
                shutil.copyfileobj(packed, out, 4 * MIB)
                descriptor = os.dup(out.fileno())
                weakref.finalize(self, os.close, descriptor)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DamagedError(file, f"its gzip stream is truncated or damaged ({error})") from None
        except OSError as error:
            raise StorageError(
                f"Cannot unpack {file} in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for the model."
            ) from error
        return _Unpacked(_open_files() / str(descriptor), self.address)


def _open_files() -> Path:
    """On Linux the path names this process, so that the workers of `--ray local` can use it."""
    return Path("/proc/self/fd").resolve() if Path("/proc/self/fd").exists() else Path("/dev/fd")


class _Unpacked(LocalPath):
    """The unpacked copy of an archive, which messages call by the archive's name."""

    def __init__(self, path: Path, address: str) -> None:
        super().__init__(path)
        self._address = address

    def __str__(self) -> str:
        return self._address


class TarPath(InnerPath[_Archive]):
    """A file or folder inside a tar archive."""

    def __init__(self, archive: _Archive, path: str = "") -> None:
        super().__init__(archive, path)
        self.remote, self.read_cost = archive.data.remote, archive.data.read_cost

    @classmethod
    def open(cls, file: Location) -> Self:
        return cls(_Archive(file))

    @property
    def size(self) -> int:
        return self._range()[1]

    def is_file(self) -> bool:
        return self._path in self._root.files

    def is_dir(self) -> bool:
        return self._path in self._root.folders

    def names(self) -> list[str]:
        return sorted(self._root.folders.get(self._path, ()))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset, len(buffer))
        self._root.data.read_into(self._range()[0] + offset, buffer)

    def holds_array(
        self, offset: int, shape: Sequence[int], itemsize: int, padding: int | None = None
    ) -> None:
        self._root.data.holds_array(self._range()[0] + offset, shape, itemsize, padding)

    def _range(self) -> tuple[int, int]:
        if not self.is_file():
            raise DamagedError(self, "this member of the archive is missing")
        return self._root.files[self._path]
