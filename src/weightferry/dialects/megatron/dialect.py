"""Reads a Megatron state dict into a model, and writes one, whole or divided among ranks."""

from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

from weightferry.containers.documents import json_bytes
from weightferry.dialects.interface import Dialect, ReadOptions
from weightferry.dialects.megatron import adapter, hybrid_names, names, padding, providers, tensors
from weightferry.dialects.megatron.blocks import heads
from weightferry.dialects.megatron.bridge import post_norms, provided
from weightferry.dialects.megatron.bridge.provider import Provider
from weightferry.dialects.megatron.launch import bridge_ranks, command_line, output_limits
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.settings import (
    arguments,
    config_writer,
    model_config,
    pattern,
    rope_limits,
)
from weightferry.dialects.megatron.settings.arguments import ARGS
from weightferry.dialects.megatron.settings.common import within_plain_length
from weightferry.dialects.megatron.settings.model_config import RUN_CONFIG
from weightferry.dialects.megatron.source import qwen_release, run_settings, source_limits
from weightferry.errors import RefusedError, UsageError
from weightferry.findings import Findings
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.adapter import Adapter
from weightferry.side_files import forced_classes
from weightferry.side_files.tokenizer import Tokenizer
from weightferry.side_files.tokenizer_config import portable_with_record
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.tensors import Tensor
from weightferry.tensors.in_memory import InMemory
from weightferry.units import round_up

T = TypeVar("T")

_BORROWED_CLASSES = "LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer"


@dataclass(frozen=True, kw_only=True)
class Megatron(Dialect):
    """Writes whole tensors, as torch_dist holds them. Its loader divides them for any layout."""

    name: ClassVar = "megatron"
    pads_vocabulary: ClassVar = True

    layout: Layout = Layout()  # noqa: RUF009 (it is frozen)
    legacy_model: bool = False
    written_by_us: bool = False  # whether a source's settings were written for the model itself
    checkpoint_version: float = 3.0  # of a source
    was_trained: bool = False  # whether a source has been trained since it was imported

    def read(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        architecture, run = run_settings.read(
            state, options, findings, legacy_model=self.legacy_model, ours=self.written_by_us
        )
        for warning in source_limits.warnings(architecture):
            findings.warn(warning)
        if found := run_settings.provider_of(state, options, findings):
            provider, cfg = found
            provider.report_on_source(architecture, findings, self.was_trained)
            model = provided.read(provider, state, architecture, cfg, findings)
            if self.was_trained:
                provider.objections(model, findings)
        else:
            post_norms.report_on_source(architecture, findings, self.was_trained)
            cfg = run_settings.leading_config(state, options, findings)
            if pattern.is_stated(cfg) or architecture.has_single_blocks:
                state = hybrid_names.with_plain_names(state, pairs=pattern.has_pairs(cfg))
            version = self.checkpoint_version
            model = tensors.read(state, architecture, findings, checkpoint_version=version)
        return replace(qwen_release.with_release(model, cfg), run=run)

    def read_config(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        cfg = model_config.config_in(state.configs[RUN_CONFIG], options, findings)
        a = run_settings.of_bridge(cfg, model_config.vocabulary_size(cfg))
        model = Model(a if self.written_by_us else run_settings.as_computed(a, cfg), {})
        provider = providers.named_in(cfg)
        return provided.with_origin(provider, model, cfg) if provider else model

    def read_adapter(
        self, state: StateDict, base: Model | None, options: ReadOptions, findings: Findings
    ) -> Adapter:
        return adapter.read(state, base, options, findings)

    def read_back(self, model: Model) -> Architecture:
        provider = providers.chosen_for(model.architecture)
        a = within_plain_length(rope_limits.nearest(model.architecture, provider))
        if a.linear_attention_layers or a.kimi_delta_layers:
            a = a.replace(hidden_act="silu")  # their convolutions take no other
        if provider:
            return provided.read_back(provider, a, self._vocabulary_rows(a))
        written = self._model_arguments(a) | self._head_arguments(a)
        held = arguments.TABLE.architecture(
            TypedConfig(written, "the output"), vocab_size=self._vocabulary_rows(a)
        )
        return held.replace(score_bias=a.score_bias) if held.num_labels else held

    def raise_objections(self, model: Model, findings: Findings) -> None:
        output_limits.object_to_latent_norms(model, findings)
        a = model.architecture
        output_limits.object_to_scaling(a, providers.chosen_for(a), findings)
        if provider := self._provider(model):
            provider.objections(model, findings)
        else:
            output_limits.require_attention_last(a)

    def _provider(self, model: Model) -> Provider | None:
        return providers.for_torch_dist(model)

    def write(self, model: Model, findings: Findings) -> StateDict:
        a = model.architecture
        if provider := self._provider(model):
            provided.require_fit(provider, self.layout, a)
            config = ConfigFile({"model": provided.config(provider, model)})
            # Without sizes in `args`, pretrain_gpt.py cannot take it for a plain model.
            args = self._padding_arguments(model) | post_norms.saved_arguments(a)
            return StateDict(
                configs={ARGS: ConfigFile(args), RUN_CONFIG: config},
                tensors=provided.write(provider, model),
                unstacked=provided.unstacked(provider, a),
                files=_side_files(model, findings),
            )
        bridge = ConfigFile({"model": config_writer.for_bridge(model)})
        return StateDict(
            configs={ARGS: self._saved_arguments(model), RUN_CONFIG: bridge},
            tensors=_as_built(tensors.write(model), a),
            unstacked=(names.DECODER,) if a.has_unlike_layers else (),
            files=_side_files(model, findings),
        )

    def how_to_load(self, model: Model, paths: command_line.Paths, findings: Findings) -> str:
        a = model.architecture
        if a.num_labels:
            return command_line.bridge_call_with_score_head(a, paths)
        if provider := self._provider(model):
            call = command_line.bridge_call(paths)
            statement = provided.correction(provider, a, findings)
            return f"model = {call}; {statement}" if statement else call
        command = self._command(model, paths, findings, rank_files=False)
        if not (obstacles := list(output_limits.script_obstacles(a))):
            return command
        findings.warn(
            f"{' '.join(obstacle.reason for obstacle in obstacles)} So load the output with "
            "Megatron-Bridge, which builds the right model from run_config.yaml. To stay with "
            f"Megatron-LM, {' and '.join(obstacle.remedy for obstacle in obstacles)}. "
            f"Then run: {command}"
        )
        return command_line.bridge_call(paths)

    def _command(
        self, model: Model, paths: command_line.Paths, findings: Findings, *, rank_files: bool
    ) -> str:
        guards = output_limits.release_guards(model.architecture, rank_files=rank_files)
        flags = []
        for guard in () if self.legacy_model else guards:
            findings.warn(guard.explanation)
            flags.append(guard.flag)
        return command_line.command(self._arguments(model), flags, model.files, paths)

    def _arguments(self, model: Model) -> Values:
        """Those that a run must be given."""
        return {
            **self._model_arguments(model.architecture),
            **command_line.training_arguments(model, self.layout),
            **self._loading_arguments(model),
        }

    def _saved_arguments(self, model: Model) -> ConfigFile:
        self.layout.require_fit(model.architecture, legacy_model=self.legacy_model)
        values = self._arguments(model) | self._padding_arguments(model)
        values |= self._head_arguments(model.architecture)
        return ConfigFile(command_line.as_saved(values, self.layout, model.dtype))

    def _model_arguments(self, a: Architecture) -> Values:
        return arguments.for_legacy_model(a) if self.legacy_model else arguments.TABLE.write(a)

    def _head_arguments(self, a: Architecture) -> Values:
        return heads.score_arguments(a)

    def _vocabulary_rows(self, a: Architecture) -> int:
        return padding.rows_for_any_tp(a)

    def _padding_arguments(self, model: Model) -> Values:
        """The saved `args` that tell a reader which of the stored rows are padding."""
        size = padding.true_size(model)
        tp = padding.most_padded_tp(size, model.architecture.num_attention_heads)
        return {"vocab_size": size, "make_vocab_size_divisible_by": padding.MULTIPLE * tp}

    def _loading_arguments(self, model: Model) -> Values:
        # Left to pad the tokenizer's size, Megatron could come out below the model's vocabulary.
        rows = padding.rows_at(padding.true_size(model), self.layout.tp)
        experts = model.architecture.num_experts > 0
        chosen = self.layout.arguments(experts=experts) if self.layout != Layout() else {}
        return {"ckpt_format": "torch_dist", "padded_vocab_size": rows, **chosen}


@dataclass(frozen=True, kw_only=True)
class MegatronRanks(Megatron):
    """Writes the shards of each rank, which load at this layout alone."""

    engine: bool = True  # whether the run will use Transformer Engine's layers

    def read_back(self, model: Model) -> Architecture:
        provider = self._provider(model)
        if provider and (self.legacy_model or not self.engine):
            way_out = (
                "use --to megatron-torch" if self.legacy_model else "leave --transformer-impl out"
            )
            raise RefusedError(
                f"Only Megatron-Bridge can build this model, as its {provider.title}, so {way_out}."
            )
        return super().read_back(model)

    def raise_objections(self, model: Model, findings: Findings) -> None:
        super().raise_objections(model, findings)
        if not (self.engine or self.legacy_model):
            output_limits.require_engine(model.architecture)
        if self.legacy_model:
            output_limits.object_to_legacy_rope_base(model.architecture, findings)

    def write(self, model: Model, findings: Findings) -> StateDict:
        if self._is_for_bridge(model):
            return self._write_for_bridge(model, findings)
        a, args = model.architecture, self._saved_arguments(model)
        for limit in output_limits.about_layers(
            a, legacy_model=self.legacy_model, engine=self.engine, tp=self.layout.tp
        ):
            findings.warn(limit)
        for obstacle in output_limits.script_obstacles(a):
            findings.object_to(
                obstacle.feature,
                f"{obstacle.reason} With --to megatron, Megatron-Bridge can load the model. For "
                f"rank files you would have to {obstacle.remedy}.",
            )
        findings.stop_if_refused()
        shards = _as_built(tensors.write_shards(model, self.layout, engine=self.engine), a)
        return StateDict(configs={ARGS: args}, shards=shards, files=_side_files(model, findings))

    def how_to_load(self, model: Model, paths: command_line.Paths, findings: Findings) -> str:
        if not self._is_for_bridge(model):
            return self._command(model, paths, findings, rank_files=True)
        a, provider = model.architecture, self._provider(model)
        has_builder = bool(provider and provider.nesting)
        loading = bridge_ranks.how_to_load(a, self.layout, paths, findings, has_builder=has_builder)
        statement = provider and provided.correction(provider, a, findings)
        return f"{loading}; {statement}" if statement else loading

    def _provider(self, model: Model) -> Provider | None:
        """Never a class that is only preferred, since Megatron-LM's script loads rank files."""
        chosen = providers.chosen_for(model.architecture)
        if chosen and chosen.with_tensor_parallelism and self.layout.tp > 1:
            return chosen.with_tensor_parallelism
        return chosen

    def _is_for_bridge(self, model: Model) -> bool:
        return bool(self._provider(model) or model.architecture.num_labels)

    def _write_for_bridge(self, model: Model, findings: Findings) -> StateDict:
        a = model.architecture
        if self.layout.vp > 1:
            raise UsageError(
                "Virtual stages are not written for a model that only Megatron-Bridge builds. "
                "Leave --vp out."
            )
        padded = {
            "vocab_size": padding.true_size(model),
            "make_vocab_size_divisible_by": self.layout.tp,
        }
        if provider := self._provider(model):
            provided.require_fit(provider, self.layout, a)
            args = provided.as_built(provider, self.layout).arguments(experts=a.num_experts > 0)
            args |= post_norms.saved_arguments(a)
            config = provided.config(provider, model, self.layout)
            shards = provided.write_shards(provider, model, self.layout)
        else:
            args = self._saved_arguments(model).values
            config = config_writer.for_bridge(model) | bridge_ranks.settings(a, self.layout)
            shards = _as_built(tensors.write_shards(model, self.layout, engine=True), a)
        return StateDict(
            configs={ARGS: ConfigFile(args | padded), RUN_CONFIG: ConfigFile({"model": config})},
            shards=shards,
            files=_side_files(model, findings),
        )

    def _head_arguments(self, a: Architecture) -> Values:
        """Only Megatron-Bridge builds a score head, and it has only Transformer Engine's layers."""
        return super()._head_arguments(a) if self.engine and not self.legacy_model else {}

    def _vocabulary_rows(self, a: Architecture) -> int:
        if providers.chosen_for(a) or a.num_labels:  # Bridge pads only if it is told to
            return round_up(a.vocab_size, self.layout.tp)
        return padding.rows_at(a.vocab_size, self.layout.tp)

    def _padding_arguments(self, model: Model) -> Values:
        return {"make_vocab_size_divisible_by": padding.MULTIPLE}

    def _loading_arguments(self, model: Model) -> Values:
        a = model.architecture
        return {
            "ckpt_format": "torch",
            "padded_vocab_size": a.vocab_size,
            "transformer_impl": "transformer_engine" if self.engine else "local",
            **({} if self.engine or self.legacy_model else command_line.for_local_layers(a)),
            "use_legacy_models": self.legacy_model,
            "moe_grouped_gemm": self.engine and a.num_experts > 0,
            **self.layout.arguments(experts=a.num_experts > 0),
        }


def _as_built(named: dict[str, T], a: Architecture) -> dict[str, T]:
    if not a.has_single_blocks:
        return named
    return {hybrid_names.hybrid_name(name, pairs=False): each for name, each in named.items()}


def _side_files(model: Model, findings: Findings) -> dict[str, Tensor]:
    """transformers 5 trusts the class in a tokenizer's config only for some types of model.

    Mistral's and Phi-3's name Llama's class, OLMo 3's GPT-2's and Qwen3.5's Qwen2's. Each of those
    would split text otherwise, unless a config.json beside it has the model's type.
    """
    files = portable_with_record(model.files, findings, model.hf_config)
    tokenizer = Tokenizer(model.files)
    named = str(tokenizer.config.get("tokenizer_class") or model.hf_config.get("tokenizer_class"))
    needs_type = named.startswith(_BORROWED_CLASSES) and model.family not in (None, "llama")
    if not needs_type or forced_classes.would_fail(tokenizer, model.family):
        return files
    return files | {"config.json": InMemory(json_bytes({"model_type": model.family}))}
