"""Joins a tensor from the DTensors that each rank of a mesh has saved in a file of its own."""

from functools import partial
from itertools import product
from math import prod

from weightferry.containers import dtensor
from weightferry.containers.documents import parsing
from weightferry.containers.dtensor import Slice
from weightferry.errors import DamagedError
from weightferry.findings import Findings
from weightferry.formats.trainers.rank_files import RankFiles
from weightferry.plan import Check
from weightferry.tensors import Deferred, Shape, Tensor
from weightferry.tensors.tiling import assemble

Ranks = RankFiles[dict[str, Slice]]


def without_copies(ranks: Ranks, name: str) -> list[int]:
    """The ranks that hold the slices of a tensor, in the order of the mesh, and no copies."""
    cuts = ranks[0][name].cuts
    places = {_slice(ranks, rank, name).coordinate: rank for rank in range(len(ranks))}
    return [
        rank
        for coordinate, rank in sorted(places.items())
        if not any(index for index, cut in zip(coordinate, cuts, strict=True) if not cut)
    ]


def whole(ranks: Ranks, name: str, findings: Findings) -> Tensor:
    """The tensor that the ranks' files have under `name`."""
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


def _assemble(ranks: Ranks, name: str, mesh: Shape) -> Tensor:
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


def _slice(ranks: Ranks, rank: int, name: str) -> Slice:
    if name not in ranks[rank]:
        raise DamagedError(ranks.files[rank], f"it lacks {name}, which the first rank has")
    return ranks[rank][name]


def _held(ranks: Ranks, rank: int, name: str, first: Slice, sizes: Shape | None = None) -> Tensor:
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
