"""What the stages hand on to each other about the source."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from weightferry.codecs import Quantisation
from weightferry.containers.documents import Document
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import RefusedError, UsageError, show
from weightferry.findings import Findings
from weightferry.formats.interface import Source
from weightferry.mapping.typed_config import Corrections
from weightferry.model import Model, parameters_by_dtype
from weightferry.model.adapter import Adapter
from weightferry.options import SourceOptions
from weightferry.side_files import sidecar
from weightferry.state_dict import SavedTraining
from weightferry.storage import Location


class Base(NamedTuple):
    """The model that a training run started from."""

    location: Location
    model: Model  # without weights
    from_config: bool  # whether it is a Hugging Face folder, which peft can name as a base
    exported_config: Callable[[], Document] = dict  # of its export, if it is in another format


@dataclass(frozen=True, kw_only=True)
class Request:
    """The user's options for the source, with their addresses looked up."""

    options: SourceOptions = field(default_factory=SourceOptions)
    corrections: Corrections = field(default_factory=Corrections)
    vocab_size: int | None = None
    config: Location | None = None
    base: Base | None = None
    tokenizer: Location | None = None
    lora: Location | None = None
    wants_masters: bool = False
    # A Hugging Face folder that `--base` names. If no family describes it, `base` is None.
    base_folder: Location | None = None


@dataclass(frozen=True, kw_only=True)
class Input:
    """A source on its way through the stages."""

    source: Source
    request: Request
    findings: Findings
    locations: list[Location]  # everything that it was read from
    # None if no family describes the source. It then stays the state dict in `source`.
    known_model: Model | None = None
    why_unknown: str = ""
    as_read: Model | None = None  # before any stage changed it
    read_options: ReadOptions = field(default_factory=ReadOptions)  # that the dialect was given
    quantisation: Quantisation | None = None
    adapter: Adapter | None = None  # if that is all that the source holds
    # For each setting that only weightferry.json has, what the checkpoint itself says.
    stored_features: dict[str, Any] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        assert self.known_model
        return self.known_model

    def with_model(self, model: Model) -> "Input":
        return replace(self, known_model=model)

    def require_family(self, what: str) -> Model:
        """The model, for something that cannot be done with names that we do not understand."""
        if self.known_model is None:
            raise RefusedError(
                f"{what} needs a family. {self.why_unknown} Without one, a checkpoint can be "
                "inspected, compared by name, cast, resharded and copied within its own format. "
                "`weightferry formats` lists the families."
            )
        return self.known_model

    def require_training(self) -> SavedTraining:
        """The optimizer state, for a command that was given --training-state."""
        if (saved := self.source.state.saved_training) is None:
            raise UsageError(
                f"{self.source.where} has no optimizer state that weightferry reads. "
                "Leave out --training-state."
            )
        return saved

    def parameters_by_dtype(self) -> dict[str, int]:
        tensors = self.model.weights if self.known_model else self.source.state.tensors
        return parameters_by_dtype(tensors.values())

    def as_run(self, label: str, accepted: Collection[str], notes: list[str]) -> Model:
        """The model that its own framework computes, which knows nothing of weightferry.json."""
        stored = {name: v for name, v in self.stored_features.items() if name not in accepted}
        for name, value in self.stored_features.items():
            taken = (
                f"That value is taken here too. To use the original, pass --accept {name}."
                if name in stored
                else "Since you accepted that, the original value is taken here."
            )
            notes.append(
                f"{label} keeps its original {name} only in {sidecar.NAME}, which its framework "
                f"does not read. The framework uses {show(value)}. {taken}"
            )
        return replace(self.model, architecture=self.model.architecture.replace(**stored))
