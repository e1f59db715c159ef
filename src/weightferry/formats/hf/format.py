"""Reads and writes a Hugging Face folder, whatever model it holds."""

import shlex
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from weightferry import side_files
from weightferry.containers import safetensors
from weightferry.containers.documents import json_bytes, read_json, require_readable
from weightferry.dialects.hf import (
    adapter_config,
    adapter_summary,
    adapter_writer,
    config,
    value_types,
)
from weightferry.dialects.hf.dialect import HuggingFace
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import DamagedError
from weightferry.findings import Findings
from weightferry.formats.folders import file_of, folder_of
from weightferry.formats.hf import other_files, shards
from weightferry.formats.interface import SHARD_BYTES, Format, Output, Source
from weightferry.model import Model
from weightferry.model.adapter import Adapter
from weightferry.plan import OutputFile
from weightferry.side_files import sidecar
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location
from weightferry.tensors import DType

_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True, kw_only=True)
class HuggingFaceFolder(Format):
    """`config.json` beside safetensors or `pytorch_model.bin`, or a PEFT adapter."""

    read_options: ClassVar = frozenset({"config"})
    config_name: ClassVar = config.NAME
    holds_quantised: ClassVar = True
    resumes: ClassVar = frozenset()

    model: str | None = None
    max_shard_size: int | None = None

    @property
    def dialect(self) -> HuggingFace:
        return HuggingFace(self.model)

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        folder = folder_of(location)
        where = file_of(options.config or folder, config.NAME)
        if not where.is_file() and not options.config and options.base_folder:
            where = options.base_folder / config.NAME
        if where.is_file():
            document = read_json(where)
        elif options.config or not (document := options.base_config()):
            problem = f"it has no {where.name}"
            raise DamagedError(where.parent, problem, "Put the model's config there.")
        named = document.pop(shards.ENTRY_KEY, None)  # the output's files have the usual names
        if location.is_file() and location.name != config.NAME:
            entry = location
        else:
            entry = shards.find(folder, named, where)
            if not options.merges_adapter:
                _object_to_adapter(folder, findings)
        is_spare = partial(config.need_not_store, document)
        tensors, shard_names, unlisted = shards.read(entry, findings, is_spare)

        files = side_files.collect(folder, findings, config=document)
        used = {config.NAME, sidecar.NAME, entry.name, *shard_names}
        used |= {name.partition("/")[0] for name in files}
        others = [name for name in folder.names() if name not in used and not name.startswith(".")]
        other_files.report(others, findings)
        configs = {config.NAME: ConfigFile(document, where)}
        state = StateDict(
            where=folder, configs=configs, tensors=tensors, files=files, unlisted=unlisted
        )
        if any(name.startswith("optimizer") for name in others):
            from weightferry.formats.trainers.optimizer import adam, beside_model

            saved = beside_model.find(adam.Weights(folder, tensors, document))
            state = replace(state, saved_training=saved)
        return _source(
            state, folder, "safetensors" if ".safetensors" in entry.name else "torch.save"
        )

    def read_adapter(
        self, location: Location, options: ReadOptions, findings: Findings
    ) -> Source | None:
        if not _holds_adapter(location, also_beside_a_model=options.wants_adapter):
            return None
        folder = folder_of(location)
        file = folder / adapter_config.NAME
        configs = {adapter_config.NAME: ConfigFile(read_json(file), file)}
        weights = next((folder / n for n in _ADAPTER_WEIGHTS if (folder / n).is_file()), None)
        if weights is None:
            raise DamagedError(folder, f"it has no {' and no '.join(_ADAPTER_WEIGHTS)}")
        state = StateDict(
            where=folder,
            configs=configs,
            tensors=shards.read(weights, findings).tensors,
            files=side_files.collect(folder, findings, tokenizer_only=True),
        )
        return Source(
            state=state,
            dialect=HuggingFace(),
            format="hf",
            folder=folder,
            summarise_adapter=adapter_summary.summarise,
        )

    def read_without_weights(self, location: Location, findings: Findings) -> Source | None:
        folder = location.parent if location.name == config.NAME else location
        if not folder.is_dir() or not (file := folder / config.NAME).is_file():
            return None
        configs = self.read_config(file).state.configs
        files = side_files.collect(folder, findings)
        return _source(StateDict(where=folder, configs=configs, files=files), folder)

    def read_config(self, file: Location) -> Source:
        document = read_json(file)
        document.pop(shards.ENTRY_KEY, None)
        return _source(
            StateDict(where=file, configs={config.NAME: ConfigFile(document, file)}), None
        )

    def with_masters(self, state: StateDict) -> StateDict:
        from weightferry.formats.trainers.optimizer import writer

        return writer.with_masters(state)

    def lay_out(self, state: StateDict) -> Output:
        files = shards.lay_out(state.tensors, self.max_shard_size or SHARD_BYTES)
        if state.training:
            from weightferry.formats.trainers.optimizer import writer

            files += writer.whole(state)
        return Output([*files, *side_files.lay_out(state.files), config_file(state)])

    def how_to_load(
        self, state: StateDict, model: Model | None, destination: str, findings: Findings
    ) -> str:
        call = config.loading_call(state.configs[config.NAME].values, destination)
        if not state.training:
            return call
        from weightferry.formats.trainers.optimizer import resuming

        return resuming.call(call, state, destination, {}, findings)

    def lay_out_adapter(
        self,
        adapter: Adapter,
        base: Model,
        dtype: DType | None,
        destination: str,
        findings: Findings,
    ) -> tuple[StateDict, Output, str]:
        state = adapter_writer.write(adapter, base, self.model, dtype, findings)
        files = [
            safetensors.lay_out(_ADAPTER_WEIGHTS[0], state.tensors),
            *side_files.lay_out(state.files),
            OutputFile(adapter_config.NAME, json_bytes(state.configs[adapter_config.NAME].values)),
        ]
        return state, Output(files), f"peft.PeftModel.from_pretrained(base, {destination!r})"


def config_file(state: StateDict) -> OutputFile:
    settings = state.configs[config.NAME]
    # A codec has put the source's quantization_config back since the dialect typed the rest.
    values = value_types.where_possible(settings.values) if settings.is_new else settings.values
    text = json_bytes(values, sort=settings.is_new)  # a copy keeps its order
    return OutputFile(config.NAME, require_readable(config.NAME, text))


def _source(state: StateDict, folder: Location | None, container: str = "") -> Source:
    return Source(
        state=state, dialect=HuggingFace(), format="hf", folder=folder, container=container
    )


def _holds_adapter(location: Location, *, also_beside_a_model: bool) -> bool:
    if not location.is_dir():
        return location.name in (adapter_config.NAME, *_ADAPTER_WEIGHTS)
    names = location.names()
    has_model = any(name.startswith(("model.", "pytorch_model.")) for name in names)
    return adapter_config.NAME in names and (also_beside_a_model or not has_model)


def _object_to_adapter(folder: Location, findings: Findings) -> None:
    if adapter_config.NAME in folder.names():
        findings.object_to(
            "adapter_config",
            f"{folder} holds an adapter beside the model. transformers applies it if peft is "
            "installed, and the output would lack it. If the weights do not contain it yet, "
            f"merge it with --lora {shlex.quote(str(folder))}.",
        )


HUGGING_FACE = HuggingFaceFolder()
