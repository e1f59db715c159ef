"""An optimizer in one file: Trainer's optimizer.pt, or the optimizer.bin of FSDP."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from weightferry.containers.torch_file import TorchFile
from weightferry.errors import RefusedError
from weightferry.findings import Findings
from weightferry.formats.trainers.optimizer import adam
from weightferry.formats.trainers.optimizer.adam import SavedAdam, Slots, Summary, Weights
from weightferry.formats.trainers.optimizer.parameters import HEAD, Parameters
from weightferry.model.training import MOMENTS
from weightferry.storage import Location
from weightferry.tensors import DType, Shape, Tensor

_SAMPLED_VALUES = 4096


class WholeAdam(SavedAdam):
    def __init__(self, file: Location, weights: Weights) -> None:
        super().__init__(weights)
        self._location = file

    @cached_property
    def _file(self) -> TorchFile:
        return TorchFile.open(self._location)

    def summary(self) -> Summary:
        return adam.summary_of(self._file, self._file.content)

    def tensors(self, findings: Findings) -> Slots:
        saved = {key: entry for key, entry in self._file.content["state"].items() if entry}
        slots = {
            slot: {key: self._file.tensor(entry[slot], slot) for key, entry in saved.items()}
            for slot in MOMENTS
        }
        if all(isinstance(key, str) for key in saved):
            return slots
        names = self._names({number: t.shape for number, t in slots["exp_avg"].items()})
        return {slot: {names[n]: t for n, t in of.items()} for slot, of in slots.items()}

    def _names(self, shapes: Mapping[int, Shape]) -> dict[int, str]:
        """The parameter that each number stands for."""
        groups, config = self._file.content["param_groups"], self.weights.config
        if all("param_names" in group for group in groups):
            pairs = (zip(group["params"], group["param_names"], strict=True) for group in groups)
            return {number: str(name) for pair in pairs for number, name in pair}

        parameters = Parameters(config)
        weights = parameters.fused(self.weights.tensors)
        if config.get("tie_word_embeddings"):
            weights.pop(HEAD, None)
        built = (name for name in weights if not parameters.is_of_prediction_layer(name))
        order = parameters.in_order(built, self._location)
        candidates = [order] if len(groups) == 1 else list(parameters.in_groups(order))
        if len(groups) != len(candidates):
            raise RefusedError(
                f"{self._location} numbers its parameters in {len(groups)} groups, which are not "
                "Trainer's own, and has no names for them."
            )
        names: dict[int, str] = {}
        for group, listed in zip(groups, candidates, strict=True):
            stored = [shapes.get(number) for number in group["params"]]
            if (trained := _trained(stored, {name: weights[name] for name in listed})) is None:
                raise RefusedError(
                    f"{self._location} numbers {len(stored):,} parameters of a group of "
                    f"{len(listed):,}, and has no names. Some were frozen or have another order, "
                    "and nothing records which."
                )
            names.update(zip(group["params"], trained, strict=True))
        return names


def _trained(shapes: Sequence[Shape | None], weights: Mapping[str, Tensor]) -> list[str] | None:
    """The parameters that these shapes belong to, if that is certain. Frozen ones have no number.

    A shape is None for a parameter that has no state yet.
    """

    def earliest(wanted: Sequence[Shape | None], among: Iterable[str]) -> list[str]:
        names = iter(among)
        fits = ((n for n in names if shape in (None, weights[n].shape)) for shape in wanted)
        return [name for each in fits if (name := next(each, None))]

    first, last = earliest(shapes, weights), earliest(shapes[::-1], reversed(list(weights)))
    if len(first) == len(shapes) and first == last[::-1]:
        return first
    # A model that was released in bfloat16 and trained in float32 shows what was trained.
    changed = [name for name, weight in weights.items() if not _fits_bfloat16(weight)]
    is_float32 = all(weight.dtype is DType.float32 for weight in weights.values())
    is_match = len(changed) == len(shapes) and earliest(shapes, changed) == changed
    return changed if is_float32 and is_match else None


def _fits_bfloat16(weight: Tensor) -> bool:
    length = min(weight.size, _SAMPLED_VALUES)
    bits = weight.flatten().narrow(0, (weight.size - length) // 2, length).read()
    return weight.dtype is DType.float32 and not (bits & 0xFFFF).any()
