"""A destination in a bucket. Every file is an open upload, and so out of sight, until the commit.

DST/.weightferry-partial/
    lock
    run                 the uploads, and once the commit has begun, what it replaces
    journal/TOKEN/...   one object for each entry
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import islice

import msgspec
import obstore

from weightferry.errors import StorageError, UsageError
from weightferry.storage import network, services
from weightferry.storage.bucket import open_location
from weightferry.storage.lease import Lease
from weightferry.storage.location import Location
from weightferry.storage.overlap import at_once
from weightferry.storage.target import (
    WORK,
    BusyError,
    OccupiedError,
    Receipts,
    Target,
    Writer,
    would_remove_source,
)
from weightferry.units import GIB, MIB, format_size, round_up

_LEAST_PART = 8 * MIB  # the services allow 5
_MOST_OBJECT = 5 * 1024 * GIB
_UPLOADS_LAST_SECONDS = 6 * 24 * 3600  # on Azure, and by the usual lifecycle rule, a day more


class _Run(msgspec.Struct):
    fingerprint: str
    token: str
    started: float
    uploads: dict[str, str]  # by file name, in the order of the plan; empty where there is none
    replaced: dict[str, str] | None = None  # the version of each object when the commit began


@dataclass(frozen=True)
class _BucketWriter(Writer):
    bucket: str
    prefix: str
    uploads: dict[str, str]
    part_sizes: dict[str, int]

    def write(self, name: str, offset: int, slab: memoryview) -> str:
        key, number = self.prefix + name, offset // self.part_sizes[name] + 1
        return services.connect(self.bucket).send(key, self.uploads[name], number, slab)

    def flush(self, name: str) -> None:
        """A part is durable once it has a receipt."""


class BucketTarget(Target):
    remote = True

    def __init__(self, address: str, *, overwrite: bool, sources: Iterable[str]) -> None:
        self._bucket, key = services.split(address)
        self._prefix = f"{key}/".lstrip("/")
        self._shown = f"{self._bucket}/{key}".rstrip("/")
        self._work = f"{self._prefix}{WORK}/"
        self._overwrite = overwrite
        self._service = services.connect(self._bucket)
        self._store = self._service.store
        self._lease = Lease(self._store, f"{self._work}lock", self._shown)
        self._run: _Run | None = None
        self._resumed = False
        self._sizes: dict[str, int] = {}
        for source in sources:
            if source.startswith(f"{self._shown}/"):
                raise would_remove_source(self._shown, source)
        place = open_location(address)
        if place.is_file():
            raise UsageError(f"{self._shown} is a file. Name a folder as the destination.")
        # With work there, `begin` decides, once it has tidied up.
        if not overwrite and (names := place.names()) and WORK not in names:
            raise OccupiedError.of(self._shown, names)

    def _requesting(self) -> AbstractContextManager[None]:
        return network.requesting("write", self._shown, self._service.credentials)

    def slab_size(self, file_size: int) -> int:
        if file_size > _MOST_OBJECT:
            raise UsageError(
                f"A file of {format_size(file_size)} is past the 5 TiB that a bucket allows. "
                "Choose a layout with more files."
            )
        return max(_LEAST_PART, round_up(-(-file_size // self._service.most_parts), MIB))

    def free_space(self) -> None:
        return None

    def begin(self, sizes: dict[str, int], fingerprint: str) -> Writer | None:
        self._sizes = sizes
        with self._requesting():
            self._lease.acquire()
            run = self._earlier_run()
            if run and list(run.uploads)[-1] in self._published(run):
                self._clear_work()
                if run.fingerprint == fingerprint:
                    self._lease.release()
                    return None
                run = None
            ours = self._published(run) if run else set()
            if not self._overwrite and (theirs := self._content().keys() - ours):
                raise OccupiedError.of(self._shown, sorted(theirs))
            if run and not (run.fingerprint == fingerprint and self._is_intact(run, ours)):
                self._discard(run)
                run = None
            self._resumed = run is not None
            self._run = run or self._start(fingerprint)
        part_sizes = {name: self.slab_size(size) for name, size in sizes.items()}
        return _BucketWriter(self._bucket, self._prefix, self._run.uploads, part_sizes)

    def _earlier_run(self) -> _Run | None:
        try:
            text = obstore.get(self._store, f"{self._work}run").bytes()
            return msgspec.json.decode(bytes(text), type=_Run)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def _start(self, fingerprint: str) -> _Run:
        # Saved first with the names alone, by which uploads are found should we be killed here.
        uploads = dict.fromkeys(self._sizes, "")
        run = self._run = _Run(fingerprint, os.urandom(8).hex(), time.time(), uploads)
        self._save(run)

        def start(name: str) -> None:
            uploads[name] = self._service.start(self._prefix + name)

        at_once(start, [name for name, size in self._sizes.items() if size])
        self._save(run)
        return run

    def _save(self, run: _Run) -> None:
        obstore.put(self._store, f"{self._work}run", msgspec.json.encode(run), use_multipart=False)

    def _is_intact(self, run: _Run, published: set[str]) -> bool:
        needed = [name for name, size in self._sizes.items() if size and name not in published]
        if (unfinished := self._service.unfinished(self._prefix)) is None:
            fresh = time.time() - run.started < _UPLOADS_LAST_SECONDS
            return fresh and all(run.uploads[name] for name in needed)
        return {run.uploads[name] for name in needed} <= {upload for _, upload in unfinished}

    def _list(self, prefix: str) -> dict[str, str]:
        """The version of every object under `prefix`. Equal bytes written again get a new one."""
        listed = obstore.list(self._store, prefix or None).collect()
        return {
            meta["path"].removeprefix(prefix): f"{meta['e_tag']} {meta['last_modified']}"
            for meta in listed
            if meta["path"].startswith(prefix)
        }

    def _content(self) -> dict[str, str]:
        found = self._list(self._prefix).items()
        return {name: version for name, version in found if name.partition("/")[0] != WORK}

    def _published(self, run: _Run) -> set[str]:
        """The files that this run's commit has put in place."""
        if (replaced := run.replaced) is None:
            return set()
        found = self._content().items()
        return {name for name, now in found if name in run.uploads and now != replaced.get(name)}

    def _delete(self, prefix: str, names: Iterable[str]) -> None:
        def delete(name: str) -> None:
            with suppress(FileNotFoundError):
                obstore.delete(self._store, prefix + name)

        at_once(delete, names)

    def _clear_work(self) -> None:
        self._delete(self._work, self._list(self._work).keys() - {"run", "lock"})
        self._delete(self._work, ["run"])

    def _discard(self, run: _Run) -> None:
        keys = {self._prefix + name: upload for name, upload in run.uploads.items()}
        found = [pair for pair in self._service.unfinished(self._prefix) or () if pair[0] in keys]
        uploads = {pair for pair in (*keys.items(), *found) if pair[1]}
        at_once(lambda pair: self._service.abort(*pair), uploads)
        self._delete(self._prefix, self._published(run))
        self._clear_work()

    def history(self) -> Iterator[bytes]:
        assert self._run
        if not self._resumed:
            return
        folder = f"{self._work}journal/{self._run.token}/"
        with self._requesting():
            names = iter(sorted(self._list(folder)))
            while keys := [folder + name for name in islice(names, 64)]:
                yield from at_once(lambda key: bytes(obstore.get(self._store, key).bytes()), keys)

    def record(self, entry: bytes) -> None:
        assert self._run
        key = f"{self._work}journal/{self._run.token}/{time.time_ns()}"
        with self._requesting():
            self._lease.confirm()
            obstore.put(self._store, key, entry, use_multipart=False)

    def staged(self) -> Location:
        raise UsageError(f"An upload to {self._shown} cannot be read before it is in place.")

    def commit(self, receipts: Receipts) -> None:
        run = self._run
        assert run

        def publish(name: str) -> None:
            if name in published:
                return
            if parts := [receipt for _, receipt in sorted(receipts.get(name, {}).items())]:
                self._service.complete(self._prefix + name, run.uploads[name], parts)
            else:
                obstore.put(self._store, self._prefix + name, b"")

        *files, last = self._sizes
        with self._requesting():
            self._lease.confirm()
            published = self._published(run)
            if run.replaced is None:
                if (old := self._content()) and not self._overwrite:  # written since we began
                    raise OccupiedError.of(self._shown, old)
                self._save(msgspec.structs.replace(run, replaced=old))
                run.replaced = old
            # What makes a checkpoint loadable leaves first and arrives last.
            self._delete(self._prefix, run.replaced.keys() & {last})
            self._delete(self._prefix, run.replaced.keys() - self._sizes.keys())
            at_once(publish, files)
            self._lease.confirm()
            publish(last)
            self._clear_work()
        self._lease.release()

    def suspend(self) -> None:
        self._lease.release()

    def abandon(self) -> None:
        # A commit cannot bring back what it has replaced, so then the next run finishes it.
        if self._run and not self._run.replaced:
            with suppress(StorageError, BusyError), self._requesting():
                self._lease.confirm()
                self._discard(self._run)
        self._lease.release()
