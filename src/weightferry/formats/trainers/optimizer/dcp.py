"""An optimizer in a torch.distributed.checkpoint, where its state has the parameters' names."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from weightferry.containers.dcp import INDEX, DistributedCheckpoint
from weightferry.findings import Findings
from weightferry.formats import scalars
from weightferry.formats.trainers import FSDP_WEIGHTS
from weightferry.formats.trainers.optimizer import schedules
from weightferry.formats.trainers.optimizer.adam import Opener, SavedAdam, Slots, Summary, Weights
from weightferry.model.training import MOMENTS
from weightferry.storage import Location

TRAINERS_FOLDER = "optimizer_0"
# By the name of the weights' folder, that of the optimizer's beside it.
_FOLDERS = {FSDP_WEIGHTS: TRAINERS_FOLDER, "model": "optim"}
_KEY = re.compile(r"(?:app\.|state\.)?optim(?:izer)?\.(state|param_groups)\.(.+)\.(\w+)")
# Each value of a group is a pickle of its own, so only those that `SavedAdam` looks at are read.
_GROUP_KEYS = (
    *("step", "lr", "initial_lr", "betas", "eps", "weight_decay"),
    *("amsgrad", "maximize", "decoupled_weight_decay"),
)
_SCHEDULER = re.compile(r"(?:app\.|state\.)?(?:sched|lr_scheduler)\.(\w+)")


def find(folder: Location, own: DistributedCheckpoint | None = None) -> Opener | None:
    """The optimizer of the weights in `folder`. `own` is their checkpoint, which may hold it."""
    if own and any(map(_KEY.fullmatch, own.keys)):
        return partial(DcpAdam, lambda: own)
    return in_folder(folder.parent / _FOLDERS[folder.name]) if folder.name in _FOLDERS else None


def in_folder(folder: Location) -> Opener | None:
    if not (folder / INDEX).is_file():
        return None
    return partial(DcpAdam, partial(DistributedCheckpoint, folder))


class DcpAdam(SavedAdam):
    def __init__(self, checkpoint: Callable[[], DistributedCheckpoint], weights: Weights) -> None:
        super().__init__(weights)
        self._open = checkpoint

    @cached_property
    def _checkpoint(self) -> DistributedCheckpoint:
        return self._open()

    def _keys(self, part: str) -> list[tuple[str, str, str]]:
        """Each key in `state` or `param_groups`, with its parameter or group, and its last word."""
        matches = map(_KEY.fullmatch, self._checkpoint.keys)
        return [(match[0], match[2], match[3]) for match in matches if match and match[1] == part]

    def summary(self) -> Summary:
        checkpoint, state = self._checkpoint, self._keys("state")
        groups: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, group, field in self._keys("param_groups"):
            if field in _GROUP_KEYS and not checkpoint.is_tensor(key):
                groups[group][field] = checkpoint.object(key)
        steps = {
            scalars.item(checkpoint.tensor(k)) if checkpoint.is_tensor(k) else checkpoint.object(k)
            for k, _, kind in state
            if kind == "step"
        }
        scheduler = {
            match[1]: checkpoint.object(match[0])
            for match in map(_SCHEDULER.fullmatch, checkpoint.keys)
            if match and not checkpoint.is_tensor(match[0])
        }
        kinds, progress = {kind for *_, kind in state}, schedules.in_state(scheduler)
        return Summary(list(groups.values()), set(map(int, steps)), kinds, progress)

    def tensors(self, findings: Findings) -> Slots:
        state = self._keys("state")
        return {
            slot: {name: self._checkpoint.tensor(key) for key, name, kind in state if kind == slot}
            for slot in MOMENTS
        }
