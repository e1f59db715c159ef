"""One torch.save file for each rank. Each is unpickled only when it is first needed."""

import threading
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

from weightferry.containers import torch_file
from weightferry.containers.torch_file import TorchFile
from weightferry.errors import DamagedError, some
from weightferry.storage import Location, read_each

MOST_RANKS = 100_000

Kept = TypeVar("Kept")


def of_every_rank(
    folder: Location, name_of: Callable[[int], str], count: int, present: Collection[int]
) -> list[Location]:
    """The files in the order of their ranks. `present` has the ranks that have one."""
    if not 0 < count <= MOST_RANKS:
        raise DamagedError(folder, f"it claims {count:,} ranks, and the limit is {MOST_RANKS:,}")
    if absent := [f"rank {r} ({name_of(r)})" for r in range(count) if r not in present]:
        raise DamagedError(
            folder,
            f"it was saved by {count:,} ranks, and files are missing: {some(absent, 3)}",
            "Copy the files of every rank there.",
        )
    if extra := [name_of(rank) for rank in sorted(present) if rank >= count]:
        raise DamagedError(
            folder,
            f"it was saved by {count:,} ranks, but also holds {some(extra, 3)}",
            "Remove the files that an earlier save left there.",
        )
    return [folder / name_of(rank) for rank in range(count)]


class RankFiles(Generic[Kept]):
    """Gives what `keep` takes from a rank's file.

    Every rank's pickle lists every tensor, so unpickling a thousand would take most of a minute.
    A plan needs only one, and the threads that copy the data ask for the others.
    """

    def __init__(self, files: list[Location], keep: Callable[[TorchFile], Kept]) -> None:
        self.files, self._keep = files, keep
        list(read_each(torch_file.require_archive, files))
        self._kept = {rank: keep(TorchFile.open(files[rank])) for rank in {0, len(files) - 1}}
        self._locks = [threading.Lock() for _ in files]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, rank: int) -> Kept:
        with self._locks[rank]:
            if rank not in self._kept:
                self._kept[rank] = self._keep(TorchFile.open(self.files[rank], while_copying=True))
            return self._kept[rank]
