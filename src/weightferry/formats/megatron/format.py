"""The three kinds of Megatron checkpoint that we write. Each reads every kind."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from weightferry import side_files
from weightferry.containers import dcp
from weightferry.containers.documents import read_yaml, yaml_bytes
from weightferry.containers.pickling import Global, Instance
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron.dialect import Megatron, MegatronRanks
from weightferry.dialects.megatron.launch.command_line import Paths
from weightferry.dialects.megatron.names import Name
from weightferry.dialects.megatron.parallel import MOST_RANKS, Layout
from weightferry.dialects.megatron.settings.arguments import ARGS
from weightferry.dialects.megatron.settings.model_config import RUN_CONFIG
from weightferry.errors import UsageError
from weightferry.findings import Findings
from weightferry.formats.interface import SHARD_BYTES, Format, Output, Source, Steps
from weightferry.formats.megatron import dist_writer, iterations, reader
from weightferry.mapping.settings import Values
from weightferry.model import Model
from weightferry.plan import OutputFile
from weightferry.side_files import sidecar
from weightferry.state_dict import ConfigFile, StateDict, Training
from weightferry.storage import Location


@dataclass(frozen=True, kw_only=True)
class _MegatronRun(Format):
    """A run's folder, with a tracker file and a folder for each iteration."""

    read_options: ClassVar = frozenset({"iteration"})
    config_name: ClassVar = RUN_CONFIG

    tp: int | None = None
    pp: int | None = None
    vp: int | None = None
    ep: int | None = None
    etp: int | None = None
    first_stage_layers: int | None = None
    last_stage_layers: int | None = None

    @property
    def layout(self) -> Layout:
        sizes = {"tp": self.tp, "pp": self.pp, "vp": self.vp, "ep": self.ep, "etp": self.etp}
        for name, size in sizes.items():
            if size is not None and not 1 <= size <= MOST_RANKS:
                raise UsageError(f"--{name} must be between 1 and {MOST_RANKS}.")
        sizes["etp"] = self.etp or self.tp
        return Layout(
            **{name: size or 1 for name, size in sizes.items()},
            first_stage_layers=self.first_stage_layers,
            last_stage_layers=self.last_stage_layers,
        )

    @property
    @abstractmethod
    def dialect(self) -> Megatron: ...

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        return reader.read(iterations.find(location, options.iteration), options, findings)

    def read_adapter(
        self, location: Location, options: ReadOptions, findings: Findings
    ) -> Source | None:
        return reader.read_adapter(iterations.find(location, options.iteration), findings)

    def read_config(self, file: Location) -> Source:
        state = StateDict(where=file, configs={RUN_CONFIG: ConfigFile(read_yaml(file), file)})
        return Source(state=state, dialect=Megatron(), format="megatron", folder=None)

    def steps(self, run: Location) -> Steps:
        return iterations.steps(run)

    def for_config_alone(self) -> Format:
        """Rank files keep their settings inside, and a run_config.yaml describes the same model."""
        return TORCH_DIST

    def lay_out(self, state: StateDict) -> Output:
        step = _step_of(state)
        folder = f"{_folder_of(state)}/"
        files = [
            *self._weight_files(state, folder),
            *side_files.lay_out(state.files, f"{folder}{reader.SIDE_FILES}/"),
            OutputFile(iterations.TRACKER, str(step or iterations.RELEASE).encode()),
        ]
        return Output(files, sidecar_path=folder + sidecar.NAME)

    def how_to_load(
        self, state: StateDict, model: Model | None, destination: str, findings: Findings
    ) -> str:
        assert model
        weights = f"{destination}/{_folder_of(state)}"
        paths = Paths(destination, weights, f"{weights}/{reader.SIDE_FILES}")
        if training := self._training(state):
            from weightferry.dialects.megatron import resuming

            return resuming.how_to_resume(self.dialect, model, training, paths, findings)
        return self.dialect.how_to_load(model, paths, findings)

    def _training(self, state: StateDict) -> Training | None:
        """The optimizer state as it is written."""
        return state.training

    @abstractmethod
    def _weight_files(self, state: StateDict, folder: str) -> list[OutputFile]: ...


def _step_of(state: StateDict) -> int:
    return state.training.settings.iteration if state.training else 0


def _folder_of(state: StateDict) -> str:
    """In `release` the loader skips optimizer and random state, and every release accepts it."""
    return f"iter_{step:07}" if (step := _step_of(state)) else iterations.RELEASE


def _header(args: Values) -> dict[str, Any]:
    namespace = Instance(Global("argparse", "Namespace"), args)
    return {ARGS: namespace, "checkpoint_version": 3.0, "iteration": 0}


@dataclass(frozen=True, kw_only=True)
class TorchDist(_MegatronRun):
    """The loader reshards it, so a layout only goes into the printed flags."""

    resumes: ClassVar = frozenset({"megatron", "nemo"})

    max_shard_size: int | None = None
    min_lr: float | None = None

    @property
    def dialect(self) -> Megatron:
        return Megatron(layout=self.layout)

    def _training(self, state: StateDict) -> Training | None:
        if self.min_lr is None:
            return state.training
        from weightferry.dialects.megatron import resuming

        return resuming.with_min_lr(state.training, self.min_lr)

    def _weight_files(self, state: StateDict, folder: str) -> list[OutputFile]:
        args, most = state.configs[ARGS].values, self.max_shard_size or SHARD_BYTES
        header, run_config, more = _header(args), state.configs[RUN_CONFIG].values, []
        if training := self._training(state):
            from weightferry.dialects.megatron import resuming

            run_config = resuming.for_bridge(run_config, training.settings)
            experts = any(Name.parse(name).in_experts for name in state.tensors)
            apart = experts and resuming.has_experts_apart(self.layout)
            header = _header(args | resuming.saved_arguments(training.settings))
            header |= resuming.common_state(training.settings, experts_apart=apart)
            more = list(_optimizer_pieces(state, training))
        return [
            *dist_writer.lay_out(state, folder, header, most_file_bytes=most, more=more),
            OutputFile(folder + RUN_CONFIG, yaml_bytes(run_config)),
        ]


def _optimizer_pieces(state: StateDict, training: Training) -> Iterator[dcp.Piece]:
    """Without the distributed optimizer, Megatron looks for the masters under `fp32_param`."""
    for slot, tensors in training.slots.items():
        kind, *others = ("param", "fp32_param") if slot == "master" else (slot,)
        for piece in dist_writer.pieces_of(replace(state, tensors=tensors))[0]:
            key, *also = (f"optimizer.state.{each}.{piece.key}" for each in (kind, *others))
            yield piece._replace(key=key, also=tuple(also))


@dataclass(frozen=True, kw_only=True)
class PerRank(_MegatronRun):
    """A file for each rank, of megatron-core's model or of the legacy one."""

    legacy_model: bool
    transformer_impl: str | None = None

    @property
    def dialect(self) -> MegatronRanks:
        # The legacy model builds Transformer Engine's layers without grouped queries.
        default = "local" if self.legacy_model else "transformer_engine"
        choice = (self.transformer_impl or default).lower().replace("-", "_")
        if choice not in ("transformer_engine", "te", "local"):
            raise UsageError(
                f"--transformer-impl takes transformer_engine or local, not {choice!r}."
            )
        return MegatronRanks(
            layout=self.layout, legacy_model=self.legacy_model, engine=choice != "local"
        )

    def _weight_files(self, state: StateDict, folder: str) -> list[OutputFile]:
        from weightferry.formats.megatron import rank_writer

        header = _header(state.configs[ARGS].values)
        legacy, engine = self.legacy_model, self.dialect.engine
        files = rank_writer.lay_out(
            state, self.layout, folder, header, legacy_model=legacy, engine=engine
        )
        if config := state.configs.get(RUN_CONFIG):
            files.append(OutputFile(folder + RUN_CONFIG, yaml_bytes(config.values)))
        return files


TORCH_DIST = TorchDist()
PER_RANK = PerRank(legacy_model=False)
LEGACY = PerRank(legacy_model=True)
