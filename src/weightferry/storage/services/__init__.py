"""What differs between S3, Google Cloud Storage and Azure: credentials, and uploads in parts.

obstore makes every other request. It has no call to send one part of an upload, which is what lets
parts come in any order, from many machines, and from runs before and after a restart.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from weightferry.errors import UsageError

if TYPE_CHECKING:
    from obstore.store import ObjectStore

_MODULES = {"s3": "s3", "gs": "gcs", "az": "azure"}


class Service(ABC):
    """One bucket. Any thread may use it."""

    store: "ObjectStore"
    credentials: str  # the way out, when access is denied
    most_parts = 10_000

    @abstractmethod
    def start(self, key: str) -> str:
        """Begin an upload, which stays out of sight until it is completed."""

    @abstractmethod
    def send(self, key: str, upload: str, number: int, data: memoryview) -> str:
        """Send a part, numbered from 1, and return its receipt."""

    @abstractmethod
    def complete(self, key: str, upload: str, receipts: Sequence[str]) -> None: ...

    @abstractmethod
    def abort(self, key: str, upload: str) -> None: ...

    @abstractmethod
    def unfinished(self, prefix: str) -> list[tuple[str, str]] | None:
        """The key and id of each open upload, where the service will tell."""


@cache
def connect(address: str) -> Service:
    """For `scheme://bucket`, once in each process."""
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
