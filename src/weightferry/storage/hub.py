"""Sources on the Hugging Face hub, read in ranges. A file that the hub cache has is read there."""

import os
import posixpath
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from obstore.store import HTTPStore

from weightferry.errors import DamagedError, StorageError, UsageError
from weightferry.storage import hub_requests, network, remote
from weightferry.storage.local import LocalPath
from weightferry.storage.location import Location
from weightferry.storage.memo import Memo
from weightferry.storage.remote import Entry, Listing, RemotePath, Tree

_OPEN_FILES = 16  # each has connections of its own


class _Link(NamedTuple):
    """Where the bytes of a file are. For a large file, it is signed and expires."""

    url: str
    size: int


def open_repository(address: str) -> Location:
    name, _, revision = address.removeprefix("hf://").strip("/").partition("@")
    if not name or name.count("/") > 1:
        raise UsageError(f"{address} is not a hub model. Write hf://org/name[@revision].")
    try:
        info = hub_requests.model_info(name, revision or None, address)
    except StorageError as unreachable:
        try:  # offline, a cached copy serves, as it does for transformers
            config = hub.hf_hub_download(
                name, "config.json", revision=revision or None, local_files_only=True
            )
        except (OSError, ValueError):
            raise unreachable from None
        return LocalPath(Path(config).parent)
    sizes = {sibling.rfilename: sibling.size for sibling in info.siblings or ()}
    return RemotePath(_Repository(name, info.sha or revision or "main", sizes))


class _Repository(Tree):
    """At one commit, so that a push cannot change it halfway."""

    def __init__(self, name: str, commit: str, sizes: dict[str, int | None]) -> None:
        super().__init__(f"hf://{name}")
        self._name, self._commit = name, commit
        # The hub limits requests and the server behind a link does not, so every link is kept.
        self._links = Memo[_Link](sys.maxsize)
        self._stores = Memo[HTTPStore](_OPEN_FILES)
        self._cached = Memo[LocalPath | None](sys.maxsize)
        self._folders: dict[str, dict[str, Entry | None]] = defaultdict(dict)
        for path, size in sizes.items():
            entry: Entry | None = Entry(-1 if size is None else size, commit)
            while path.strip("/"):
                path, last = posixpath.split(path)
                self._folders[path][last], entry = entry, None

    def listing(self, folder: str) -> Listing:
        return self._folders.get(folder, {})

    def entry(self, path: str) -> Entry | None:
        if (entry := super().entry(path)) and entry.size < 0:  # a mirror may list no sizes
            folder, name = posixpath.split(path)
            entry = self._folders[folder][name] = entry._replace(size=self._link(path).size)
        return entry

    def fetch(self, path: str, entry: Entry, offset: int, buffer: memoryview) -> None:
        if cached := self._cached.get(path, lambda: self._find_in_cache(path)):
            cached.read_into(offset, buffer)
            size = cached.size
        else:
            link = self._link(path)
            try:
                size = self._download(path, link, offset, buffer)
            except network.DeniedError:  # the link has expired
                link = self._links.replace(path, link, lambda: self._resolve(path))
                size = self._download(path, link, offset, buffer)
        if size != entry.size:
            raise DamagedError(
                f"{self.address}/{path}", "its size is not the one that the hub lists", "Run again."
            )

    def _find_in_cache(self, path: str) -> LocalPath | None:
        cached = hub.try_to_load_from_cache(self._name, path, revision=self._commit)
        if not isinstance(cached, str):
            return None
        self.local_copies.add(os.path.abspath(cached))
        return LocalPath(Path(cached))

    def _link(self, path: str) -> _Link:
        return self._links.get(path, lambda: self._resolve(path))

    def _resolve(self, path: str) -> _Link:
        found = hub_requests.file_metadata(self._name, self._commit, path)
        return _Link(found.location, found.size or 0)

    def _download(self, path: str, link: _Link, offset: int, buffer: memoryview) -> int:
        """Returns the size of the whole file."""

        def download() -> int:
            with network.requesting("read", f"{self.address}/{path}", hub_requests.LOG_IN):
                store = self._stores.get(link.url, lambda: _open(link.url))
                return remote.download(store, "", offset, buffer).size

        return hub_requests.waiting_out_rate_limit(download)


def _open(url: str) -> HTTPStore:
    at_hub = urlsplit(url)[:2] == urlsplit(hub.constants.ENDPOINT)[:2]
    headers = build_hf_headers() if at_hub else {}  # they hold the token
    return HTTPStore(
        url,
        client_options=network.client_options(url) | {"default_headers": headers},
        retry_config=network.RETRY,
    )
