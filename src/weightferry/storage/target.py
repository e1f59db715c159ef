"""The one interface through which every output byte is written."""

from abc import ABC, abstractmethod


class Target(ABC):
    """A folder that is written out of sight, in slabs, and then appears whole.

    The order of calls is `begin`, any `write`s, a `finish` for each file, then `commit`;
    `abandon` may follow any of them.
    """

    @abstractmethod
    def slab_size(self, file_size: int) -> int:
        """The size of every slab of such a file but the last: a multiple of 4,096."""

    @abstractmethod
    def free_space(self) -> int | None:
        """Bytes that can still be written, where the storage has such a limit."""

    @abstractmethod
    def begin(self, sizes: dict[str, int]) -> None:
        """Reserve these files. The last one is what makes the checkpoint loadable."""

    @abstractmethod
    def write(self, name: str, offset: int, slab: memoryview) -> None:
        """Write one slab from page-aligned memory. Any thread may call this, in any order."""

    @abstractmethod
    def finish(self, name: str) -> None:
        """Make a fully written file durable. Any thread may call this."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def abandon(self) -> None:
        """Leave the destination as it was before `begin`."""
