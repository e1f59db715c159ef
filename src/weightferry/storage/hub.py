"""Sources on the Hugging Face hub. A file is downloaded to the hub cache when first read."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import huggingface_hub as hub

from weightferry.errors import StorageError, UsageError
from weightferry.storage.local import LocalPath
from weightferry.storage.location import Location


@dataclass(frozen=True)
class _Repository:
    name: str
    commit: str
    files: frozenset[str]


def open_repository(address: str) -> Location:
    name, _, revision = address.removeprefix("hf://").strip("/").partition("@")
    if not name or name.count("/") > 1:
        raise UsageError(f"{address} is not a hub model. Write hf://org/name[@revision].")
    try:
        with _fetching(address):
            info = hub.model_info(name, revision=revision or None)
    except StorageError as unreachable:
        try:  # offline, a cached copy serves, as it does for transformers
            config = hub.hf_hub_download(
                name, "config.json", revision=revision or None, local_files_only=True
            )
        except (OSError, ValueError):
            raise unreachable from None
        return LocalPath(Path(config).parent)
    files = frozenset(sibling.rfilename for sibling in info.siblings or ())
    return HubPath(_Repository(name, info.sha or revision or "main", files), "")


class HubPath(Location):
    def __init__(self, repository: _Repository, path: str) -> None:
        self._repository = repository
        self._path = path

    def __str__(self) -> str:
        return f"hf://{self._repository.name}/{self._path}".rstrip("/")

    def __truediv__(self, name: str) -> Self:
        return type(self)(self._repository, posixpath.join(self._path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def parent(self) -> Self:
        return type(self)(self._repository, posixpath.dirname(self._path))

    @property
    def size(self) -> int:
        return self._cached.size

    def is_file(self) -> bool:
        return self._path in self._repository.files

    def is_dir(self) -> bool:
        return bool(self.names())

    def names(self) -> list[str]:
        prefix = f"{self._path}/".lstrip("/")
        below = (file for file in self._repository.files if file.startswith(prefix))
        return sorted({file.removeprefix(prefix).partition("/")[0] for file in below})

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._cached.read_into(offset, buffer)

    @cached_property
    def _cached(self) -> LocalPath:
        repository = self._repository
        with _fetching(str(self)):
            path = hub.hf_hub_download(repository.name, self._path, revision=repository.commit)
        return LocalPath(Path(path))


@contextmanager
def _fetching(address: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors share no base class across its releases
        reason = next(filter(None, str(error).splitlines()), type(error).__name__)
        raise StorageError(
            f"Cannot fetch {address}: {reason}\n"
            "Check the name, the revision and the network. A gated model needs `hf auth login`."
        ) from error
