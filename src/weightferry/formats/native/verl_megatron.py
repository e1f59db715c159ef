"""An actor that verl trained with Megatron. Its options decide which folder has the weights.

They are Megatron's in `dist_ckpt/`, or transformers' in `huggingface/`, and then `dist_ckpt/` may
have only the optimizer's state. Later releases of verl keep both folders under `model/`.
"""

from dataclasses import dataclass

from weightferry.containers import dcp
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron.blocks.embedding import EMBEDDING
from weightferry.dialects.megatron.source import overrides
from weightferry.errors import RefusedError
from weightferry.findings import Findings
from weightferry.formats.folders import holds_model
from weightferry.formats.hf.format import HUGGING_FACE
from weightferry.formats.interface import Source, SourceFormat
from weightferry.formats.megatron import reader
from weightferry.formats.megatron.iterations import VERL_MODEL, VERL_WEIGHTS
from weightferry.mapping.typed_config import TypedConfig
from weightferry.mapping.wrappers import unwrapped
from weightferry.state_dict import ConfigFile
from weightferry.storage import Location


@dataclass(frozen=True, kw_only=True)
class VerlMegatron(SourceFormat):
    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        weights, exported = _root(location) / VERL_WEIGHTS, _root(location) / VERL_MODEL
        if weights.is_dir() and not (exported.is_dir() and holds_model(exported)):
            return reader.read(weights, options, findings)
        stored = dcp.DistributedCheckpoint(weights).keys if (weights / dcp.INDEX).is_file() else []
        if EMBEDDING in map(unwrapped, stored):
            return reader.read(weights, options, findings)
        if any(".adapter." in key for key in stored):
            raise RefusedError(
                f"{location} is of a LoRA run, with its adapter in {weights} and nothing that "
                "records its alpha. Have verl save the adapter for peft, and convert that."
            )
        source = HUGGING_FACE.read(exported, options, findings)
        if saved := reader.verl_config(_root(location)):
            _compare_with_run(source, saved, options, findings)
        return source

    def read_adapter(
        self, location: Location, options: ReadOptions, findings: Findings
    ) -> Source | None:
        folder = _root(location) / VERL_MODEL / "adapter"
        return HUGGING_FACE.read_adapter(folder, options, findings) if folder.is_dir() else None


def _compare_with_run(
    source: Source, saved: ConfigFile, options: ReadOptions, findings: Findings
) -> None:
    """verl exports the base's config, whatever the run changed."""
    if source.dialect.why_unknown(source.state, options, findings.copy()):
        return
    base = source.dialect.read_config(source.state, options, findings.copy()).architecture
    file = TypedConfig({}, saved.where, findings, options.corrections)
    overrides.object_to_changes(base, overrides.of_verl(base, saved.values), file)


def _root(actor: Location) -> Location:
    return actor / "model" if (actor / "model").is_dir() else actor


VERL_MEGATRON = VerlMegatron()
