"""Reads the state of Megatron's optimizer, which NeMo 2 and Megatron-Bridge save too.

The functions here only see whether there is any. All else waits until the state is asked for.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from weightferry.containers.dcp import DistributedCheckpoint
from weightferry.containers.documents import parsing
from weightferry.containers.torch_file import TorchFile
from weightferry.findings import Findings
from weightferry.formats.megatron.global_keys import Rename
from weightferry.formats.megatron.rank_reader import Ranks
from weightferry.model import Model
from weightferry.model.training import Slot, TrainingSettings
from weightferry.state_dict import SavedTraining, StateDict
from weightferry.storage import Location

if TYPE_CHECKING:
    from weightferry.formats.megatron.optimizer.stored import StoredState

_PREFIXES = "optimizer.", "chained_"
_WHAT = "optimizer state"


def with_state_in_keys(
    weights: StateDict,
    folder: Location,
    index: DistributedCheckpoint | None,
    strip: Rename,
) -> StateDict:
    """For torch_dist and fsdp_dtensor, or without an `index` for zarr.

    `strip` is the function with which the keys of `weights` were read.
    """
    if not any(key.startswith(_PREFIXES) for key in (index.keys if index else folder.names())):
        return weights

    def opened() -> "StoredState":
        from weightferry.formats.megatron.optimizer.in_keys import StateInKeys

        return StateInKeys(weights, folder, index, strip)

    return replace(weights, saved_training=_OpenedLater(folder, opened))


def with_state_in_ranks(
    weights: StateDict, folder: Location, first: TorchFile, ranks: Ranks
) -> StateDict:
    """For rank files. `first` is the first rank's, and `weights` has the shards of `ranks`."""
    if not first.content.get("optimizer"):
        return weights

    def opened() -> "StoredState":
        from weightferry.formats.megatron.optimizer.in_ranks import StateInRanks

        return StateInRanks(weights, folder, first, ranks)

    return replace(weights, saved_training=_OpenedLater(folder, opened))


class _OpenedLater(SavedTraining):
    def __init__(self, folder: Location, opened: Callable[[], "StoredState"]) -> None:
        self._folder, self._opened = folder, opened

    @cached_property
    def _stored(self) -> "StoredState":
        return self._opened()

    def settings(self) -> TrainingSettings:
        with parsing(self._folder, _WHAT):
            return self._stored.settings()

    def slots(self, model: Model | None, findings: Findings) -> dict[Slot, StateDict]:
        with parsing(self._folder, _WHAT):
            self._stored.require_full_precision()
            return self._stored.slots(model, findings)
