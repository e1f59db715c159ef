"""ZeRO's optimizer files. The moments are partitioned exactly as the masters are."""

from functools import cached_property
from typing import Any

from weightferry.containers.torch_file import TorchFile
from weightferry.errors import RefusedError
from weightferry.findings import Findings
from weightferry.formats.trainers.optimizer import adam
from weightferry.formats.trainers.optimizer.adam import SavedAdam, Slots, Summary, Weights
from weightferry.formats.trainers.zero_files import ZeroStep
from weightferry.model.training import MOMENTS
from weightferry.storage import Location
from weightferry.tensors import Tensor


class ZeroAdam(SavedAdam):
    def __init__(self, folder: Location, weights: Weights) -> None:
        super().__init__(weights)
        self._folder = folder

    @cached_property
    def _step(self) -> ZeroStep:
        return ZeroStep(self._folder)

    def summary(self) -> Summary:
        file, recorded = self._step.optimizer_files[0], self._step.model.progress
        config = file.content.get("ds_config") or {}
        chosen = config.get("optimizer") or {}
        kind = str(chosen.get("type", "adamw")).lower()
        if kind not in ("adam", "adamw") or not chosen.get("params", {}).get("adam_w_mode", True):
            raise RefusedError(f"{file.file}: the optimizer is {kind!r}, and not plain AdamW.")
        steps, samples = recorded.get("global_steps"), recorded.get("global_samples")
        fields = {
            "iteration": steps,
            "consumed_samples": samples,
            "batch_size": samples // steps if steps and samples else None,
            "clip_grad": float(config.get("gradient_clipping") or 0),
        }
        known = {name: value for name, value in fields.items() if value is not None}
        return adam.summary_of(file, _inner(file))._replace(progress=known)

    def tensors(self, findings: Findings) -> Slots:
        slots: Slots = {"master": self._step.masters()}
        for slot in MOMENTS:
            partitions = [_flat(file, slot) for file in self._step.optimizer_files]
            slots[slot] = self._step.cut(partitions)
        shapes = self._step.shapes
        return {s: {n: t.reshape(shapes[n]) for n, t in flat.items()} for s, flat in slots.items()}


def _inner(file: TorchFile) -> Any:
    """The state dict of the optimizer that ZeRO wraps."""
    outer = file.content["optimizer_state_dict"]
    inner = outer.get("optimizer_state_dict") or outer["base_optimizer_state"]
    if not isinstance(inner, dict):
        raise RefusedError(f"{file.file}: the optimizer state of elastic_checkpoint is not read.")
    return inner


def _flat(file: TorchFile, slot: str) -> list[Tensor]:
    state = _inner(file)["state"]
    return [file.tensor(state[number][slot], slot) for number in sorted(state)]
