"""Trainer's sharded checkpoint as a target. It is read as any other DCP is."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar

from weightferry import side_files
from weightferry.containers import dcp
from weightferry.dialects.hf import config
from weightferry.dialects.hf.dialect import HuggingFace
from weightferry.findings import Findings
from weightferry.formats.hf.format import HUGGING_FACE, config_file
from weightferry.formats.interface import SHARD_BYTES, Format, Output, Source
from weightferry.formats.trainers import FSDP_WEIGHTS
from weightferry.formats.trainers.dcp import Dcp
from weightferry.formats.trainers.optimizer import resuming, writer
from weightferry.formats.trainers.optimizer.parameters import HEAD
from weightferry.model import Model
from weightferry.state_dict import StateDict, cannot_keep_training
from weightferry.storage import Location

_EMBEDDINGS = re.compile(
    r"(model\.(language_model\.)?(embed_tokens|embeddings)|transformer\.wte)\.weight"
)
_WITH_HEAD = re.compile("CausalLM|LMHead|ConditionalGeneration")


@dataclass(frozen=True)
class _InMemory(HuggingFace):
    """FSDP loads straight into the model, so the tensors need the names that they have there."""

    def write(self, model: Model, findings: Findings) -> StateDict:
        state = super().write(model, findings)
        if not (parameters := writer.parameters_of(state)).are_known:
            return state
        return replace(state, tensors=parameters.fused(state.tensors))


@dataclass(frozen=True, kw_only=True)
class Fsdp(Dcp, Format):
    """Each tensor is one chunk, so any number of ranks can load it."""

    name: ClassVar = "fsdp"
    config_name: ClassVar = config.NAME
    resumes: ClassVar = frozenset()

    model: str | None = None
    max_shard_size: int | None = None

    @property
    def dialect(self) -> HuggingFace:
        return _InMemory(self.model)

    def read_config(self, file: Location) -> Source:
        return HUGGING_FACE.read_config(file)

    def read_without_weights(self, location: Location, findings: Findings) -> Source | None:
        return HUGGING_FACE.read_without_weights(location, findings)

    def for_config_alone(self) -> Format:
        return replace(HUGGING_FACE, model=self.model)

    def with_masters(self, state: StateDict) -> StateDict:
        return writer.with_masters(state)

    def lay_out(self, state: StateDict) -> Output:
        if state.training and _has_stored_experts(state):
            raise cannot_keep_training(
                "transformers fuses this model's experts in memory, and weightferry does not know "
                "their names there."
            )
        most = self.max_shard_size or SHARD_BYTES
        files = [
            *(writer.sharded(state, most) if state.training else []),
            *side_files.lay_out(state.files),
            config_file(state),
            *dcp.lay_out(f"{FSDP_WEIGHTS}/", _pieces(state), {}, most),
        ]
        return Output(files)

    def how_to_load(
        self, state: StateDict, model: Model | None, destination: str, findings: Findings
    ) -> str:
        if not writer.parameters_of(state).are_known:
            findings.warn(
                "The tensors have the names of Hugging Face's files. If transformers renames this "
                "model's tensors as it loads them, FSDP will report missing keys."
            )
        if not state.training:
            plugin = "accelerator.state.fsdp_plugin"
            return (
                f"accelerate.utils.load_fsdp_model({plugin}, accelerator, model, {destination!r})"
            )
        call = config.loading_call(state.configs[config.NAME].values, destination)
        loader, _, arguments = call.partition(".from_pretrained")
        build = "from_config" if ".Auto" in loader else "_from_config"
        empty = f"{loader}.{build}(transformers.AutoConfig.from_pretrained{arguments})"
        return resuming.call(empty, state, destination, resuming.FSDP, findings)


def _pieces(state: StateDict) -> list[dcp.Piece]:
    """The loader asks for a tied head under its own name, so the embedding has both."""
    classes = str(state.configs[config.NAME].values.get("architectures"))
    is_tied = HEAD not in state.tensors and _WITH_HEAD.search(classes)
    pieces = []
    for name, tensor in state.tensors.items():
        also = (f"model.{HEAD}",) if is_tied and _EMBEDDINGS.fullmatch(name) else ()
        pieces.append(writer.whole_piece(f"model.{name}", tensor)._replace(also=also))
    return pieces


def _has_stored_experts(state: StateDict) -> bool:
    return any(".experts.0." in name for name in state.tensors)


FSDP = Fsdp()
