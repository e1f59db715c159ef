"""What all the forms of Megatron's optimizer state have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from weightferry.errors import DamagedError, RefusedError, some
from weightferry.findings import Findings
from weightferry.formats.megatron.optimizer import hyperparameters, run
from weightferry.model import Model
from weightferry.model.training import MOMENTS, Slot, TrainingSettings
from weightferry.state_dict import StateDict
from weightferry.storage import Location
from weightferry.tensors import DType, Tensor
from weightferry.tensors.arithmetic import cast
from weightferry.tensors.dtypes import Bits

Slots = dict[Slot, Tensor]  # of one parameter, or of one flat buffer

_SLOT_NAMES: dict[str, Slot] = {
    "param": "master",
    "fp32_param": "master",
    "exp_avg": "exp_avg",
    "exp_avg_sq": "exp_avg_sq",
}
_SAMPLE = 256  # elements


class NoFitError(Exception):
    """The state is not that of these parameters in this order. The text says where."""


class StoredState(ABC):
    """The optimizer state in `folder`, which belongs to `weights`."""

    def __init__(self, weights: StateDict, folder: Location) -> None:
        self.weights, self.folder = weights, folder

    @property
    @abstractmethod
    def common(self) -> dict[str, Any]:
        """What Megatron saves beside the tensors, such as `iteration`."""

    @abstractmethod
    def groups(self) -> list[dict[str, Any]]:
        """The parameter groups of all chained optimizers."""

    @abstractmethod
    def slots(self, model: Model | None, findings: Findings) -> dict[Slot, StateDict]: ...

    @cached_property
    def _recorded(self) -> run.Recorded:
        return run.recorded(self.common, self.weights.configs, self.folder)

    def settings(self) -> TrainingSettings:
        return hyperparameters.settings(self.groups(), self._recorded, self.folder)

    def require_full_precision(self) -> None:
        """Some sharding types store the 16 low bits of a master as if they were a float32."""
        if self._recorded.args.get("use_precision_aware_optimizer"):
            raise RefusedError(
                f"{self.folder}: the run had the precision-aware optimizer, which may keep only a "
                "part of each master. weightferry cannot carry its state."
            )

    def require_exact_weights(self) -> None:
        """Only a weight that is its rounded master can prove which parameter a state is of."""
        for key in ("fp8_param_gather", "fp4_param_gather"):
            if self._recorded.args.get(key):
                raise RefusedError(
                    f"{self.folder}: the run had {key}, and weightferry cannot map the optimizer "
                    "state of such quantised parameter buffers."
                )


def as_slots(tensors: Mapping[str, Tensor], subject: str, where: object) -> Slots:
    """From the tensors that Megatron keeps for `subject`, under its names for them."""
    if others := sorted(tensors.keys() - _SLOT_NAMES.keys() - {"step"}):
        raise RefusedError(
            f"{where}: the optimizer keeps {some(others)} for {subject}, so it is not plain Adam. "
            "weightferry cannot carry the state of Muon, SGD or any other optimizer."
        )
    slots = {slot: tensors[kind] for kind, slot in _SLOT_NAMES.items() if kind in tensors}
    if absent := [slot for slot in MOMENTS if slot not in slots]:
        raise RefusedError(
            f"{where}: the optimizer has no {some(absent)} for {subject}, so it is not Adam, which "
            "is the only one whose state weightferry can carry."
        )
    for slot, tensor in slots.items():
        if tensor.shape != slots["exp_avg"].shape:
            raise DamagedError(where, f"the optimizer's tensors for {subject} differ in shape")
        if tensor.dtype is not DType.float32:
            raise RefusedError(
                f"{where}: the {slot} of {subject} is {tensor.dtype}, as the precision-aware "
                "optimizer keeps it. weightferry can only carry optimizer state in float32."
            )
    return slots


def samples_of(tensor: Tensor) -> Iterator[Bits]:
    """Some elements from its start, its middle and its end."""
    length, flat = min(tensor.size, _SAMPLE), tensor.flatten()
    last = tensor.size - length
    return (flat.narrow(0, start, length).read() for start in sorted({0, last // 2, last}))


def rounds_to(master: Tensor, weight: Tensor) -> bool:
    """A quick look. `masters.check_of` compares all elements, while the output is written."""
    return all(map(np.array_equal, samples_of(cast(master, weight.dtype)), samples_of(weight)))
