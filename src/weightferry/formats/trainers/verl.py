"""verl's FSDP checkpoint: each rank saves its own state dict, whose values are DTensors."""

import re
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from weightferry.containers import dtensor
from weightferry.containers.dtensor import Slice
from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.formats.trainers import mesh, rank_files
from weightferry.formats.trainers.format import Joined, TrainerFormat
from weightferry.formats.trainers.optimizer.verl import VerlAdam, file_beside
from weightferry.formats.trainers.rank_files import RankFiles
from weightferry.storage import Location

_FILE = re.compile(r"model_world_size_(\d{1,9})_rank_(\d{1,9})\.pt")


@dataclass(frozen=True, kw_only=True)
class Verl(TrainerFormat):
    name: ClassVar = "verl"
    container: ClassVar = "a file for each rank"

    def join(self, folder: Location, options: ReadOptions, findings: Findings) -> Joined:
        ranks = RankFiles(_files(folder), _slices)
        if odd := ranks[0].keys() ^ ranks[len(ranks) - 1].keys():
            problem = f"its first and last rank hold different tensors, such as {min(odd)}"
            raise DamagedError(folder, problem)
        tensors = {name: mesh.whole(ranks, name, findings) for name in ranks[0]}
        has_optimizer = file_beside(ranks.files[0]).is_file()
        return Joined(tensors, folder, partial(VerlAdam, ranks) if has_optimizer else None)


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


VERL = Verl()
