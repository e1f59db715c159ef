"""The state dict: where formats, which know files, meet dialects, which know names."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from weightferry.errors import DamagedError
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
    files: dict[str, Tensor] = field(default_factory=dict)  # side files, as their bytes

    def add(self, name: str, tensor: Tensor, key: str) -> None:
        """Add the tensor that a file holds under `key`."""
        if name in self.tensors:
            raise DamagedError(self.where, f"{key} and {self.stored_names[name]} both hold {name}")
        self.tensors[name], self.stored_names[name] = tensor, key
