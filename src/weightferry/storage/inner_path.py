"""A path within something that is not the local file system: an archive, a bucket, a repository."""

import posixpath
from typing import Generic, Protocol, Self, TypeVar

from weightferry.storage.location import Location


class _Addressed(Protocol):
    address: str


Root = TypeVar("Root", bound=_Addressed)


class InnerPath(Location, Generic[Root]):
    """A location that is a root, such as an archive or a bucket, and a path within that root."""

    def __init__(self, root: Root, path: str = "") -> None:
        self._root = root
        self._path = path

    def __str__(self) -> str:
        return f"{self._root.address}/{self._path}".rstrip("/")

    def __truediv__(self, name: str) -> Self:
        return type(self)(self._root, posixpath.join(self._path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(str(self))

    @property
    def parent(self) -> Self:
        return type(self)(self._root, posixpath.dirname(self._path))
