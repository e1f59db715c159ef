"""verl's FSDP checkpoint: each rank saves its own state dict, whose values are DTensors."""

import re
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from typing import ClassVar

from weightferry.containers import dtensor
from weightferry.containers.documents import parsing
from weightferry.containers.dtensor import Slice
from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.formats.trainers import rank_files
from weightferry.formats.trainers.format import Joined, TrainerFormat
from weightferry.formats.trainers.rank_files import RankFiles
from weightferry.plan import Check
from weightferry.storage import Location
from weightferry.tensors import Deferred, Shape, Tensor
from weightferry.tensors.tiling import assemble

_FILE = re.compile(r"model_world_size_(\d{1,9})_rank_(\d{1,9})\.pt")

_Ranks = RankFiles[dict[str, Slice]]


@dataclass(frozen=True, kw_only=True)
class Verl(TrainerFormat):
    name: ClassVar = "verl"
    container: ClassVar = "a file for each rank"

    def join(self, folder: Location, options: ReadOptions, findings: Findings) -> Joined:
        ranks = RankFiles(_files(folder), _slices)
        if any(name.startswith("optim_world_size_") for name in folder.names()):
            findings.leave_behind("training state: optimizer")
        if odd := ranks[0].keys() ^ ranks[len(ranks) - 1].keys():
            problem = f"its first and last rank hold different tensors, such as {min(odd)}"
            raise DamagedError(folder, problem)
        return Joined({name: _whole(ranks, name, findings) for name in ranks[0]}, folder)


def _files(folder: Location) -> list[Location]:
    matches = [match for match in map(_FILE.fullmatch, folder.names()) if match]
    if len(counts := sorted({int(match[1]) for match in matches})) != 1:
        raise DamagedError(
            folder,
            f"it holds the files of saves on {some(counts)} ranks"
            if counts
            else "it holds no model_world_size_*.pt",
            "It must hold the files of one save.",
        )
    name_of = f"model_world_size_{counts[0]}_rank_{{}}.pt".format
    return rank_files.of_every_rank(folder, name_of, counts[0], {int(m[2]) for m in matches})


def _slices(file: TorchFile) -> dict[str, Slice]:
    return {name: dtensor.read(file, value, name) for name, value in file.entries(file.content)}


def _whole(ranks: _Ranks, name: str, findings: Findings) -> Tensor:
    first, last = ranks[0][name], ranks[len(ranks) - 1][name]
    if not first.cuts:
        if last is not first:
            complaint = (
                f"{ranks.files[0].parent}: {name} is no DTensor, so every rank should hold the "
                "same, but the first and the last differ."
            )
            findings.checks.append(Check(first.local, _held(ranks, -1, name, first), complaint))
        return first.local
    mesh = tuple(index + 1 for index in last.coordinate)
    if len(mesh) != len(first.cuts) or prod(mesh) > len(ranks):
        raise DamagedError(ranks.files[-1], f"its mesh for {name} is not that of the first rank")
    # The slices are listed only when the tensor is read, or a plan would hold millions of them.
    return Deferred(first.whole, first.local.dtype, partial(_assemble, ranks, name, mesh))


def _assemble(ranks: _Ranks, name: str, mesh: Shape) -> Tensor:
    first, chunks = ranks[0][name], []
    # Of ranks that hold copies, only the first is read.
    indices = (range(count if cut else 1) for cut, count in zip(first.cuts, mesh, strict=True))
    wanted = set(product(*indices))
    with parsing(ranks.files[0].parent, f"DTensor {name}"):
        for rank in range(len(ranks)):
            coordinate = _slice(ranks, rank, name).coordinate
            if coordinate in wanted:
                wanted.remove(coordinate)
                corner, sizes = dtensor.box(first.whole, first.cuts, mesh, coordinate)
                if all(sizes):
                    chunks.append((corner, _held(ranks, rank, name, first, sizes)))
            if not wanted:
                return assemble(first.whole, chunks)
    raise DamagedError(
        ranks.files[0].parent,
        f"no file holds the slice of {name} at {list(min(wanted))} in the mesh",
        "Check that no rank's file is a copy of another's.",
    )


def _slice(ranks: _Ranks, rank: int, name: str) -> Slice:
    if name not in ranks[rank]:
        raise DamagedError(ranks.files[rank], f"it lacks {name}, which the first rank has")
    return ranks[rank][name]


def _held(ranks: _Ranks, rank: int, name: str, first: Slice, sizes: Shape | None = None) -> Tensor:
    """A rank's slice, which must fit that of the first rank."""
    found, sizes = _slice(ranks, rank % len(ranks), name), sizes or first.whole
    expected = first.whole, first.cuts, sizes, first.local.dtype
    if (found.whole, found.cuts, found.local.shape, found.local.dtype) != expected:
        raise DamagedError(
            ranks.files[rank],
            f"its slice of {name} is {found.local.dtype} {list(found.local.shape)} of "
            f"{list(found.whole)}, where the first rank implies {first.local.dtype} {list(sizes)} "
            f"of {list(first.whole)}",
        )
    return found.local


VERL = Verl()
