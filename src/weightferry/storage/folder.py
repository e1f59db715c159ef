"""A local destination: built in a hidden work folder, then renamed into place.

.weightferry-partial/       beside a new destination, or inside one that exists
    lock
    FINGERPRINT.TOKEN/      the stage, which each run renames so that no earlier one can write there
        journal
        new/                the output
        old/                the files that it replaces, during the commit
        swap                once this exists, any run finishes the renames that it lists
"""

import errno
import fcntl
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from weightferry.errors import UsageError, despite_interrupts
from weightferry.storage import disk, swapping
from weightferry.storage.folder_writer import CloneProbe, FolderWriter, temporary_near, writing
from weightferry.storage.local import LocalPath
from weightferry.storage.location import Location
from weightferry.storage.target import (
    WORK,
    BusyError,
    OccupiedError,
    OldFiles,
    Receipts,
    Target,
    Writer,
    no_old_files,
    would_remove_source,
)

_NOT_CONTENT = {WORK, "lost+found"}  # a fresh mount point has the second
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)  # Lustre can be mounted without


class FolderTarget(Target):
    """A destination on a local or network file system.

    A new folder appears by one rename. An existing one, perhaps a mount point or a clone, is kept.
    Once the new files are complete, renames swap them for those of the earlier checkpoint.
    """

    def __init__(
        self,
        path: Path,
        *,
        overwrite: bool,
        sources: Iterable[Path],
        old_files: OldFiles = no_old_files,
    ) -> None:
        self._shown = path
        self._path = Path(os.path.realpath(path))
        self._overwrite = overwrite
        self._old_files = old_files
        self._sizes: dict[str, int] = {}
        self._cleanups = ExitStack()
        self._folders_flushed = False
        with writing(path):
            if self._path.exists() and not self._path.is_dir():
                raise UsageError(f"{path} is a file. Name a folder as the destination.")
            self._work = self._choose_work_folder()
            self._probe = CloneProbe(self._work)
            self._stage = self._work / f"none.{os.urandom(8).hex()}"
            if self._old_entries():
                self._protect(sources)

    def _choose_work_folder(self) -> Path:
        beside = self._path.parent / f".{self._path.name}{WORK}"
        if not self._path.exists() or (beside.exists() and not self._path.is_mount()):
            return beside
        return self._path / WORK

    def _old_entries(self) -> list[str]:
        return sorted(set(os.listdir(self._path)) - _NOT_CONTENT) if self._path.exists() else []

    def _protect(self, sources: Iterable[Path]) -> None:
        # A hub cache is made of links, so the link counts, and so does what it points to.
        folders: dict[Path, Path] = {}
        for source in sources:
            for way in (source, source.resolve()):
                folders |= dict.fromkeys(way.parents, source)
        for folder, source in folders.items():
            real = folder.resolve()
            # Paths are not compared as text, because on macOS two spellings may be one folder.
            if any(place.samefile(self._path) for place in (real, *real.parents)):
                raise would_remove_source(self._shown, source)

    def _files_to_replace(self, names: Collection[str]) -> list[str]:
        if not (entries := self._old_entries()):
            return []
        # This comes first, so that --overwrite is not advised where it would be refused.
        old = self._old_files(LocalPath(self._path), names)
        if not self._overwrite:
            raise OccupiedError.of(self._shown, entries)
        return sorted({*old, *swapping.in_the_way(self._path, names, set(old))})

    def preview(self, names: Collection[str]) -> list[str]:
        with writing(self._shown):
            # What is there may be ours, from a commit that was cut short. `begin` decides that.
            if not self._overwrite and self._work.exists():
                self._old_files(LocalPath(self._path), names)  # it still refuses a training run
                return []
            old = self._files_to_replace(names)
            temporary_near(self._work).close()  # os.access is wrong for root and on NFS
            return old

    def can_clone(self, source: Location | None = None) -> bool:
        return self._probe.clones_from(source) if source else self._probe.clones

    def free_space(self) -> int | None:
        with writing(self._shown):
            usage = shutil.disk_usage(next(filter(Path.exists, self._work.parents)))
        reusable = 0
        with suppress(OSError):  # a run that is still alive may be removing these
            reusable = sum(512 * path.lstat().st_blocks for path in self._work.glob("*/new/**/*"))
        return usage.free + reusable if usage.total else None  # FUSE mounts report no size

    def begin(self, sizes: dict[str, int], fingerprint: str) -> Writer | None:
        self._sizes, clones = sizes, self._probe.found_a_source
        with writing(self._shown):
            self._lock()
            if self._finish_earlier_commits(fingerprint):
                self._cleanups.close()
                return None
            self._files_to_replace(sizes)
            self._stage = self._work / f"{fingerprint}{self._stage.suffix}"
            for stage in self._stages():
                if (
                    stage.stem == fingerprint
                    and self._is_intact(stage)
                    and not self._stage.exists()
                ):
                    stage.rename(self._stage)
                else:
                    _remove(stage)
            if not self._stage.exists():
                for name, size in sizes.items():
                    disk.create(self._stage / "new" / name, size, reserve=not clones)
                (self._stage / "journal").touch()
        return FolderWriter(self._stage / "new", self._shown, clones)

    def _lock(self) -> None:
        for folder in reversed(self._work.parents):
            if not folder.exists():
                folder.mkdir(exist_ok=True)
                self._cleanups.callback(_remove_if_empty, folder)
        self._work.mkdir(exist_ok=True)
        self._cleanups.callback(_remove_if_empty, self._work)
        lock = self._work / "lock"
        try:
            descriptor = self._cleanups.enter_context(disk.opened(lock, os.O_RDWR | os.O_CREAT))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that ended between our open and our lock has removed this file.
            held = os.path.samestat(os.fstat(descriptor), lock.stat())
        except (BlockingIOError, FileNotFoundError):
            held = False
        except OSError as error:
            if not (held := error.errno in _NO_LOCKS):
                raise
        if not held:
            raise BusyError.of(self._shown)
        self._cleanups.callback(lock.unlink, missing_ok=True)

    def _stages(self) -> list[Path]:
        return [path for path in self._work.iterdir() if path.is_dir()]

    def _is_intact(self, stage: Path) -> bool:
        try:
            sizes = {name: (stage / "new" / name).stat().st_size for name in self._sizes}
        except FileNotFoundError:
            return False
        return sizes == self._sizes and (stage / "journal").exists()

    def _finish_earlier_commits(self, fingerprint: str) -> bool:
        """Finish any commit that was cut short, and return whether it delivered this output."""
        delivered = False
        for stage in self._stages():
            if (stage / "swap").exists():
                self._swap(stage)
            elif not (stage / "journal").exists():  # half made, or half removed
                _remove(stage)
                continue
            elif (stage / "new").exists():
                continue
            in_place = all((self._path / name).exists() for name in self._sizes)
            delivered |= stage.stem == fingerprint and in_place
            _remove(stage)
        return delivered

    def history(self) -> Iterator[bytes]:
        with writing(self._shown), (self._stage / "journal").open("rb") as journal:
            yield from journal

    def record(self, entry: bytes) -> None:
        with writing(self._shown):
            self._flush_folders()
            with (self._stage / "journal").open("ab") as journal:
                journal.write(b"\n" + entry)  # a kill may have cut the line before short
            disk.flush(self._stage / "journal")

    def _flush_folders(self) -> None:
        if not self._folders_flushed:
            inner = [Path(folder) for folder, _, _ in os.walk(self._stage)]
            for folder in (*inner, self._work, self._work.parent):
                disk.flush(folder)
            self._folders_flushed = True

    def staged(self) -> LocalPath:
        for name in self._sizes:
            with writing(self._shown / name):
                disk.uncache(self._stage / "new" / name)
        return LocalPath(self._stage / "new")

    def commit(self, receipts: Receipts) -> None:
        with writing(self._shown):
            self._flush_folders()
            if self._path.exists():
                self._replace_entries()
            else:
                (self._stage / "new").rename(self._path)
        despite_interrupts(self._tidy_up)  # the output is in place, so it is too late to stop

    def _tidy_up(self) -> None:
        with writing(self._shown):
            disk.flush(self._work.parent)
            _remove(self._stage)
            self._cleanups.close()

    def _replace_entries(self) -> None:
        # Look again, since something may have been written there while this run was at work.
        leaving = self._files_to_replace(self._sizes)
        old, new = swapping.entries_to_rename(self._path, leaving, list(reversed(self._sizes)))
        # What makes a checkpoint loadable leaves first and arrives last.
        old.sort(key=lambda name: name != new[0])
        for name in old:
            (self._stage / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        draft = self._stage / "swap.draft"
        draft.write_bytes(msgspec.msgpack.encode([[*map(os.fsencode, n)] for n in (old, new)]))
        disk.flush(draft)
        draft.rename(self._stage / "swap")
        try:
            disk.flush(self._stage)
            self._swap(self._stage)
        except BaseException:
            for origin, destination in reversed(self._moves(self._stage)):
                if not os.path.lexists(origin):
                    destination.rename(origin)
            (self._stage / "swap").unlink()
            raise

    def _moves(self, stage: Path) -> list[tuple[Path, Path]]:
        listed = msgspec.msgpack.decode((stage / "swap").read_bytes(), type=list[list[bytes]])
        old, new = ([os.fsdecode(name) for name in names] for names in listed)
        return [
            *((self._path / name, stage / "old" / name) for name in old),
            *((stage / "new" / name, self._path / name) for name in reversed(new)),
        ]

    def _swap(self, stage: Path) -> None:
        """Make the renames that are still to be made."""
        moves = self._moves(stage)
        if os.path.lexists(moves[-1][0]):
            self._path.mkdir(exist_ok=True)
            for origin, destination in moves:
                if os.path.lexists(origin) and not os.path.lexists(destination):
                    origin.rename(destination)
            for folder in {destination.parent for _, destination in moves}:
                disk.flush(folder)

    def suspend(self) -> None:
        self._cleanups.close()

    def abandon(self) -> None:
        if not (self._stage / "swap").exists():  # else it may hold the only copy of old files
            _remove(self._stage)
        self._cleanups.close()


def _remove(stage: Path) -> None:
    """Remove a stage. After a kill, what is left still shows whether its output was delivered."""
    shutil.rmtree(stage / "old", ignore_errors=True)
    with suppress(OSError):
        if (stage / "new").exists():
            (stage / "journal").unlink()
    shutil.rmtree(stage, ignore_errors=True)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
