"""A destination in a bucket. Until the commit, every file is an open upload and out of sight."""

import os
import posixpath
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from weightferry.errors import StorageError, UsageError
from weightferry.storage import services
from weightferry.storage.bucket import open_location
from weightferry.storage.bucket_client import connect
from weightferry.storage.bucket_work import Run, WorkFolder
from weightferry.storage.lease import Lease
from weightferry.storage.location import Location
from weightferry.storage.network import DeniedError, LostUploadError
from weightferry.storage.overlap import at_once
from weightferry.storage.remote import Entry
from weightferry.storage.target import (
    WORK,
    BusyError,
    OccupiedError,
    OldFiles,
    Receipts,
    Target,
    Writer,
    would_remove_source,
)
from weightferry.units import GIB, MIB, format_size, round_up

_LEAST_PART = 8 * MIB  # the services allow 5 MiB
_MOST_OBJECT = 5 * 1024 * GIB
# The usual lifecycle rule removes an open upload after a week. This leaves a day to spare.
_UPLOAD_LIFETIME_SECONDS = 6 * 24 * 3600


@dataclass(frozen=True)
class _BucketWriter(Writer):
    bucket: str
    prefix: str
    uploads: dict[str, str]
    part_sizes: dict[str, int]

    def write(self, name: str, offset: int, slab: memoryview) -> str:
        key, number = self.prefix + name, offset // self.part_sizes[name] + 1
        return connect(self.bucket).send(key, self.uploads[name], number, slab)

    def flush(self, name: str) -> None:
        """A part is durable once it has a receipt."""


class BucketTarget(Target):
    """A destination in a bucket, whose files are multipart uploads until the commit."""

    remote = True

    def __init__(
        self, address: str, *, overwrite: bool, sources: Iterable[str], old_files: OldFiles
    ) -> None:
        self._bucket, key = services.split(address)
        self._prefix = f"{key}/".lstrip("/")
        self._shown = f"{self._bucket}/{key}".rstrip("/")
        self._overwrite = overwrite
        self._old_files = old_files
        self._client = connect(self._bucket)
        self._work = WorkFolder(self._client, self._prefix + WORK)
        self._lease = Lease(self._client, self._work.lock, self._shown)
        self._run: Run | None = None
        self._resumed = False
        for source in sources:
            if source.startswith(f"{self._shown}/"):
                raise would_remove_source(self._shown, source)
        if open_location(address).is_file():
            raise UsageError(f"{self._shown} is a file. Name a folder as the destination.")

    def slab_size(self, file_size: int) -> int:
        if file_size > _MOST_OBJECT:
            raise UsageError(
                f"A file of {format_size(file_size)} is past the 5 TiB that a bucket allows. "
                "Choose a layout with more files."
            )
        return max(_LEAST_PART, round_up(-(-file_size // self._client.most_parts), MIB))

    def free_space(self) -> None:
        return None

    def preview(self, names: Collection[str]) -> list[str]:
        leaving = self._files_to_replace(names, ours=self._published(self._work.load()))
        self._client.require_right_to_write(self._work.probe)
        if leaving:
            try:
                self._client.delete(self._work.probe)
            except DeniedError as error:
                raise StorageError(
                    f"--overwrite needs the right to delete in {self._shown}. "
                    "Ask for that right, or name another destination."
                ) from error
        return sorted(leaving)

    def _files_to_replace(
        self, names: Collection[str], ours: Collection[str] = ()
    ) -> dict[str, str]:
        """The files that the commit would remove or replace, each with its version.

        `ours` are the files that an interrupted commit has already put there.
        """
        folder = open_location(self._shown)  # a new one each time, since it keeps its listings
        if not (entries := set(folder.names()) - {WORK}):
            return {}
        # This comes first, so that --overwrite is not advised where it would be refused.
        old = self._old_files(folder, names)
        if self._overwrite:
            return {name: found.version for name, found in self._look_up({*old, *names}).items()}
        theirs = sorted(entries - {name.partition("/")[0] for name in ours})
        for name in theirs:
            if (folder / name).is_file() or self._client.has_any_under(f"{self._prefix}{name}/"):
                raise OccupiedError.of(self._shown, theirs)
        return {}

    def _look_up(self, names: Collection[str]) -> dict[str, Entry]:
        """The files among `names` that exist.

        Only their own folders are listed, because the destination may be a whole bucket.
        """
        keys = {self._prefix + name: name for name in names}
        listings = at_once(self._client.list_folder, set(map(posixpath.dirname, keys)))
        # The version includes the time, because equal bytes written again have the same ETag.
        return {
            keys[meta["path"]]: Entry(meta["size"], f"{meta['e_tag']} {meta['last_modified']}")
            for listing in listings
            for meta in listing["objects"]
            if meta["path"] in keys
        }

    def _published(self, run: Run | None) -> set[str]:
        """The files that the commit of `run` has put in place."""
        if not run or run.replaced is None:
            return set()
        return {
            name
            for name, found in self._look_up(run.sizes).items()
            if found.size == run.sizes[name] and found.version != run.replaced.get(name)
        }

    def begin(self, sizes: dict[str, int], fingerprint: str) -> Writer | None:
        self._lease.acquire()
        run = self._work.load()
        published = self._published(run)
        if run and list(run.sizes)[-1] in published:  # it was cut short while it tidied up
            if run.fingerprint == fingerprint and published == run.sizes.keys():
                self._finish()
                return None
            self._work.clear()
            run, published = None, set()
        self._files_to_replace(sizes, ours=published)
        if run and not (run.fingerprint == fingerprint and self._can_carry_on(run, published)):
            self._discard(run)
            run = None
        self._resumed = run is not None
        self._run = run or self._start(sizes, fingerprint)
        part_sizes = {name: self.slab_size(size) for name, size in sizes.items()}
        return _BucketWriter(self._bucket, self._prefix, self._run.uploads, part_sizes)

    def _start(self, sizes: dict[str, int], fingerprint: str) -> Run:
        # The names are saved first. If we are killed here, the next run finds the uploads by them.
        uploads = {name: "" for name, size in sizes.items() if size}
        run = self._run = Run(fingerprint, os.urandom(8).hex(), time.time(), sizes, uploads)
        self._work.save(run)

        def start(name: str) -> None:
            uploads[name] = self._client.start(self._prefix + name)

        at_once(start, list(uploads))
        self._work.save(run)
        return run

    def _can_carry_on(self, run: Run, published: set[str]) -> bool:
        recent = time.time() - run.started < _UPLOAD_LIFETIME_SECONDS
        answers = self._open_uploads(run, published)
        return all(recent if is_open is None else is_open for is_open in answers)

    def _open_uploads(self, run: Run, published: set[str]) -> list[bool | None]:
        """Whether each upload that is still needed is open, where the service will tell."""

        def is_open(name: str) -> bool | None:
            upload = run.uploads[name]
            return self._client.is_open(self._prefix + name, upload) if upload else False

        return at_once(is_open, run.uploads.keys() - published)

    def _discard(self, run: Run) -> None:
        def abort(name: str) -> None:
            self._client.abort(self._prefix + name, run.uploads[name])

        published = self._published(run)
        # We may lack the right to abort, and an upload that stays open harms no later run.
        with suppress(StorageError):
            at_once(abort, run.uploads.keys() - published)
        self._delete(published)
        self._work.clear()

    def _delete(self, names: Iterable[str]) -> None:
        at_once(self._client.delete, [self._prefix + name for name in names])

    def history(self) -> Iterator[bytes]:
        assert self._run
        return self._work.history(self._run) if self._resumed else iter(())

    def record(self, entry: bytes) -> None:
        assert self._run
        self._lease.confirm()
        self._work.record(self._run, entry)

    def staged(self) -> Location:
        raise UsageError(f"An upload to {self._shown} cannot be read before it is in place.")

    def commit(self, receipts: Receipts) -> None:
        run = self._run
        assert run
        self._lease.confirm()
        published = self._published(run)
        # Look again, since something may have been written there while this run was at work.
        leaving = self._files_to_replace(run.sizes, ours=published)
        if leaving and False in self._open_uploads(run, published):
            raise LostUploadError.of(self._shown)  # while the old checkpoint is still whole
        if run.replaced is None:
            self._work.save(msgspec.structs.replace(run, replaced=leaving))
            run.replaced = leaving
        try:
            self._swap(run, receipts, published, {*run.replaced, *leaving})
        except LostUploadError:
            # No run has this fingerprint, so the next one starts afresh.
            self._work.save(msgspec.structs.replace(run, fingerprint=""))
            raise
        self._finish()

    def _swap(self, run: Run, receipts: Receipts, published: set[str], old: set[str]) -> None:
        def parts(name: str) -> list[str]:
            return [receipt for _, receipt in sorted(receipts[name].items())]

        def publish(name: str) -> None:
            if name in run.uploads:
                self._client.complete(self._prefix + name, run.uploads[name], parts(name))
            else:
                self._client.put(self._prefix + name, b"")

        # What makes a checkpoint loadable leaves first and arrives last.
        *files, last = run.sizes
        if last in old:
            self._client.withdraw(self._prefix + last, run.uploads[last], parts(last))
        self._delete(old - run.sizes.keys())
        at_once(publish, [name for name in files if name not in published])
        self._lease.confirm()
        publish(last)

    def _finish(self) -> None:
        with suppress(StorageError):  # the output is whole, and the next run there tidies up
            self._work.clear()
        self._lease.release()

    def suspend(self) -> None:
        self._lease.release()

    def abandon(self) -> None:
        # A commit cannot bring back what it has replaced, so then the next run finishes it.
        if self._run and not self._run.replaced:
            with suppress(StorageError, BusyError):
                self._lease.confirm()
                self._discard(self._run)
        self._lease.release()
