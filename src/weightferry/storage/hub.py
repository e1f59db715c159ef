"""Sources on the Hugging Face hub, read in ranges. A file that the hub cache has is read there."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from obstore import exceptions
from obstore.store import HTTPStore

from weightferry.errors import DamagedError, StorageError, UsageError
from weightferry.storage import network, remote
from weightferry.storage.local import LocalPath
from weightferry.storage.location import Location
from weightferry.storage.memo import Memo
from weightferry.storage.remote import Entry, Listing, RemotePath, Tree
from weightferry.storage.target import OutageError, first_line

_LOG_IN = "A gated model needs `hf auth login`."


def open_repository(address: str) -> Location:
    name, _, revision = address.removeprefix("hf://").strip("/").partition("@")
    if not name or name.count("/") > 1:
        raise UsageError(f"{address} is not a hub model. Write hf://org/name[@revision].")
    try:
        with _asking(address):
            info = hub.model_info(name, revision=revision or None, files_metadata=True)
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
        self._stores = Memo[HTTPStore | LocalPath](8)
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
            entry = self._folders[folder][name] = entry._replace(size=self._resolve(path)[1])
        return entry

    def fetch(self, path: str, entry: Entry, offset: int, buffer: memoryview) -> None:
        address = f"{self.address}/{path}"
        with network.requesting("read", address, _LOG_IN):
            try:
                size = self._read(path, offset, buffer)
            except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
                self._stores.forget(path)  # its signed link has expired
                size = self._read(path, offset, buffer)
        if size != entry.size:
            raise DamagedError(address, "its size is not the one that the hub lists", "Run again.")

    def _read(self, path: str, offset: int, buffer: memoryview) -> int:
        store = self._stores.get(path, lambda: self._open(path))
        if isinstance(store, HTTPStore):
            return remote.download(store, "", offset, buffer).size
        store.read_into(offset, buffer)
        return store.size

    def _open(self, path: str) -> HTTPStore | LocalPath:
        cached = hub.try_to_load_from_cache(self._name, path, revision=self._commit)
        if isinstance(cached, str):
            self.local_copies.add(os.path.abspath(cached))
            return LocalPath(Path(cached))
        # Asked once for each file: the hub limits requests, and the link that it gives does not.
        link, _ = self._resolve(path)
        at_hub = urlsplit(link)[:2] == urlsplit(hub.constants.ENDPOINT)[:2]
        headers = build_hf_headers() if at_hub else {}  # they hold the token
        return HTTPStore(
            link,
            client_options=network.client_options(link) | {"default_headers": headers},
            retry_config=network.RETRY,
        )

    def _resolve(self, path: str) -> tuple[str, int]:
        with _asking(f"{self.address}/{path}"):
            found = hub.get_hf_file_metadata(
                hub.hf_hub_url(self._name, path, revision=self._commit)
            )
        return found.location, found.size or 0


@contextmanager
def _asking(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class across its releases
        status = getattr(getattr(error, "response", None), "status_code", None)
        kind = OutageError if network.is_outage(status) else StorageError
        raise kind(
            f"Cannot fetch {address}: {first_line(error)}\n"
            f"Check the name, the revision and the network. {_LOG_IN}"
        ) from error
