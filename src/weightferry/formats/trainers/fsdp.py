"""Trainer's sharded checkpoint as a target. It is read as any other DCP is."""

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
from weightferry.formats.trainers.optimizer import parameters, resuming, writer
from weightferry.model import Model
from weightferry.state_dict import StateDict, cannot_keep_training
from weightferry.storage import Location

_EMBEDDINGS = ("model.embed_tokens.weight", "transformer.wte.weight")


@dataclass(frozen=True)
class _InMemory(HuggingFace):
    """FSDP loads straight into the model, so the tensors need the names that they have there."""

    def write(self, model: Model, findings: Findings) -> StateDict:
        state = super().write(model, findings)
        if not _has_known_names(state):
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
        most, tensors = self.max_shard_size or SHARD_BYTES, state.tensors
        # The loader asks for a tied head under its own name.
        classes = str(state.configs[config.NAME].values.get("architectures"))
        is_tied = parameters.HEAD not in tensors and ("CausalLM" in classes or "LMHead" in classes)
        head = (f"model.{parameters.HEAD}",) if is_tied else ()
        pieces = [
            dcp.Piece(
                f"model.{name}",
                tensor.shape,
                (0,) * len(tensor.shape),
                tensor,
                head if name in _EMBEDDINGS else (),
            )
            for name, tensor in tensors.items()
        ]
        if state.training and _has_stored_experts(state):
            raise cannot_keep_training(
                "transformers fuses this model's experts in memory, and weightferry does not know "
                "their names there."
            )
        files = [
            *(writer.sharded(state, most) if state.training else []),
            *side_files.lay_out(state.files),
            config_file(state),
            *dcp.lay_out(f"{FSDP_WEIGHTS}/", pieces, {}, most),
        ]
        return Output(files)

    def how_to_load(
        self, state: StateDict, model: Model | None, destination: str, findings: Findings
    ) -> str:
        if not _has_known_names(state):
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
        return resuming.call(empty, state.training, destination, resuming.FSDP, findings)


def _has_known_names(state: StateDict) -> bool:
    """Whether we know the names that the model's parameters have in memory."""
    return str(state.configs[config.NAME].values.get("model_type")) in parameters.ORDERS


def _has_stored_experts(state: StateDict) -> bool:
    return any(".experts.0." in name for name in state.tensors)


FSDP = Fsdp()
