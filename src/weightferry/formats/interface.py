"""What every format implements, and what passes in and out of it."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from weightferry.dialects.interface import Dialect, ReadOptions
from weightferry.errors import UsageError
from weightferry.findings import Findings
from weightferry.model import Model
from weightferry.model.adapter import Adapter, AdapterSummary
from weightferry.plan import OutputFile
from weightferry.state_dict import StateDict
from weightferry.storage import Location
from weightferry.tensors import DType

SHARD_BYTES = 5_000_000_000  # of one weight file, unless --max-shard-size says otherwise


@dataclass(frozen=True, kw_only=True)
class Source:
    """What a format found in a source's files."""

    state: StateDict
    dialect: Dialect  # of its names
    format: str  # as `--from` would name it
    folder: Location | None  # the one with weightferry.json, if there is one; None in memory
    container: str = ""
    # Given if it holds a LoRA adapter and no model.
    summarise_adapter: Callable[[StateDict, Findings], AdapterSummary] | None = None
    base: Location | None = None  # a Hugging Face folder that it keeps in place of its settings
    takes_base: bool = False  # whether it has used `--base` itself, which needs no family
    lora: Location | None = None  # an adapter that was trained with the model, and is a part of it

    @property
    def is_adapter(self) -> bool:
        return self.summarise_adapter is not None

    @property
    def where(self) -> str:
        return str(self.folder or self.state.where)


class Output(NamedTuple):
    """The files that a format has laid out."""

    files: list[OutputFile]  # the last makes the checkpoint loadable
    sidecar_path: str | None = None  # None where the format itself keeps the Hugging Face config


class Steps(NamedTuple):
    """The saved steps of a training run."""

    whole: dict[int | str, str]  # the name of each one's folder, by its value for `--iteration`
    unfinished: list[str]  # the folders that are still being saved


@dataclass(frozen=True, kw_only=True)
class SourceFormat(ABC):
    """Turns files into a `StateDict`."""

    read_options: ClassVar[frozenset[str]] = frozenset()  # `config` and `iteration`, if they apply

    def named(self, name: str) -> "SourceFormat":
        """The variant that one of the format's names stands for."""
        return self

    @abstractmethod
    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        """From headers alone."""

    def read_adapter(
        self, location: Location, options: ReadOptions, findings: Findings
    ) -> Source | None:
        """None unless the location holds a LoRA adapter."""
        return None

    def read_without_weights(self, location: Location, findings: Findings) -> Source | None:
        """The settings and side files, if they are enough to describe the model."""
        return None

    def steps(self, run: Location) -> Steps:
        """For a format whose runs `formats.runs` does not know."""
        return Steps({}, [])


@dataclass(frozen=True, kw_only=True)
class Format(SourceFormat):
    """Also turns a `StateDict` into a plan of files.

    A format's fields are its options as a target. Each is None unless the user gave it.
    """

    config_name: ClassVar[str]  # of the output file that has the settings
    holds_quantised: ClassVar[bool] = False  # whether it has a place for codes and scales
    # The dialects from which it keeps optimizer state unasked. None if it has no place for any.
    resumes: ClassVar[frozenset[str] | None] = None

    @abstractmethod
    def read_config(self, file: Location) -> Source:
        """A config file on its own."""

    @property
    @abstractmethod
    def dialect(self) -> Dialect:
        """The one that writes the state dict for `lay_out`."""

    def takes_state_of(self, dialect: str) -> bool:
        """Whether it can keep the optimizer state of a source in that dialect, if asked to."""
        return self.resumes is not None

    def for_config_alone(self) -> "Format":
        """The format whose config file `convert_config` gives for this one."""
        return self

    def with_masters(self, state: StateDict) -> StateDict:
        """For a state dict with optimizer state, in a format whose weights are the masters."""
        return state

    @abstractmethod
    def lay_out(self, state: StateDict) -> Output: ...

    @abstractmethod
    def how_to_load(
        self, state: StateDict, model: Model | None, destination: str, findings: Findings
    ) -> str:
        """The call or command that loads the output. `model` is None for an unknown family."""

    def lay_out_adapter(
        self,
        adapter: Adapter,
        base: Model,
        dtype: DType | None,
        destination: str,
        findings: Findings,
    ) -> tuple[StateDict, Output, str]:
        """The adapter's state dict, its files, and how to load them."""
        raise UsageError(
            f"{adapter.where} holds only an adapter, which converts only to a PEFT folder (--to "
            f"hf). To merge it, convert its base model with "
            f"--lora {shlex.quote(str(adapter.where))}."
        )
