"""Filled slabs that wait for the storage, so that filling goes on while a drive is busy.

Many drives take no writes while they flush, and then take them faster than a cast or a transpose
can supply. With a backlog, the cores work during the flush and the drive is fed after it.
"""

import threading
from collections import deque
from collections.abc import Callable

from weightferry.storage.memory import allocate
from weightferry.tensors.dtypes import Bits


class Backlog:
    """A queue of filled slabs that have yet to be written, and the spare buffers for new ones.

    It has no threads of its own. Some threads that call `add` stay to write, and the others return
    to fill more slabs.
    """

    def __init__(self, room: int, writers: int) -> None:
        """Up to `writers` threads write. Others join them only if over `room` slabs wait."""
        self._room, self._writers = room, writers
        self._lock = threading.Lock()
        self._waiting: deque[tuple[Bits, Callable[[], None]]] = deque()
        self._writing = 0
        self._spare: list[Bits] = []

    def buffer(self, size: int) -> Bits:
        """At least `size` bytes. The one written last is reused first, so few are ever touched."""
        with self._lock:
            spare = self._spare.pop() if self._spare else None
        return spare if spare is not None and len(spare) >= size else allocate(size)

    def add(self, buffer: Bits, write: Callable[[], None]) -> None:
        """Queue a slab. Once all calls have returned, every `write` has been made."""
        with self._lock:
            self._waiting.append((buffer, write))
            self._writing += 1
        while True:
            with self._lock:
                room = self._room if self._writing > self._writers else 0
                if len(self._waiting) <= room:
                    self._writing -= 1
                    return
                buffer, write = self._waiting.popleft()
            write()
            with self._lock:
                self._spare.append(buffer)
