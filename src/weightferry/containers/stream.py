"""A location as the file object that libraries want."""

import io
from typing import Any

from weightferry.storage import Location


class Stream(io.RawIOBase):
    """Reads and seeks in a file on any storage."""

    def __init__(self, file: Location) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._file.size - self._position))
        self._file.read_into(self._position, memoryview(buffer)[:count])
        self._position += count
        return count

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position
