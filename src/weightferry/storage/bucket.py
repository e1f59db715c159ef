"""Sources in a bucket."""

import sys

from weightferry.storage import remote, services
from weightferry.storage.bucket_client import connect
from weightferry.storage.location import changed, missing
from weightferry.storage.memo import Memo
from weightferry.storage.remote import Entry, Listing, RemotePath, Tree


def open_location(address: str) -> RemotePath:
    bucket, key = services.split(address)
    return RemotePath(_Bucket(bucket, key), key)


class _Bucket(Tree):
    """The objects of one bucket.

    Each folder under `root` is listed once. The folders above it may be huge or forbidden, so
    their objects are looked up one by one.
    """

    def __init__(self, address: str, root: str) -> None:
        super().__init__(address)
        self._below = f"{root}/".lstrip("/")
        self._listings = Memo[Listing](sys.maxsize)

    def listing(self, folder: str) -> Listing:
        return self._listings.get(folder, lambda: self._list(folder))

    def _list(self, folder: str) -> Listing:
        found = connect(self.address).list_folder(folder)
        entries = {meta["path"]: remote.entry_of(meta) for meta in found["objects"]}
        paths = entries | dict.fromkeys(found["common_prefixes"])
        paths.pop(folder, None)  # the empty object with which a console marks a folder
        return {path.rpartition("/")[2]: entry for path, entry in paths.items()}

    def entry(self, path: str) -> Entry | None:
        if path.startswith(self._below):
            return super().entry(path)
        if self.is_dir(path):
            return None
        meta = connect(self.address).head(path)
        return remote.entry_of(meta) if meta else None

    def is_dir(self, path: str) -> bool:
        return super().is_dir(path) if path.startswith(self._below) else bool(self.listing(path))

    def fetch(self, path: str, entry: Entry, offset: int, buffer: memoryview) -> None:
        address = f"{self.address}/{path}"
        if not (found := connect(self.address).read_into(path, offset, buffer)):
            raise missing(address)
        if found != entry:
            raise changed(address)
