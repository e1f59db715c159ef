"""Sources that are read over HTTP, where one more request takes as long as one more megabyte."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import obstore

from weightferry.storage.inner_path import InnerPath
from weightferry.storage.location import missing
from weightferry.storage.memo import Memo
from weightferry.storage.overlap import at_once
from weightferry.units import KIB, MIB

if TYPE_CHECKING:
    from obstore.store import ObjectStore

# Small reads fetch whole blocks, which neighbouring headers and small tensors then share.
_BLOCK = 128 * KIB
_BLOCKS_KEPT = 48
_MOST_IN_ONE_REQUEST = 8 * MIB


class Entry(NamedTuple):
    """What a listing says of one file."""

    size: int
    version: str  # an ETag or a commit


Listing = Mapping[str, Entry | None]  # None for a folder


class Tree(ABC):
    """The files under one address, as they were when first looked at."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.used: dict[str, Entry] = {}
        self.local_copies: set[str] = set()  # cached files that were read in place of remote ones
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


class RemotePath(InnerPath[Tree]):
    """A file or folder that is read by ranged requests."""

    remote = True
    read_cost = MIB

    @property
    def size(self) -> int:
        return self._entry.size

    @cached_property
    def _entry(self) -> Entry:
        if not (entry := self._root.entry(self._path)):
            raise missing(self)
        return self._root.used.setdefault(str(self), entry)

    def stamps(self) -> Mapping[str, object]:
        return dict.fromkeys(self._root.local_copies) | self._root.used

    def is_file(self) -> bool:
        return self._root.entry(self._path) is not None

    def is_dir(self) -> bool:
        return self._root.is_dir(self._path)

    def names(self) -> list[str]:
        return sorted(self._root.listing(self._path))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset, len(buffer))
        if len(buffer) > _MOST_IN_ONE_REQUEST:
            starts = range(0, len(buffer), _MOST_IN_ONE_REQUEST)
            self.read_scattered((offset + at, buffer[at:][:_MOST_IN_ONE_REQUEST]) for at in starts)
        elif len(buffer) > _BLOCK:
            self._root.fetch(self._path, self._entry, offset, buffer)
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
            self._root.fetch(self._path, self._entry, number * _BLOCK, memoryview(block))
            return block

        return self._root.blocks.get((self._path, number), fetch)


def download(store: "ObjectStore", key: str, offset: int, buffer: memoryview) -> Entry:
    """Fill `buffer` with one request, which obstore retries.

    Returns the size and version of the object that answered. The size is -1 if the answer was
    short, so that the caller finds it different from the one listed.
    """
    response = obstore.get(store, key, options={"range": (offset, offset + len(buffer))})
    found = entry_of(response.meta)
    for chunk in response.stream(min_chunk_size=MIB // 2):
        buffer[: len(chunk)] = chunk
        buffer = buffer[len(chunk) :]
    return found._replace(size=-1) if buffer else found


def entry_of(meta: "obstore.ObjectMeta") -> Entry:
    return Entry(meta["size"], (meta["e_tag"] or "").strip('"'))
