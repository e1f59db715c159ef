"""What the trainers' formats share: all that follows once their ranks are joined."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from weightferry.containers.documents import Document
from weightferry.dialects.hf import adapter_summary, config
from weightferry.dialects.hf.dialect import HuggingFace
from weightferry.dialects.interface import ReadOptions
from weightferry.findings import OPTIMIZER_STATE, Findings
from weightferry.formats.folders import folder_of
from weightferry.formats.interface import Source, SourceFormat
from weightferry.formats.trainers import lora, model_files
from weightferry.formats.trainers.optimizer.adam import Opener, Weights
from weightferry.formats.trainers.optimizer.parameters import HEAD
from weightferry.mapping.wrappers import without_wrappers
from weightferry.plan import Check
from weightferry.state_dict import StateDict
from weightferry.storage import Location
from weightferry.tensors import Tensor

_TRL_PREFIX = "pretrained_model."  # TRL holds a model under this name, beside its value head


class Joined(NamedTuple):
    """A step's whole tensors, under the names that the model had in training."""

    tensors: dict[str, Tensor]
    folder: Location  # of the files that hold them
    optimizer: Opener | None = None


@dataclass(frozen=True, kw_only=True)
class TrainerFormat(SourceFormat):
    """A subclass only joins the ranks. It needs to know nothing of the architecture."""

    read_options: ClassVar = frozenset({"config"})
    name: ClassVar[str]
    container: ClassVar[str]

    @abstractmethod
    def join(self, folder: Location, options: ReadOptions, findings: Findings) -> Joined: ...

    def check_against(self, document: Document, joined: Joined) -> None:
        """For files that cannot themselves show that a rank is missing."""

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        joined = self.join(folder_of(location), options, findings)
        folder = joined.folder
        tensors, adapter = lora.split(_plain(joined), folder)
        if adapter and joined.optimizer:
            findings.add(OPTIMIZER_STATE)
        if adapter and not tensors:
            return self._adapter(adapter, folder, findings)
        settings, files = model_files.find(folder, tensors, options, findings)
        self.check_against(settings.values | dict(options.corrections.values), joined)
        state = StateDict(
            where=folder, configs={config.NAME: settings}, tensors=tensors, files=files
        )
        if HuggingFace().why_unknown(state, options, findings.copy()):
            state = replace(state, tensors=_without_tied_head(tensors, settings.values, findings))
        if joined.optimizer and not adapter:
            saved = joined.optimizer(Weights(folder, state.tensors, settings.values))
            state = replace(state, saved_training=saved)
        return replace(self._source(state, folder), lora=folder if adapter else None)

    def read_adapter(
        self, location: Location, options: ReadOptions, findings: Findings
    ) -> Source | None:
        if not options.wants_adapter:  # `read` finds out, without joining the ranks twice
            return None
        joined = self.join(folder_of(location), options, findings)
        adapter = lora.split(_plain(joined), joined.folder)[1]
        return self._adapter(adapter, joined.folder, findings) if adapter else None

    def _adapter(self, tensors: dict[str, Tensor], folder: Location, findings: Findings) -> Source:
        state = lora.state_dict(tensors, folder, findings)
        return replace(self._source(state, folder), summarise_adapter=adapter_summary.summarise)

    def _source(self, state: StateDict, folder: Location) -> Source:
        return Source(
            state=state,
            dialect=HuggingFace(),
            format=self.name,
            folder=folder,
            container=self.container,
            takes_base=True,
        )


def _plain(joined: Joined) -> dict[str, Tensor]:
    """The tensors without the names of the modules that wrapped the model in training."""
    names = without_wrappers(joined.tensors, joined.folder, known_family=False)
    prefix = _TRL_PREFIX if any(name.startswith("v_head.") for name in names) else ""
    return {name.removeprefix(prefix): joined.tensors[key] for name, key in names.items()}


def _without_tied_head(
    tensors: dict[str, Tensor], document: Document, findings: Findings
) -> dict[str, Tensor]:
    """Trainers store a tied head a second time, and transformers does not.

    Without a family, only the data can say which tensor it is tied to. The first rows choose, and
    the whole tensors are compared later.
    """
    head = tensors.get(HEAD)
    if document.get("tie_word_embeddings") is not True or not head or len(head.shape) != 2:
        return tensors

    def first_row(tensor: Tensor) -> bytes:
        return tensor.narrow(0, 0, min(1, tensor.shape[0])).read().tobytes()

    for name, tensor in tensors.items():
        is_alike = name != HEAD and (tensor.shape, tensor.dtype) == (head.shape, head.dtype)
        if is_alike and (tensor is head or first_row(tensor) == first_row(head)):
            if tensor is not head:
                complaint = (
                    f"The config ties {HEAD} to {name}, but they differ. To keep both, set "
                    "tie_word_embeddings to false in the config."
                )
                findings.checks.append(Check(tensor, head, complaint))
            return {key: value for key, value in tensors.items() if key != HEAD}
    return tensors
