"""A local destination: built in a hidden work folder, then renamed into place."""

import errno
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from weightferry.errors import StorageError, UsageError, some
from weightferry.storage import disk
from weightferry.storage.local import LocalPath
from weightferry.storage.target import Target
from weightferry.units import MIB

_WORK = ".weightferry-partial"
_NOT_CONTENT = {_WORK, "lost+found"}  # a fresh mount point has the second


class FolderTarget(Target):
    """A new folder appears by one rename. An existing one, perhaps a mount point, is kept, and
    its entries are swapped by renames inside it once the new ones are complete."""

    def __init__(self, path: Path, *, overwrite: bool, sources: Iterable[Path]) -> None:
        self._shown = path
        self._path = Path(os.path.realpath(path))
        self._overwrite = overwrite
        self._sizes: dict[str, int] = {}
        self._undo = ExitStack()
        with self._writing():
            self._existed = self._path.exists()
            if self._existed and not self._path.is_dir():
                raise UsageError(f"{path} is a file. Name a folder as the destination.")
            if self._old_entries(sources):
                self._refuse_unless_overwriting()
        self._work = self._path / _WORK if self._existed else self._beside()
        self._new = self._work / "new"

    def _beside(self) -> Path:
        return self._path.with_name(f".{self._path.name}{_WORK}")

    def _old_entries(self, sources: Iterable[Path] = ()) -> list[str]:
        entries = sorted(set(os.listdir(self._path)) - _NOT_CONTENT) if self._existed else []
        for source in sources if entries else ():
            # Both the link and what it points to: a hub cache is made of links.
            if any(
                folder.samefile(self._path)
                for folder in {
                    *source.parent.resolve().joinpath("_").parents,
                    *source.resolve().parents,
                }
            ):
                raise UsageError(
                    f"{self._shown} holds {source}, a file of the source, and writing there "
                    "would remove it. Name another destination."
                )
        return entries

    def _refuse_unless_overwriting(self) -> None:
        if not self._overwrite:
            raise UsageError(
                f"{self._shown} is not empty: it holds {some(self._old_entries(), 3)}. "
                "Name another destination, or pass --overwrite to replace all that it holds."
            )

    def slab_size(self, file_size: int) -> int:
        return 4 * MIB

    def free_space(self) -> int | None:
        with self._writing():
            usage = shutil.disk_usage(next(filter(Path.exists, self._work.parents)))
        return usage.free if usage.total else None  # FUSE mounts of buckets report no size

    def begin(self, sizes: dict[str, int]) -> None:
        self._sizes = sizes
        with self._writing():
            for folder in reversed((self._work, *self._work.parents)):
                if not folder.exists():
                    folder.mkdir(exist_ok=True)
                    self._undo.callback(_remove_if_empty, folder)
            self._lock()
            self._undo.callback(shutil.rmtree, self._work, ignore_errors=True)
            shutil.rmtree(self._new, ignore_errors=True)  # left by a run that was killed
            for name, size in sizes.items():
                disk.create(self._new / name, size)

    def _lock(self) -> None:
        lock = self._work / "lock"
        descriptor = self._undo.enter_context(disk.opened(lock, os.O_RDWR | os.O_CREAT))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that ended between our open and our lock has removed this file.
            held = os.path.samestat(os.fstat(descriptor), lock.stat())
        except OSError as error:  # Lustre can be mounted without locks
            held = error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)
        if not held:
            raise UsageError(
                f"Another weightferry is writing {self._shown}. "
                "Wait for it, or name another destination."
            )

    def write(self, name: str, offset: int, slab: memoryview) -> None:
        with self._writing(name):
            disk.write(self._new / name, offset, slab)

    def finish(self, name: str) -> None:
        with self._writing(name):
            disk.flush(self._new / name)

    def staged(self) -> LocalPath:
        return LocalPath(self._new)

    def commit(self) -> None:
        with self._writing():
            for folder, _, _ in os.walk(self._new):
                disk.flush(Path(folder))
            if self._existed:
                self._swap_entries()
            else:
                self._new.rename(self._path)
            disk.flush(self._work.parent)
        self._undo.close()

    def _swap_entries(self) -> None:
        old = self._old_entries()
        if old:  # perhaps written since this run began
            self._refuse_unless_overwriting()
        new = list(dict.fromkeys(name.partition("/")[0] for name in reversed(self._sizes)))
        aside = self._work / "old"
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir()
        # What makes a checkpoint loadable leaves first and arrives last.
        old.sort(key=lambda name: name != new[0])
        moves = [(self._path / name, aside / name) for name in old]
        moves += [(self._new / name, self._path / name) for name in reversed(new)]
        keep_work = self._undo.pop_all()  # should rolling back fail too, the old files survive
        try:
            for origin, destination in moves:
                origin.rename(destination)
        except BaseException:
            for origin, destination in reversed(moves):
                if not os.path.lexists(origin):
                    destination.rename(origin)
            self._undo = keep_work
            raise
        self._undo = keep_work

    def abandon(self) -> None:
        self._undo.close()

    @contextmanager
    def _writing(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            way_out = "Free some space" if full else "Check the folder and its permissions"
            raise StorageError(
                f"Cannot write {self._shown / name}: {error.strerror}. "
                f"{way_out}, or name another destination."
            ) from error


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
