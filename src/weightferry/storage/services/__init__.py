"""What differs between S3, Google Cloud Storage and Azure: credentials, and writing.

obstore reads and lists. It has no call to send one part of an upload, which is what lets parts come
in any order, from many machines, and from runs before and after a restart. Nor can it send a
checksum to all three services. So each service's own library does the writing.
"""

import hashlib
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from weightferry.errors import UsageError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_MODULES = {"s3": "s3", "gs": "gcs", "az": "azure"}


class Service(ABC):
    """One bucket. Any thread may use it."""

    store: "ObjectStore"
    credentials: str  # the advice to give when access is denied
    most_parts = 10_000

    @abstractmethod
    def put(self, key: str, data: bytes, md5: str) -> None:
        """Write a small object. The service refuses data that does not have this `checksum`."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """An object that is not there is no error."""

    @abstractmethod
    def start(self, key: str) -> str:
        """Begin an upload, which stays out of sight until it is completed."""

    @abstractmethod
    def send(self, key: str, upload: str, number: int, data: memoryview, md5: str) -> str:
        """Send a part, numbered from 1, and return its receipt."""

    @abstractmethod
    def is_open(self, key: str, upload: str) -> bool:
        """Whether the service still has the parts of an upload."""

    def withdraw(self, key: str, upload: str, receipts: Sequence[str]) -> None:
        """Make the object at `key` unusable, and keep the upload that is to replace it."""
        self.delete(key)

    @abstractmethod
    def complete(self, key: str, upload: str, receipts: Sequence[str]) -> None: ...

    @abstractmethod
    def abort(self, key: str, upload: str) -> None:
        """Discard an upload. An empty `upload` stands for all that are open for this key."""


def checksum(data: bytes | memoryview) -> str:
    """The value of a Content-MD5 header: the one checksum that all three services verify."""
    return b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def log_in(address: str) -> Service:
    """Connect to `scheme://bucket`, with the credentials that the user has at this moment."""
    scheme, _, bucket = address.partition("://")
    try:
        module = import_module(f"{__name__}.{_MODULES[scheme]}")
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{scheme}:// needs the package {error.name}. Run: pip install 'weightferry[{scheme}]'"
        ) from error
    service: Service = module.connect(bucket)
    return service


def split(address: str) -> tuple[str, str]:
    """`scheme://bucket`, and the key with no slash at its ends."""
    scheme, _, rest = address.partition("://")
    bucket, *parts = rest.split("/")
    if not bucket or {".", ".."} & {*parts} or not rest.isprintable():
        raise UsageError(f"{address} is not a place in a bucket. Write {scheme}://BUCKET/FOLDER.")
    return f"{scheme}://{bucket}", "/".join(filter(None, parts))
