"""Ranged reads, slab writes and the final commit. Knows nothing of tensors."""

import os
from pathlib import Path

from weightferry.errors import UsageError
from weightferry.storage.local import LocalPath
from weightferry.storage.location import Location

Address = str | os.PathLike[str]

__all__ = ["Address", "LocalPath", "Location", "locate"]


def locate(address: Address) -> Location:
    """The file or folder at a local path or at `hf://org/name[@revision]`."""
    text = os.fspath(address)
    if text.startswith("hf://"):
        from weightferry.storage.hub import open_repository

        return open_repository(text)
    if "://" in text:
        raise UsageError(f"Cannot read from {text}. Give a local path or hf://org/name.")
    location = LocalPath(Path(os.path.abspath(os.path.expanduser(text))))
    if not location.exists():
        raise UsageError(
            f"{text} does not exist. Check the path, or name a hub model as hf://org/name."
        )
    return location
