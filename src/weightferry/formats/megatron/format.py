"""The three kinds of Megatron checkpoint that we write. Each reads every kind."""

import shlex
from abc import abstractmethod
from typing import Any

from weightferry.containers.documents import yaml_bytes
from weightferry.errors import UsageError
from weightferry.formats import side_files, sidecar
from weightferry.formats.interface import Format, Output, ReadOptions, Source, WriteOptions
from weightferry.formats.megatron import (
    arguments,
    command_line,
    config_writer,
    global_keys,
    iterations,
    model_config,
    names,
    output_limits,
    rank_writer,
    reader,
)
from weightferry.formats.megatron.parallel import Layout
from weightferry.formats.megatron.settings import within_plain_length
from weightferry.model import Architecture, Findings, Model
from weightferry.model.settings import Values
from weightferry.model.stated import Stated
from weightferry.plan import OutputFile
from weightferry.storage import Location
from weightferry.tensors import DType, Tensor
from weightferry.units import round_up

# Under this name the loader skips optimizer and random-number state, and every release accepts it.
_FOLDER = f"{iterations.RELEASE}/"
_PARALLEL_OPTIONS = frozenset(
    {"tp", "pp", "vp", "ep", "etp", "first_stage_layers", "last_stage_layers"}
)
_VOCABULARY_MULTIPLE = 128  # Megatron's default


class _Megatron(Format):
    read_options = frozenset({"iteration"})
    pads_vocabulary = True
    legacy_model = False
    config_name = model_config.RUN_CONFIG

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        return reader.read(iterations.find(location, options.iteration), options, findings)

    def read_config(self, file: Location, options: ReadOptions, findings: Findings) -> Model:
        stated = model_config.stated_in(file, options, findings)
        model_config.object_to_custom_code(stated)
        size = model_config.vocabulary_size(stated)
        return Model(model_config.TABLE.architecture(stated, vocab_size=size), {})

    def read_back(self, model: Model, options: WriteOptions) -> Architecture:
        stated = Stated(
            self._model_arguments(within_plain_length(model.architecture)), "the output"
        )
        rows = self._vocabulary_rows(model.architecture, Layout.chosen(options))
        return arguments.TABLE.architecture(stated, vocab_size=rows)

    def lay_out(
        self, model: Model, options: WriteOptions, destination: str, findings: Findings
    ) -> Output:
        a, layout, dtype = model.architecture, Layout.chosen(options), model.dtype
        layout.require_fit(a, legacy_model=self.legacy_model)
        for doubt in output_limits.about_output(a, legacy_model=self.legacy_model):
            findings.note(doubt)
        values = self._model_arguments(a) | {
            "num_experts": a.num_experts or None,
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "bf16": dtype is DType.bfloat16,
            "fp16": dtype is DType.float16,
            **self._run_arguments(a, layout, options),
        }
        header = {
            "args": command_line.namespace(values, layout, dtype),
            "checkpoint_version": 3.0,
            "iteration": 0,
        }
        tensors = names.assembled_tensors(model)
        files = [
            *self._weight_files(tensors, model, header, options),
            *side_files.lay_out(model.files, f"{_FOLDER}{reader.SIDE_FILES}/"),
            OutputFile(iterations.TRACKER, iterations.RELEASE.encode()),
        ]
        if any(map(side_files.is_tokenizer_file, model.files)):
            tokenizer = f"{destination}/{_FOLDER}{reader.SIDE_FILES}"
            values |= {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": tokenizer}
        flags = command_line.flags(values)
        command = f"pretrain_gpt.py --load {shlex.quote(destination)} {flags}"
        return Output(files, command, sidecar_path=_FOLDER + sidecar.NAME)

    def _model_arguments(self, a: Architecture) -> Values:
        return arguments.for_legacy_model(a) if self.legacy_model else arguments.TABLE.write(a)

    @abstractmethod
    def _vocabulary_rows(self, a: Architecture, layout: Layout) -> int: ...

    @abstractmethod
    def _run_arguments(self, a: Architecture, layout: Layout, options: WriteOptions) -> Values:
        """What a run must be given to load this kind, beyond the model's own settings."""

    @abstractmethod
    def _weight_files(
        self,
        tensors: dict[str, Tensor],
        model: Model,
        header: dict[str, Any],
        options: WriteOptions,
    ) -> list[OutputFile]: ...


class TorchDist(_Megatron):
    # The loader reshards, so a layout only goes into the printed flags.
    write_options = _PARALLEL_OPTIONS | {"max_shard_size"}

    def _vocabulary_rows(self, a: Architecture, layout: Layout) -> int:
        return a.vocab_size

    def _run_arguments(self, a: Architecture, layout: Layout, options: WriteOptions) -> Values:
        # Left to pad the tokenizer's size, Megatron could come out below the rows that we store.
        rows = round_up(a.vocab_size, _VOCABULARY_MULTIPLE * layout.tp)
        chosen = layout.arguments(experts=a.num_experts > 0) if layout != Layout() else {}
        return {"ckpt_format": "torch_dist", "padded_vocab_size": rows, **chosen}

    def _weight_files(
        self,
        tensors: dict[str, Tensor],
        model: Model,
        header: dict[str, Any],
        options: WriteOptions,
    ) -> list[OutputFile]:
        a = model.architecture
        config = config_writer.for_bridge(a, model.dtype)
        return [
            *global_keys.lay_out(
                tensors,
                _FOLDER,
                header,
                per_layer=[names.DECODER] if a.dense_layers else [],
                most_file_bytes=options.shard_bytes,
            ),
            OutputFile(_FOLDER + model_config.RUN_CONFIG, yaml_bytes({"model": config})),
        ]


class PerRank(_Megatron):
    write_options = _PARALLEL_OPTIONS | {"transformer_impl"}

    def __init__(self, *, legacy_model: bool) -> None:
        self.legacy_model = legacy_model

    def _vocabulary_rows(self, a: Architecture, layout: Layout) -> int:
        return round_up(a.vocab_size, _VOCABULARY_MULTIPLE * layout.tp)

    def _run_arguments(self, a: Architecture, layout: Layout, options: WriteOptions) -> Values:
        engine = _uses_engine(options)
        return {
            "ckpt_format": "torch",
            "padded_vocab_size": a.vocab_size,
            "transformer_impl": "transformer_engine" if engine else "local",
            "use_legacy_models": self.legacy_model,
            "moe_grouped_gemm": engine and a.num_experts > 0,
            **layout.arguments(experts=a.num_experts > 0),
        }

    def _weight_files(
        self,
        tensors: dict[str, Tensor],
        model: Model,
        header: dict[str, Any],
        options: WriteOptions,
    ) -> list[OutputFile]:
        return rank_writer.lay_out(
            tensors,
            model.architecture,
            Layout.chosen(options),
            _FOLDER,
            header,
            legacy_model=self.legacy_model,
            engine=_uses_engine(options),
        )


def _uses_engine(options: WriteOptions) -> bool:
    choice = (options.transformer_impl or "transformer_engine").lower().replace("-", "_")
    if choice not in ("transformer_engine", "te", "local"):
        raise UsageError(f"--transformer-impl takes transformer_engine or local, not {choice!r}.")
    return choice != "local"


TORCH_DIST = TorchDist()
PER_RANK = PerRank(legacy_model=False)
LEGACY = PerRank(legacy_model=True)
