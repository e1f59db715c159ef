"""Ranged reads, slab writes and the final commit. Knows nothing of tensors."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TypeGuard

from weightferry.errors import UsageError
from weightferry.storage.local import LocalPath, absolute_path
from weightferry.storage.location import Location, read_each
from weightferry.storage.target import OldFiles, Target, no_old_files

Address = str | os.PathLike[str]

__all__ = [
    "Address",
    "LocalPath",
    "Location",
    "destination_named",
    "is_address",
    "locate",
    "open_target",
    "read_each",
]

_BUCKETS = ("s3", "gs", "az")
_LIKE_A_HUB_NAME = re.compile(r"(?:https://huggingface\.co/)?(\w[\w.-]*/[\w.-]+)/?")


def is_address(value: object) -> TypeGuard[Address]:
    return isinstance(value, str | os.PathLike)


def locate(address: Address) -> Location:
    """The file or folder at a local path, in a bucket, or at `hf://org/name[@revision]`."""
    scheme, text = _split(address)
    location: Location
    if scheme == "hf":
        from weightferry.storage.hub import open_repository

        return open_repository(text)
    if scheme in _BUCKETS:
        from weightferry.storage.bucket import open_location

        location = open_location(text)
    elif scheme:
        raise UsageError(
            f"Cannot read from {text}. Give a local path, hf://org/name, or an address that "
            f"starts with s3://, gs:// or az://.{_hub_hint(text)}"
        )
    else:
        location = LocalPath(absolute_path(text))
    if not location.exists():
        raise UsageError(f"{text} does not exist. Check the path.{_hub_hint(text)}")
    return location


def _hub_hint(text: str) -> str:
    match = _LIKE_A_HUB_NAME.fullmatch(text)
    return f" For the hub model, write hf://{match[1]}" if match else ""


def destination_named(address: Address) -> str:
    """The address as messages show it, if it can be written to."""
    scheme, text = _split(address)
    if scheme in _BUCKETS:
        return text.rstrip("/") if text.partition("://")[2].strip("/") else text
    if scheme or not text:
        raise UsageError(
            f"Cannot write to {text!r}. Name a local folder, or an address that starts with "
            "s3://, gs:// or az://."
        )
    return str(Path(os.path.expanduser(text)))


def open_target(
    destination: str, *, overwrite: bool, sources: Iterable[str], old_files: OldFiles = no_old_files
) -> Target:
    """`sources` are the addresses of files that may not be replaced."""
    if _split(destination)[0]:
        from weightferry.storage.bucket_target import BucketTarget

        return BucketTarget(destination, overwrite=overwrite, sources=sources, old_files=old_files)
    from weightferry.storage.folder import FolderTarget

    local = [Path(source) for source in sources if os.path.isabs(source)]
    return FolderTarget(Path(destination), overwrite=overwrite, sources=local, old_files=old_files)


def _split(address: Address) -> tuple[str, str]:
    """The scheme, if any, and the address with that in lower case."""
    text = os.fspath(address)
    scheme, found, rest = text.partition("://")
    return (scheme.lower(), f"{scheme.lower()}://{rest}") if found else ("", text)
