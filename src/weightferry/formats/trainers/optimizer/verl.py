"""verl's optimizer files, which number the parameters in the order of the model file's keys."""

import re
from collections import defaultdict
from functools import cached_property

from weightferry.containers import dtensor
from weightferry.containers.dtensor import Slice
from weightferry.containers.torch_file import TorchFile
from weightferry.errors import RefusedError
from weightferry.findings import Findings
from weightferry.formats.trainers import mesh
from weightferry.formats.trainers.mesh import Ranks
from weightferry.formats.trainers.optimizer import adam, parameters, schedules
from weightferry.formats.trainers.optimizer.adam import SavedAdam, Slots, Summary, Weights
from weightferry.formats.trainers.rank_files import RankFiles
from weightferry.model.training import MOMENTS
from weightferry.storage import Location
from weightferry.tensors import Tensor, concat

_LAYER = re.compile(r".*?\.(layers|h)\.\d+\.")


def file_beside(model_file: Location, kind: str = "optim") -> Location:
    return model_file.parent / model_file.name.replace("model_", f"{kind}_", 1)


class VerlAdam(SavedAdam):
    def __init__(self, model: Ranks, weights: Weights) -> None:
        super().__init__(weights)
        self._model = model

    @cached_property
    def _first(self) -> TorchFile:
        return TorchFile.open(file_beside(self._model.files[0]))

    def summary(self) -> Summary:
        """A step of verl's scheduler can span several of Adam's, one for each mini-batch."""
        extra = file_beside(self._model.files[0], "extra_state")
        scheduler = TorchFile.open(extra).content.get("lr_scheduler") if extra.is_file() else None
        summary = adam.summary_of(self._first, self._first.content)
        return summary._replace(progress=schedules.in_state(scheduler or {}))

    def tensors(self, findings: Findings) -> Slots:
        ranks = RankFiles([file_beside(file) for file in self._model.files], _moments)
        groups = self._first.content["param_groups"]
        # Buffers are in the model file too, but as plain tensors.
        names = [name for name, held in self._model[0].items() if held.cuts]
        if self.weights.config.get("tie_word_embeddings") or len(names) == _count(groups) + 1:
            names = [name for name in names if name != parameters.HEAD]
        units = [[name] for name in names] if len(names) == _count(groups) else _units(names)
        if len(groups) != 1 or len(units) != _count(groups):
            raise self._unknown_order()

        slots: Slots = {slot: {} for slot in MOMENTS}
        for slot, tensors in slots.items():
            for number, unit in enumerate(units):
                key = f"{number}.{slot}"
                if key in ranks[0] and ranks[0][key].cuts and len(unit) == 1:
                    tensors[unit[0]] = mesh.whole(ranks, key, findings)
                else:
                    tensors |= self._from_flat_pieces(ranks, key, unit)
        return slots

    def _from_flat_pieces(self, ranks: Ranks, key: str, unit: list[str]) -> dict[str, Tensor]:
        """FSDP1 puts a unit's parameters end to end, and gives each rank a piece of that."""
        holders = mesh.without_copies(self._model, unit[0])
        if not (pieces := [ranks[r][key].local.flatten() for r in holders if key in ranks[r]]):
            return {}  # frozen
        flat, weights = concat(pieces), self.weights.tensors
        sizes = [weights[name].size for name in unit if name in weights]
        padding = flat.size - sum(sizes)
        if len(sizes) < len(unit) or not 0 <= padding < len(holders):
            raise self._unknown_order()
        *parts, _ = flat.split(0, [*sizes, padding])
        return {n: part.reshape(weights[n].shape) for n, part in zip(unit, parts, strict=True)}

    def _unknown_order(self) -> RefusedError:
        return RefusedError(
            f"{self._first.file} numbers its parameters and has no names for them. They are not "
            "the model's parameters in turn, nor one FSDP unit for each layer."
        )


def _count(groups: list[dict[str, list[int]]]) -> int:
    return sum(len(group["params"]) for group in groups)


def _units(names: list[str]) -> list[list[str]]:
    """As verl wraps a model by default: first what is outside the layers, then each layer."""
    units: dict[str, list[str]] = defaultdict(list, {"": []})
    for name in names:
        units[match[0] if (match := _LAYER.match(name)) else ""].append(name)
    return list(units.values())


def _moments(file: TorchFile) -> dict[str, Slice]:
    entries = file.entries(file.content.get("state") if isinstance(file.content, dict) else None)
    return {key: dtensor.read(file, v, key) for key, v in entries if key.endswith(MOMENTS)}
