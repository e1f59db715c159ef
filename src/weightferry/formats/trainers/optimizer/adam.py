"""What every reader of torch's optimizer state shares: its checks, and its settings."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from weightferry.containers.documents import Document, parsing
from weightferry.containers.torch_file import TorchFile
from weightferry.errors import RefusedError, some
from weightferry.findings import Findings
from weightferry.formats import scalars
from weightferry.formats.masters import check_of
from weightferry.formats.trainers.optimizer import progress
from weightferry.formats.trainers.optimizer.parameters import Parameters
from weightferry.mapping.wrappers import without_wrappers
from weightferry.model import Model
from weightferry.model.training import MOMENTS, Slot, TrainingSettings
from weightferry.state_dict import SavedTraining, StateDict
from weightferry.storage import Location
from weightferry.tensors import Tensor

Slots = dict[Slot, dict[str, Tensor]]


class Weights(NamedTuple):
    """What the optimizer state belongs to."""

    folder: Location
    tensors: Mapping[str, Tensor]
    config: Document


class Summary(NamedTuple):
    """What an optimizer holds beside its large tensors."""

    groups: list[dict[str, Any]]
    steps: set[int]  # each parameter counts its own
    kinds: set[str]  # the keys in the parameters' state
    progress: Mapping[str, Any] = {}  # fields of `TrainingSettings` that the files also record


class SavedAdam(SavedTraining):
    """A subclass reads one trainer's files."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    @abstractmethod
    def summary(self) -> Summary: ...

    @abstractmethod
    def tensors(self, findings: Findings) -> Slots:
        """Under the names that the parameters had in training."""

    def settings(self) -> TrainingSettings:
        where = self.weights.folder
        with parsing(where, "optimizer state"):
            groups, steps, kinds, recorded = self.summary()
            if others := sorted(kinds - {"step", *MOMENTS}):
                raise RefusedError(
                    f"{where}: the optimizer keeps {some(others)}, so it is not plain AdamW."
                )
            steps = steps or {int(group["step"]) for group in groups if "step" in group}
            step = _common(steps - {0} or {0}, "step", where)
            decays = {float(group["weight_decay"]) for group in groups}
            decay = _common(decays - {0.0} or {0.0}, "weight_decay", where)
            for group in groups:
                _require_adamw(group, where)
            first, second = _common({tuple(group["betas"]) for group in groups}, "betas", where)
            fields = {
                "step": step,
                "iteration": step,
                "lr": _common({float(group["lr"]) for group in groups}, "lr", where),
                "betas": (float(first), float(second)),
                "eps": _common({float(group["eps"]) for group in groups}, "eps", where),
                "weight_decay": decay,
                "decays_vectors": 0.0 not in decays if decay else None,
            }
            if peak := groups[0].get("initial_lr"):  # which torch's schedulers put there
                fields["peak_lr"] = float(peak)
            settings = TrainingSettings(**fields | dict(recorded) | progress.read(where))
            return progress.with_checked_schedule(settings)

    def checked_tensors(self, findings: Findings) -> Slots:
        self.settings()  # which refuses other optimizers by name
        with parsing(self.weights.folder, "optimizer state"):
            return self.tensors(findings)

    def slots(self, model: Model | None, findings: Findings) -> dict[Slot, StateDict]:
        where, weights = self.weights.folder, self.weights.tensors
        slots = {}
        for slot, tensors in self.checked_tensors(findings).items():
            names = without_wrappers(tensors, where, known_family=False)
            plain = {name: tensors[key] for name, key in names.items()}
            slots[slot] = Parameters(self.weights.config).as_stored(plain, weights, where)
        for name, master in slots.get("master", {}).items():
            if master.shape == (weight := weights[name]).shape:
                findings.checks.append(check_of(master, weight, name, where))
        return {slot: StateDict(tensors=tensors) for slot, tensors in slots.items()}


Opener = Callable[[Weights], SavedAdam]


def summary_of(file: TorchFile, state: Any) -> Summary:
    """Of the state dict of a torch optimizer, which is a part of the file's content."""
    entries = list(state["state"].values())
    steps = (entry["step"] for entry in entries if "step" in entry)
    return Summary(
        [group for group in state["param_groups"] if group.get("params", True)],
        {int(scalars.count(file, step)) for step in steps},
        {str(key) for entry in entries for key in entry},
    )


def _common(values: Iterable[Any], name: str, where: object) -> Any:
    if len(found := sorted(values)) != 1:
        raise RefusedError(f"{where}: the optimizer's parameters differ in {name} ({some(found)}).")
    return found[0]


def _require_adamw(group: Mapping[str, Any], where: object) -> None:
    if variants := [key for key in ("amsgrad", "maximize") if group.get(key)]:
        raise RefusedError(f"{where}: the optimizer has {variants[0]}, so it is not plain AdamW.")
    if group["weight_decay"] and group.get("decoupled_weight_decay") is False:
        raise RefusedError(f"{where}: the optimizer is Adam, whose weight decay is not AdamW's.")
