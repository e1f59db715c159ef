"""What a run keeps in a bucket, so that a later run can carry on.

DST/.weightferry-partial/
    lock
    run-N               the uploads, and once the commit has begun, what it replaces
    journal/TOKEN/...   one object for each entry

Only the lock is ever rewritten, because on Google that takes the right to delete.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import msgspec

from weightferry.storage.bucket_client import BucketClient
from weightferry.storage.network import DeniedError
from weightferry.storage.overlap import at_once


class Run(msgspec.Struct):
    """The saved state of one run to a bucket."""

    fingerprint: str
    token: str
    started: float
    sizes: dict[str, int]  # by file name, in the order of the plan
    uploads: dict[str, str]  # of each file that is not empty; "" until the service has given an id
    replaced: dict[str, str] | None = None  # the version of each file that the commit takes away


class WorkFolder:
    """The hidden prefix in which a run keeps its state and its journal."""

    def __init__(self, client: BucketClient, folder: str) -> None:
        self._client = client
        self._folder = folder
        self._states: list[str] = []  # the keys of the run's saved states, the latest last
        self.lock = f"{folder}/lock"
        self.probe = f"{folder}/probe"  # a key that no object has

    def load(self) -> Run | None:
        keys = [meta["path"] for meta in self._client.list_folder(self._folder)["objects"]]
        self._states = sorted(key for key in keys if key.startswith(f"{self._folder}/run"))
        if self._states and (found := self._client.get(self._states[-1])):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(found[0], type=Run)
        return None

    def save(self, run: Run | None) -> None:
        """Add a newer state. `load` must have been called first, with the lock held."""
        latest = self._states[-1].rpartition("-")[2] if self._states else ""
        key = f"{self._folder}/run-{int(latest) + 1 if latest.isdecimal() else 0:09d}"
        self._states.append(key)
        self._client.put(key, msgspec.json.encode(run))

    def record(self, run: Run, entry: bytes) -> None:
        self._client.put(f"{self._folder}/journal/{run.token}/{time.time_ns()}", entry)

    def history(self, run: Run) -> Iterator[bytes]:
        keys = iter(sorted(self._client.keys_under(f"{self._folder}/journal/{run.token}/")))
        while batch := list(islice(keys, 64)):
            yield from (found[0] for found in at_once(self._client.get, batch) if found)

    def clear(self) -> None:
        """Delete all but the lock. The latest state goes last, or an older one would be loaded."""
        keys = set(self._client.keys_under(f"{self._folder}/")) - {self.lock}
        try:
            at_once(self._client.delete, keys - set(self._states[-1:]))
            at_once(self._client.delete, self._states[-1:])
            self._states = []
        except DeniedError:  # the objects stay, under a last state which says that no run is open
            self.save(None)
