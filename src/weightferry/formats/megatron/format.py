"""The three kinds of Megatron checkpoint that we write. Each reads every kind."""

import shlex
from abc import abstractmethod
from collections.abc import Sequence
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
    padding,
    rank_writer,
    reader,
)
from weightferry.formats.megatron.output_limits import Guard
from weightferry.formats.megatron.parallel import Layout
from weightferry.formats.megatron.settings import within_plain_length
from weightferry.model import Architecture, Findings, Model
from weightferry.model.settings import Values
from weightferry.model.stated import Stated
from weightferry.plan import OutputFile
from weightferry.storage import Location
from weightferry.tensors import Tensor

# Under this name the loader skips optimizer and random-number state, and every release accepts it.
_FOLDER = f"{iterations.RELEASE}/"
_PARALLEL_OPTIONS = frozenset(
    {"tp", "pp", "vp", "ep", "etp", "first_stage_layers", "last_stage_layers"}
)
_BRIDGE_LOADER = "megatron.bridge.training.model_load_save.load_megatron_model"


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

    def raise_objections(self, model: Model, findings: Findings) -> None:
        output_limits.object_to_latent_norms(model, findings)
        if self.legacy_model:
            output_limits.object_to_legacy_rope_base(model.architecture, findings)

    def lay_out(
        self, model: Model, options: WriteOptions, destination: str, findings: Findings
    ) -> Output:
        a, layout = model.architecture, Layout.chosen(options)
        layout.require_fit(a, legacy_model=self.legacy_model)
        values = {
            **self._model_arguments(a),
            **command_line.training_arguments(model, layout),
            **self._run_arguments(model, layout, options),
        }
        how_to_load = self._how_to_load(model, values, options, destination, findings)
        header = {
            "args": command_line.namespace(values | self._vocabulary(model), layout, model.dtype),
            "checkpoint_version": 3.0,
            "iteration": 0,
        }
        files = [
            *self._weight_files(names.assembled_tensors(model), model, header, options),
            *side_files.lay_out(model.files, f"{_FOLDER}{reader.SIDE_FILES}/"),
            OutputFile(iterations.TRACKER, iterations.RELEASE.encode()),
        ]
        return Output(files, how_to_load, sidecar_path=_FOLDER + sidecar.NAME)

    def _model_arguments(self, a: Architecture) -> Values:
        return arguments.for_legacy_model(a) if self.legacy_model else arguments.TABLE.write(a)

    @abstractmethod
    def _vocabulary_rows(self, a: Architecture, layout: Layout) -> int: ...

    @abstractmethod
    def _vocabulary(self, model: Model) -> Values:
        """The saved `args` that tell a reader which of the stored rows are padding."""

    @abstractmethod
    def _run_arguments(self, model: Model, layout: Layout, options: WriteOptions) -> Values:
        """What a run must be given to load this kind, beyond the model's own settings."""

    @abstractmethod
    def _how_to_load(
        self,
        model: Model,
        values: Values,
        options: WriteOptions,
        destination: str,
        findings: Findings,
    ) -> str: ...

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
        return padding.rows_for_any_tp(a)

    def _vocabulary(self, model: Model) -> Values:
        size = padding.true_size(model)
        tp = padding.most_padded_tp(size, model.architecture.num_attention_heads)
        return {"vocab_size": size, "make_vocab_size_divisible_by": padding.MULTIPLE * tp}

    def _run_arguments(self, model: Model, layout: Layout, options: WriteOptions) -> Values:
        # Left to pad the tokenizer's size, Megatron could come out below the model's vocabulary.
        rows = padding.rows_at(padding.true_size(model), layout.tp)
        experts = model.architecture.num_experts > 0
        chosen = layout.arguments(experts=experts) if layout != Layout() else {}
        return {"ckpt_format": "torch_dist", "padded_vocab_size": rows, **chosen}

    def _how_to_load(
        self,
        model: Model,
        values: Values,
        options: WriteOptions,
        destination: str,
        findings: Findings,
    ) -> str:
        guards = list(output_limits.release_guards(model.architecture, rank_files=False))
        for guard in guards:
            findings.note(guard.explanation)
        command = _command(model, values, destination, guards)
        if not (obstacles := list(output_limits.script_obstacles(model.architecture))):
            return command
        findings.note(
            f"{' '.join(obstacle.reason for obstacle in obstacles)} So load the output with "
            "Megatron-Bridge, which builds the right model from run_config.yaml. To stay with "
            f"Megatron-LM, {' and '.join(obstacle.remedy for obstacle in obstacles)}. "
            f"Then run: {command}"
        )
        return f"{_BRIDGE_LOADER}({destination + '/' + iterations.RELEASE!r})"

    def _weight_files(
        self,
        tensors: dict[str, Tensor],
        model: Model,
        header: dict[str, Any],
        options: WriteOptions,
    ) -> list[OutputFile]:
        a = model.architecture
        config = config_writer.for_bridge(model)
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
        return padding.rows_at(a.vocab_size, layout.tp)

    def _vocabulary(self, model: Model) -> Values:
        return {"make_vocab_size_divisible_by": padding.MULTIPLE}

    def _run_arguments(self, model: Model, layout: Layout, options: WriteOptions) -> Values:
        a, engine = model.architecture, self._uses_engine(options)
        return {
            "ckpt_format": "torch",
            "padded_vocab_size": a.vocab_size,
            "transformer_impl": "transformer_engine" if engine else "local",
            **({} if engine or self.legacy_model else command_line.for_local_layers(a)),
            "use_legacy_models": self.legacy_model,
            "moe_grouped_gemm": engine and a.num_experts > 0,
            **layout.arguments(experts=a.num_experts > 0),
        }

    def _how_to_load(
        self,
        model: Model,
        values: Values,
        options: WriteOptions,
        destination: str,
        findings: Findings,
    ) -> str:
        a, engine, tp = model.architecture, self._uses_engine(options), Layout.chosen(options).tp
        for limit in output_limits.about_layers(
            a, legacy_model=self.legacy_model, engine=engine, tp=tp
        ):
            findings.note(limit)
        for obstacle in output_limits.script_obstacles(a):
            findings.object_to(
                obstacle.feature,
                f"{obstacle.reason} With --to megatron, Megatron-Bridge can load the model. For "
                f"rank files you would have to {obstacle.remedy}.",
            )
        findings.stop_if_refused()
        guards = [] if self.legacy_model else list(output_limits.release_guards(a, rank_files=True))
        for guard in guards:
            findings.note(guard.explanation)
        return _command(model, values, destination, guards)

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
            engine=self._uses_engine(options),
        )

    def _uses_engine(self, options: WriteOptions) -> bool:
        # The legacy model builds Transformer Engine's layers without grouped queries.
        default = "local" if self.legacy_model else "transformer_engine"
        choice = (options.transformer_impl or default).lower().replace("-", "_")
        if choice not in ("transformer_engine", "te", "local"):
            raise UsageError(
                f"--transformer-impl takes transformer_engine or local, not {choice!r}."
            )
        return choice != "local"


def _command(model: Model, values: Values, destination: str, guards: Sequence[Guard]) -> str:
    tokenizer = _tokenizer_arguments(model, f"{destination}/{_FOLDER}{reader.SIDE_FILES}")
    flags = [command_line.flags(values | tokenizer), *(guard.flag for guard in guards)]
    return f"pretrain_gpt.py --load {shlex.quote(destination)} {' '.join(flags)}"


def _tokenizer_arguments(model: Model, folder: str) -> Values:
    if "tokenizer.model" in model.files and "tokenizer_config.json" not in model.files:
        # transformers cannot load a folder with that file alone.
        file = f"{folder}/tokenizer.model"
        return {"tokenizer_type": "SentencePieceTokenizer", "tokenizer_model": file}
    if side_files.of_tokenizer(model.files):
        return {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": folder}
    return {}


TORCH_DIST = TorchDist()
PER_RANK = PerRank(legacy_model=False)
LEGACY = PerRank(legacy_model=True)
