"""A lock in a bucket: an object that its holder keeps rewriting, with conditional writes."""

import os
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from weightferry.errors import StorageError
from weightferry.storage.bucket_client import BucketClient
from weightferry.storage.network import DeniedError
from weightferry.storage.target import BusyError

if TYPE_CHECKING:
    from obstore import PutMode, UpdateVersion

RENEWAL_SECONDS = 2.0  # Google allows one write a second to an object
_MISSED_RENEWALS = 4
_RELEASED = b"released"  # the content of a lock whose holder had no right to delete it


class Lease:
    """Keeps other runs out of a destination.

    A holder that stops renewing it loses it, and finds that out when it next calls `confirm`.
    """

    def __init__(self, client: BucketClient, key: str, destination: str) -> None:
        self._client, self._key, self._destination = client, key, destination
        self._token = os.urandom(16).hex().encode()
        self._version: UpdateVersion = {}
        self._lock = threading.Lock()
        self._released = threading.Event()
        self.held = False

    def acquire(self) -> None:
        found = self._read()
        for _ in range(_MISSED_RENEWALS):
            if not _is_held(found):
                break
            time.sleep(RENEWAL_SECONDS)
            before, found = found, self._read()
            if _is_held(found) and found != before:
                raise BusyError.of(self._destination)
        self._write(found[1] if found else "create")
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def confirm(self) -> None:
        with self._lock:
            found = self._read()
            self.held = self.held and found is not None and found[0].startswith(self._token)
        if not self.held:
            raise BusyError.of(self._destination)

    def release(self) -> None:
        self._released.set()
        with self._lock:
            if self.held:
                self.held = False
                with suppress(StorageError):  # then it lapses
                    try:
                        self._client.delete(self._key)
                    except DeniedError:
                        self._client.put_if(self._key, _RELEASED, self._version)

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with self._lock, suppress(BusyError, StorageError):
                if self.held:
                    self._write(self._version)

    def _read(self) -> "tuple[bytes, UpdateVersion] | None":
        return self._client.get(self._key)

    def _write(self, mode: "PutMode") -> None:
        if not (version := self._client.put_if(self._key, self._token + os.urandom(8), mode)):
            # It may have been our own write, sent again because its answer was lost.
            if not (found := self._read()) or not found[0].startswith(self._token):
                self.held = False
                raise BusyError.of(self._destination)
            version = found[1]
        self._version, self.held = version, True


def _is_held(lock: "tuple[bytes, UpdateVersion] | None") -> bool:
    return lock is not None and lock[0] != _RELEASED
