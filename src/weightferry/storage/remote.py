"""Sources behind HTTP, where a request costs as much time as a megabyte."""

import posixpath
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

import obstore
from obstore import exceptions

from weightferry.errors import DamagedError, StorageError
from weightferry.storage.location import Location, at_once
from weightferry.storage.target import OutageError, first_line
from weightferry.units import KIB, MIB

if TYPE_CHECKING:
    from obstore.store import ClientConfig, ObjectStore, RetryConfig

# A slow link may take minutes over a request. Only silence is a failure.
CLIENT: "ClientConfig" = {"timeout": "1h", "read_timeout": "60s", "connect_timeout": "10s"}
RETRY: "RetryConfig" = {"max_retries": 8, "retry_timeout": timedelta(minutes=3)}

# Small reads fetch whole blocks, which neighbouring headers and small tensors then share.
_BLOCK = 128 * KIB
_BLOCKS_KEPT = 48
_MOST_IN_ONE_REQUEST = 8 * MIB

Value = TypeVar("Value")


class Entry(NamedTuple):
    size: int
    version: str


Listing = Mapping[str, Entry | None]  # None for a folder


class Memo(Generic[Value]):
    """The latest results. Of the threads that ask for one at once, only the first computes it."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._results: dict[Hashable, Future[Value]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._most,)

    def get(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        with self._lock:
            known = self._results.pop(key, None)
            result = self._results[key] = known or Future()
            if len(self._results) > self._most:
                del self._results[next(iter(self._results))]
        if not known:
            try:
                result.set_result(compute())
            except BaseException as error:
                result.set_exception(error)
                self.forget(key)
        return result.result()

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._results.pop(key, None)


class Tree(ABC):
    """The files under one address, as they were when first looked at."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.used: dict[str, Entry] = {}
        self.blocks = Memo[bytearray](_BLOCKS_KEPT)

    @abstractmethod
    def listing(self, folder: str) -> Listing: ...

    @abstractmethod
    def fetch(self, path: str, entry: Entry, offset: int, buffer: memoryview) -> None: ...

    def entry(self, path: str) -> Entry | None:
        folder, name = posixpath.split(path)
        return self.listing(folder).get(name)

    def is_dir(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        return not path or self.listing(folder).get(name, True) is None


class RemotePath(Location):
    remote = True
    read_cost = MIB

    def __init__(self, tree: Tree, path: str) -> None:
        self._tree = tree
        self._path = path

    def __str__(self) -> str:
        return f"{self._tree.address}/{self._path}".rstrip("/")

    def __truediv__(self, name: str) -> Self:
        return type(self)(self._tree, posixpath.join(self._path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def parent(self) -> Self:
        return type(self)(self._tree, posixpath.dirname(self._path))

    @property
    def size(self) -> int:
        return self._entry.size

    @cached_property
    def _entry(self) -> Entry:
        if not (entry := self._tree.entry(self._path)):
            raise missing(self)
        return self._tree.used.setdefault(str(self), entry)

    def stamps(self) -> Mapping[str, object]:
        return self._tree.used

    def is_file(self) -> bool:
        return self._tree.entry(self._path) is not None

    def is_dir(self) -> bool:
        return self._tree.is_dir(self._path)

    def names(self) -> list[str]:
        return sorted(self._tree.listing(self._path))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset, len(buffer))
        if len(buffer) > _MOST_IN_ONE_REQUEST:
            starts = range(0, len(buffer), _MOST_IN_ONE_REQUEST)
            self.read_scattered((offset + at, buffer[at:][:_MOST_IN_ONE_REQUEST]) for at in starts)
        elif len(buffer) > _BLOCK:
            self._tree.fetch(self._path, self._entry, offset, buffer)
        else:
            while buffer:
                number, skip = divmod(offset, _BLOCK)
                part = memoryview(self._block(number))[skip : skip + len(buffer)]
                buffer[: len(part)] = part
                offset, buffer = offset + len(part), buffer[len(part) :]

    def read_scattered(self, pieces: Iterable[tuple[int, memoryview]]) -> None:
        if len(pieces := list(pieces)) == 1:
            self.read_into(*pieces[0])
        else:
            at_once(lambda piece: self.read_into(*piece), pieces)

    def _block(self, number: int) -> bytearray:
        def fetch() -> bytearray:
            block = bytearray(min(_BLOCK, self.size - number * _BLOCK))
            self._tree.fetch(self._path, self._entry, number * _BLOCK, memoryview(block))
            return block

        return self._tree.blocks.get((self._path, number), fetch)


def missing(file: object) -> DamagedError:
    return DamagedError(file, "this file of the checkpoint is missing")


def download(store: "ObjectStore", key: str, offset: int, buffer: memoryview) -> Entry:
    """Fill `buffer` with one request, which the client retries, and say what it came from."""
    response = obstore.get(store, key, options={"range": (offset, offset + len(buffer))})
    found = entry_of(response.meta)
    for chunk in response.stream(min_chunk_size=MIB // 2):
        buffer[: len(chunk)] = chunk
        buffer = buffer[len(chunk) :]
    return found._replace(size=-1) if buffer else found


def entry_of(meta: "obstore.ObjectMeta") -> Entry:
    return Entry(meta["size"], (meta["e_tag"] or "").strip('"'))


@contextmanager
def requesting(action: str, address: object, credentials: str) -> Iterator[None]:
    """Turns the client's errors into ours. It has already retried what may pass."""
    try:
        yield
    except (exceptions.BaseError, FileNotFoundError) as error:
        text = re.sub(r"\?\S+", "", str(error))  # a query may hold a signature
        status = re.search(r"status code: (\d{3})[^:\n]*", text)
        reason = status[0] + "." if status else first_line(Exception(text))
        code = int(status[1]) if status else 404 if isinstance(error, FileNotFoundError) else None
        if isinstance(error, exceptions.InvalidPathError):
            code = 400
        raise failure(action, address, reason, code, credentials) from error


def failure(
    action: str, address: object, reason: str, status: int | None, credentials: str
) -> StorageError:
    problem = f"Cannot {action} {address}: {reason}"
    if status is None or status >= 500 or status in (408, 429):
        return OutageError(f"{problem} Check the network, then run the same command to carry on.")
    way_out = credentials if status in (401, 403) else "Check the address."
    return StorageError(f"{problem} {way_out}")
