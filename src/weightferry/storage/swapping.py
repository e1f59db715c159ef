"""Works out the renames that put new files into a folder which also holds files that stay."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

from weightferry.errors import UsageError


def in_the_way(root: Path, new: Iterable[str], old: Collection[str]) -> Iterator[str]:
    """The files under `root` that have the name of a new one.

    Refuses a folder where a new file goes, and anything else where a new folder goes, unless it
    is among the `old` files, which leave first.
    """
    for name in new:
        for entry in _way_to(name):
            path = root / entry
            if entry in old or not os.path.lexists(path):
                break
            if _is_folder(path) == (entry == name):
                needed = "file" if entry == name else "folder"
                raise UsageError(
                    f"The output needs a {needed} at {path}, and what is there is no part of a "
                    "checkpoint. Move it away, or name another destination."
                )
        else:
            yield name


def entries_to_rename(
    root: Path, old: Collection[str], new: Iterable[str]
) -> tuple[list[str], list[str]]:
    """What to rename out of `root` and then into it, in the order of the files given.

    A folder moves whole where it can, so that the swap makes and removes no folders.
    """
    leaving = set(old)
    folders = {entry for name in old for entry in _way_to(name)[:-1]}
    for folder in sorted(folders, reverse=True):  # the inner ones first
        if all(f"{folder}/{name}" in leaving for name in os.listdir(root / folder)):
            leaving.add(folder)

    def is_free(entry: str) -> bool:
        return entry in leaving or not os.path.lexists(root / entry)

    outgoing = (next(entry for entry in _way_to(name) if entry in leaving) for name in old)
    incoming = (next(filter(is_free, _way_to(name)), name) for name in new)
    return list(dict.fromkeys(outgoing)), list(dict.fromkeys(incoming))


def _way_to(name: str) -> list[str]:
    """For a/b/c, the entries a, a/b and a/b/c."""
    parts = PurePosixPath(name).parts
    return ["/".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
