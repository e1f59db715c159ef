"""Byte sizes, as people type and read them."""

import re

from weightferry.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
BLOCK = 4 * KIB  # of a file system

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?")


def parse_size(size: int | str, option: str) -> int:
    """Bytes in `5GB` (decimal, as on the Hugging Face hub), `512MiB` (binary) or a plain count."""
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        if count := int(float(number) * (1024 if binary else 1000) ** power):
            return count
    raise UsageError(f"{option} {size} is not a size. Write it like 5GB or 512MiB.")


def format_size(count: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
