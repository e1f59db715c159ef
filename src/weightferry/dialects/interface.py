"""What every dialect implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

from weightferry.containers.documents import Document
from weightferry.findings import Findings
from weightferry.mapping.typed_config import Corrections
from weightferry.model import Architecture, Model, edits
from weightferry.model.adapter import Adapter
from weightferry.state_dict import StateDict
from weightferry.storage import Location

# Models with latent attention are released with epsilons up to this one. For those, the weights
# decide whether two frameworks compute the same (pipeline/latent_norms.py).
RELEASED_NORM_EPS = 1e-5


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What the user has said about the source."""

    corrections: Corrections = field(default_factory=Corrections)  # --set
    iteration: int | str | None = None
    config: Location | None = None  # in place of the one that the source has
    base: Architecture | None = None  # supplies the settings that the source cannot state
    base_folder: Location | None = None  # what --base names, if that is a Hugging Face folder
    base_config: Callable[[], Document] = dict  # of a base in another format, as it is exported
    wants_masters: bool = False  # whether to take an optimizer's float32 copies of the weights
    text_only: bool = False  # whether a tower will be left out
    merges_adapter: bool = False  # whether --lora was given
    wants_adapter: bool = False  # whether this is the location that --lora names


class Dialect(ABC):
    """Maps one ecosystem's names for tensors and settings to a `Model`, and back.

    A format makes the instance, and tells it what only the files or the user's options can say,
    such as the release.
    """

    name: ClassVar[str]
    pads_vocabulary: ClassVar[bool] = False
    # Whether an adapter records the architecture of the model that it was trained on.
    adapters_record_base: ClassVar[bool] = True
    # Whether its framework gives the norms inside latent attention an epsilon of their own.
    fixes_latent_norms: ClassVar[bool] = False

    def why_unknown(self, state: StateDict, options: ReadOptions, findings: Findings) -> str | None:
        """Why no family describes this checkpoint, or None if `read` can make a model of it."""
        return None

    @abstractmethod
    def read(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        """Every setting and tensor is used, is known to be harmless, or stops the run."""

    @abstractmethod
    def read_config(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        """The model that the settings describe, without weights."""

    def read_adapter(
        self, state: StateDict, base: Model | None, options: ReadOptions, findings: Findings
    ) -> Adapter:
        """Only a dialect whose formats can hold an adapter is asked for one."""
        raise NotImplementedError

    @abstractmethod
    def read_back(self, model: Model) -> Architecture:
        """The model's architecture, written in this dialect's settings and read again.

        What comes back changed is what the dialect cannot hold, so it needs no list of that.
        """

    def nearest(self, model: Model) -> Architecture:
        """The architecture that converting this model to the dialect gives it."""
        return edits.nearest(
            model.architecture, lambda a: self.read_back(replace(model, architecture=a))
        )

    def raise_objections(self, model: Model, findings: Findings) -> None:  # noqa: B027
        """Object to what the dialect would record and its framework would then ignore."""

    def without_head(self, model: Model, findings: Findings) -> Model:
        """For `--model FAMILY-headless`. A dialect that has no bare models keeps the head."""
        return model

    def note_what_is_missing(self, model: Model, *, is_export: bool, findings: Findings) -> None:  # noqa: B027
        """Say which side files a user of the output would miss."""

    @abstractmethod
    def write(self, model: Model, findings: Findings) -> StateDict:
        """For a model whose architecture is its own `nearest`."""
