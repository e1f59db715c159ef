"""The state dict: where formats, which know files, meet dialects, which know names."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from weightferry.errors import DamagedError, RefusedError
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.model.params import Weight
from weightferry.model.training import Slot, TrainingSettings
from weightferry.tensors import Tensor

_OUTPUT = "the output"


class ConfigFile(NamedTuple):
    """Settings as a checkpoint stores them."""

    values: dict[str, Any]
    where: object = _OUTPUT  # what messages call them

    @property
    def is_new(self) -> bool:
        return self.where is _OUTPUT


class Shard(NamedTuple):
    """What one tensor-parallel rank holds of a tensor."""

    tensor: Tensor
    file: object = None


class SavedTraining(ABC):
    """The optimizer state in a source. Nothing of it is looked at unless it is asked for.

    Both methods raise `RefusedError` for state that cannot be mapped with certainty.
    """

    # The dialect whose format copies this state as it is, from `settings().native`, if one does.
    copied_by: ClassVar[str | None] = None

    @abstractmethod
    def settings(self) -> TrainingSettings: ...

    @abstractmethod
    def slots(self, model: Model | None, findings: Findings) -> dict[Slot, "StateDict"]:
        """Each has `tensors` or `shards` under the names, and in the shapes, of the weights.

        Buffers and frozen parameters are left out, and so is a master that is the weight itself.
        `model` is what the dialect made of the weights, if they have a family. The checks that this
        adds to `findings` name no way out, since that depends on what the state is wanted for.
        """


WITHOUT_TRAINING = "To convert the weights alone, pass --no-training-state."


def cannot_keep_training(reason: object) -> RefusedError:
    return RefusedError(f"{reason} {WITHOUT_TRAINING}")


class Training(NamedTuple):
    """The optimizer state of an output. Each slot has the names and shapes of its weights."""

    settings: TrainingSettings
    slots: dict[Slot, dict[str, Tensor]]  # in float32; none if the state is copied
    untrained: frozenset[str]  # buffers and frozen parameters, whose moments are zeros here
    frozen: tuple[Weight, ...] = ()  # the same in the model, where no two share a fused tensor


@dataclass(frozen=True, kw_only=True)
class StateDict:
    """All that a checkpoint holds, under the names of its dialect. No tensor has been read yet."""

    where: object = _OUTPUT
    configs: dict[str, ConfigFile] = field(default_factory=dict)  # by kind, such as "args"
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # Tensors that ranks divide, with a shard for each rank. Only the dialect can join them.
    shards: dict[str, list[Shard]] = field(default_factory=dict)
    # The keys in the files, for messages, where a format spells a name in its own way.
    stored_names: dict[str, str] = field(default_factory=dict)
    # Further names of a tensor that is stored once, for a format that has such links.
    links: dict[str, str] = field(default_factory=dict)
    # The prefixes of layers that keep their numbers, for a format that would stack them.
    unstacked: tuple[str, ...] = ()
    # Tensors that the checkpoint's own index omits. They are left behind unless the model has them.
    unlisted: frozenset[str] = frozenset()
    files: dict[str, Tensor] = field(default_factory=dict)  # side files, as their bytes
    saved_training: SavedTraining | None = None  # of a source that has optimizer state
    training: Training | None = None  # of an output that keeps it

    def add(self, name: str, tensor: Tensor, key: str) -> None:
        """Add the tensor that a file holds under `key`."""
        if name in self.tensors:
            raise DamagedError(self.where, f"{key} and {self.stored_names[name]} both hold {name}")
        self.tensors[name], self.stored_names[name] = tensor, key
