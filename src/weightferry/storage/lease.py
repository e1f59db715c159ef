"""A lock in a bucket: an object that its holder keeps rewriting, with conditional writes."""

import os
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import obstore
from obstore import exceptions

from weightferry.storage.target import BusyError

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode, PutResult, UpdateVersion
    from obstore.store import ObjectStore

RENEWAL_SECONDS = 2.0  # Google allows one write a second to an object
_MISSED_RENEWALS = 4
_TAKEN = (exceptions.AlreadyExistsError, exceptions.PreconditionError, FileNotFoundError)


class Lease:
    """A holder that stays silent loses it, and learns so when it next calls `confirm`."""

    def __init__(self, store: "ObjectStore", key: str, destination: str) -> None:
        self._store, self._key, self._destination = store, key, destination
        self._token = os.urandom(16).hex().encode()
        self._version: UpdateVersion = {}
        self._lock = threading.Lock()
        self._released = threading.Event()
        self.held = False

    def acquire(self) -> None:
        if found := self._look():
            for _ in range(_MISSED_RENEWALS):
                time.sleep(RENEWAL_SECONDS)
                if not (now := self._look()):
                    found = None
                    break
                if now != found:
                    raise BusyError.of(self._destination)
        self._write(found[1] if found else "create")
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def confirm(self) -> None:
        with self._lock:
            found = self._look()
            self.held = self.held and found is not None and found[0].startswith(self._token)
        if not self.held:
            raise BusyError.of(self._destination)

    def release(self) -> None:
        self._released.set()
        with self._lock:
            if self.held:
                self.held = False
                with suppress(exceptions.BaseError, FileNotFoundError):  # then it lapses
                    obstore.delete(self._store, self._key)

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            with self._lock, suppress(BusyError, exceptions.BaseError):
                if self.held:
                    self._write(self._version)

    def _look(self) -> "tuple[bytes, UpdateVersion] | None":
        try:
            response = obstore.get(self._store, self._key)
        except FileNotFoundError:
            return None
        version = _version_of(response.meta)
        return bytes(response.bytes()), version

    def _write(self, mode: "PutMode") -> None:
        try:
            put = obstore.put(self._store, self._key, self._token + os.urandom(8), mode=mode)
            self._version = _version_of(put)
        except _TAKEN:
            # Perhaps by our own write, sent again because its answer was lost.
            if not (found := self._look()) or not found[0].startswith(self._token):
                self.held = False
                raise BusyError.of(self._destination) from None
            self._version = found[1]
        self.held = True


def _version_of(found: "ObjectMeta | PutResult") -> "UpdateVersion":
    version: UpdateVersion = {"e_tag": found["e_tag"]}
    if found["version"]:
        version["version"] = found["version"]
    return version
