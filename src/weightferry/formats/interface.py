"""What every format implements, and what passes in and out of it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from weightferry.model import Architecture, Findings, Model
from weightferry.model.restating import untied_if_needed
from weightferry.model.stated import Corrections
from weightferry.plan import OutputFile
from weightferry.storage import Location
from weightferry.units import round_up


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    corrections: Corrections = field(default_factory=Corrections)
    iteration: int | str | None = None
    config: Location | None = None  # in place of the one that the source has
    base: Architecture | None = None  # supplies the settings that the source cannot state
    merges_adapter: bool = False  # whether --lora was given


@dataclass(frozen=True, kw_only=True)
class WriteOptions:
    """Each is None unless the user gave it."""

    model: str | None = None
    max_shard_size: int | None = None
    tp: int | None = None
    pp: int | None = None
    vp: int | None = None
    ep: int | None = None
    etp: int | None = None
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None
    transformer_impl: str | None = None

    @property
    def shard_bytes(self) -> int:
        return self.max_shard_size or 5_000_000_000


class Padding(NamedTuple):
    """What a format that pads its vocabulary knows of the true size."""

    multiples: tuple[int, ...]  # the true size was rounded up to one of these
    at_least: int = 0
    exact: bool = False  # whether `at_least` is the true size
    extra_ids: int = 0  # real rows after the tokenizer's own
    loaded_rows: int = 0  # of the run's model; its loader fills those not stored with zeros

    def explains(self, size: int, stored: int) -> bool:
        return any(round_up(size, multiple) == stored for multiple in (1, *self.multiples))


class DoubtfulLength(NamedTuple):
    """Of a format that often loses `max_position_embeddings`."""

    origin: str  # of the value that the architecture has
    trained: int  # the run's own length, or 0


@dataclass(frozen=True, kw_only=True)
class Source:
    model: Model
    format: str  # as `--to` would name it
    folder: Location  # the one with the settings and, if there is one, weightferry.json
    container: str
    parallelism: dict[str, int] = field(default_factory=dict)
    padding: Padding | None = None
    trained_length: int = 0  # of the sequences on which it computed exactly this architecture
    doubtful_length: DoubtfulLength | None = None


class Output(NamedTuple):
    files: list[OutputFile]  # the last makes the checkpoint loadable
    how_to_load: str
    sidecar_path: str | None = None  # None where the format itself keeps the Hugging Face config


class Format(ABC):
    pads_vocabulary: ClassVar[bool] = False
    write_options: ClassVar[frozenset[str]]  # the fields of `WriteOptions` that apply
    read_options: ClassVar[frozenset[str]] = frozenset()  # likewise, `config` or `iteration`
    config_name: ClassVar[str]  # of the output file that has the settings

    def named(self, name: str) -> "Format":
        """The variant that one of the format's names stands for."""
        return self

    @abstractmethod
    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        """From headers alone."""

    @abstractmethod
    def read_config(self, file: Location, options: ReadOptions, findings: Findings) -> Model:
        """The model that a config file describes, without its weights."""

    def nearest(self, model: Model, options: WriteOptions) -> Architecture:
        """The architecture that converting this model to the format gives it."""
        return untied_if_needed(
            model.architecture, lambda a: self.read_back(replace(model, architecture=a), options)
        )

    @abstractmethod
    def read_back(self, model: Model, options: WriteOptions) -> Architecture:
        """The model's architecture, written in the format's settings and read again."""

    def raise_objections(self, model: Model, findings: Findings) -> None:  # noqa: B027
        """Object to what the format would record and its framework then ignore."""

    @abstractmethod
    def lay_out(
        self, model: Model, options: WriteOptions, destination: str, findings: Findings
    ) -> Output:
        """Plan the files for a model whose architecture is its own `nearest`."""
