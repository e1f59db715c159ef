"""A range of a file, which is where a container says that a tensor lies."""

from typing import NamedTuple

from weightferry.storage import Location


class Region(NamedTuple):
    """A range of a file that holds arrays, with its CRC-32 if the container recorded one."""

    file: Location
    offset: int
    size: int
    crc: int | None = None
