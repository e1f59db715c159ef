"""Every request to a bucket. One that was garbled or refused is made again."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, TypeVar

import obstore
from obstore import exceptions

from weightferry.errors import StorageError
from weightferry.storage import network, remote, services
from weightferry.storage.services import Service, checksum

if TYPE_CHECKING:
    from obstore import ListResult, ObjectMeta, PutMode, PutResult, UpdateVersion

_GARBLED_RETRIES = 4

Result = TypeVar("Result")


class BucketClient:
    """Makes the requests to one bucket, from any thread.

    The libraries retry outages themselves, and renew credentials that have a known expiry.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self._service = services.log_in(address)
        self._logging_in = threading.Lock()
        self.most_parts = self._service.most_parts

    def _request(self, action: str, key: str, call: Callable[[Service], Result]) -> Result:
        service = self._service
        try:
            return self._until_intact(service, action, key, call)
        except network.DeniedError:
            # Another program may have put new credentials in the user's files since we read them.
            with self._logging_in:
                if self._service is service:
                    self._service = services.log_in(self._address)
            return self._until_intact(self._service, action, key, call)

    def _until_intact(
        self, service: Service, action: str, key: str, call: Callable[[Service], Result]
    ) -> Result:
        def attempt() -> Result:
            with network.requesting(action, f"{self._address}/{key}", service.credentials):
                return call(service)

        for _ in range(_GARBLED_RETRIES):
            with suppress(network.GarbledError):
                return attempt()
        return attempt()

    def _read(self, key: str, call: Callable[[Service], Result]) -> Result | None:
        """None if there is no such object."""

        def read(service: Service) -> Result | None:
            with suppress(FileNotFoundError):
                return call(service)
            return None

        return self._request("read", key, read)

    def list_folder(self, folder: str) -> "ListResult[Sequence[ObjectMeta]]":
        return self._request(
            "list", folder, lambda s: obstore.list_with_delimiter(s.store, folder or None)
        )

    def keys_under(self, prefix: str) -> list[str]:
        listed = self._request("list", prefix, lambda s: obstore.list(s.store, prefix).collect())
        return [meta["path"] for meta in listed if meta["path"].startswith(prefix)]

    def has_any_under(self, prefix: str) -> bool:
        """Whether a folder has an object. Some servers still list a folder that has none."""
        return self._request(
            "list", prefix, lambda s: any(obstore.list(s.store, prefix, chunk_size=1))
        )

    def head(self, key: str) -> "ObjectMeta | None":
        return self._read(key, lambda s: obstore.head(s.store, key))

    def read_into(self, key: str, offset: int, buffer: memoryview) -> remote.Entry | None:
        return self._read(key, lambda s: remote.download(s.store, key, offset, buffer))

    def get(self, key: str) -> "tuple[bytes, UpdateVersion] | None":
        def get(service: Service) -> "tuple[bytes, UpdateVersion]":
            response = obstore.get(service.store, key)
            version = _version_of(response.meta)
            return bytes(response.bytes()), version

        return self._read(key, get)

    def put(self, key: str, data: bytes) -> None:
        self._request("write", key, lambda s: s.put(key, data, checksum(data)))

    def put_if(self, key: str, data: bytes, mode: "PutMode") -> "UpdateVersion | None":
        """A conditional write. Returns None if its condition does not hold."""

        def put(service: Service) -> "UpdateVersion | None":
            unmet = exceptions.AlreadyExistsError, exceptions.PreconditionError, FileNotFoundError
            with suppress(*unmet):
                return _version_of(obstore.put(service.store, key, data, mode=mode))
            return None

        # A refusal causes no new login here, since the lock is rewritten every few seconds.
        return self._until_intact(self._service, "write", key, put)

    def require_right_to_write(self, key: str) -> None:
        """Raise if we may not write, and store nothing if we may.

        The probe has a wrong checksum, which a service notices only after it has checked rights.
        """

        def probe(service: Service) -> None:
            try:
                service.put(key, b"probe", checksum(b""))
            except StorageError as error:  # servers have various answers for a wrong checksum
                if isinstance(error, network.DeniedError) and error.status != 400:
                    raise
            else:
                with suppress(StorageError):
                    service.delete(key)  # this server verifies no checksums

        self._request("write", key, probe)

    def delete(self, key: str) -> None:
        self._request("delete", key, lambda s: s.delete(key))

    def start(self, key: str) -> str:
        return self._request("write", key, lambda s: s.start(key))

    def send(self, key: str, upload: str, number: int, data: memoryview) -> str:
        md5 = checksum(data)
        return self._request("write", key, lambda s: s.send(key, upload, number, data, md5))

    def is_open(self, key: str, upload: str) -> bool | None:
        """None if we may not ask, since listing parts is a right of its own."""
        with suppress(network.DeniedError):
            return self._request("write", key, lambda s: s.is_open(key, upload))
        return None

    def withdraw(self, key: str, upload: str, receipts: Sequence[str]) -> None:
        self._request("write", key, lambda s: s.withdraw(key, upload, receipts))

    def complete(self, key: str, upload: str, receipts: Sequence[str]) -> None:
        self._request("write", key, lambda s: s.complete(key, upload, receipts))

    def abort(self, key: str, upload: str) -> None:
        self._request("write", key, lambda s: s.abort(key, upload))


@cache
def connect(address: str) -> BucketClient:
    """The client for `scheme://bucket`, of which each process has one."""
    return BucketClient(address)


def _version_of(found: "ObjectMeta | PutResult") -> "UpdateVersion":
    version: UpdateVersion = {"e_tag": found["e_tag"]}
    if found["version"]:
        version["version"] = found["version"]
    return version
