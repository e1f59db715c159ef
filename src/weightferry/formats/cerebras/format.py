"""Reads and writes the Model Zoo's two files: a `.mdl` and its params YAML."""

import shlex
from dataclasses import dataclass
from typing import ClassVar

from weightferry import side_files
from weightferry.containers.documents import read_yaml, yaml_bytes
from weightferry.dialects.cerebras.dialect import PARAMS, Cerebras
from weightferry.dialects.cerebras.params import Params, describes_a_model
from weightferry.dialects.cerebras.releases import NEWEST, OLDEST, RELEASES, Release
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import DamagedError, UsageError, some
from weightferry.findings import Findings
from weightferry.formats.cerebras import mdl
from weightferry.formats.interface import Format, Output, Source
from weightferry.model import Model
from weightferry.plan import OutputFile
from weightferry.side_files import sidecar
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location

WEIGHTS = "model.mdl"


@dataclass(frozen=True, kw_only=True)
class ModelZoo(Format):
    """Writes for one release, and reads every release."""

    read_options: ClassVar = frozenset({"config"})
    config_name: ClassVar = PARAMS
    resumes: ClassVar = frozenset({Cerebras.name})

    release: Release | None = None  # without one, the source's is detected and the newest written
    model: str | None = None

    def named(self, name: str) -> Format:
        return ModelZoo(release=NEWEST if name == "cs-current" else Release.parse(name))

    @property
    def dialect(self) -> Cerebras:
        return Cerebras(self.release, family=self.model)

    def takes_state_of(self, dialect: str) -> bool:
        return dialect == Cerebras.name

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        file = _find_weights(location) if location.is_dir() else location
        contents = mdl.read(file)
        beside, inside = _find_params(file, contents, options.config)
        configs = beside + inside
        release = self.release or Release.parse(contents.latest("version"))
        has_oldest_field = "use_rms_norm" in Params.of(*configs[0]).values
        saved_for = release or contents.saver or (OLDEST if has_oldest_field else None)
        saved_training = None
        if "optimizer" in contents.other_sections:
            from weightferry.formats.cerebras.training_state import SavedRun

            saved_training = SavedRun(file, beside or inside, saved_for)
        elif contents.other_sections:
            findings.leave_behind(f"the state of training: {some(contents.other_sections)}")
        state = StateDict(
            where=file,
            configs={str(config.where): config for config in configs},
            tensors=contents.weights,
            files=side_files.collect(file.parent, findings),
            saved_training=saved_training,
        )
        return Source(
            state=state,
            dialect=Cerebras(release, contents.saver),
            format=str(saved_for) if saved_for in RELEASES else Cerebras.name,
            folder=file.parent,
            container=contents.container,
        )

    def read_config(self, file: Location) -> Source:
        state = StateDict(where=file, configs={PARAMS: ConfigFile(read_yaml(file), file)})
        return Source(state=state, dialect=self.dialect, format=Cerebras.name, folder=None)

    def lay_out(self, state: StateDict) -> Output:
        params, release = state.configs[PARAMS].values, self.dialect.release
        run = None
        if state.training:
            from weightferry.formats.cerebras.training_state import to_write

            run, params = to_write(state.training.settings, state, params, release)
        files = [
            OutputFile(PARAMS, yaml_bytes(params)),
            *side_files.lay_out(state.files),
            mdl.lay_out(WEIGHTS, state.tensors, state.links, release, run),
        ]
        return Output(files, sidecar.NAME)

    def how_to_load(
        self, state: StateDict, model: Model | None, destination: str, findings: Findings
    ) -> str:
        release, path = self.dialect.release, f"{destination}/{WEIGHTS}"
        if state.training:
            from weightferry.formats.cerebras.training_state import changes_decay

            if changes_decay(state.training.settings, release):
                findings.warn(
                    "The Model Zoo applies weight decay to RMS norms up to release 2.7, and not "
                    f"from 2.8 on. The run goes on as {release} does it."
                )
            findings.note("Kept the optimizer, the schedulers, the data loader and all the params.")
            return _resume_command(release, f"{destination}/{PARAMS}", path)
        return f"{_loading_module(release)}.load({path!r})"


def _loading_module(release: Release) -> str:
    if release < (2, 0):
        return "torch"
    return "cerebras_pytorch" if release < (2, 2) else "cerebras.pytorch"


def _resume_command(release: Release, params: str, weights: str) -> str:
    older = "python run.py CSX --mode train --params"  # run.py is in the model's folder
    program = "cszoo fit --target_device CSX" if release >= (2, 5) else older
    return f"{program} {shlex.quote(params)} --checkpoint_path {shlex.quote(weights)}"


def _find_weights(folder: Location) -> Location:
    found = [n for n in folder.names() if n.lower().endswith(".mdl") and not n.startswith(".")]
    if len(found) != 1:
        raise UsageError(
            f"{folder} holds {some(found) or 'no .mdl file'}. Name one .mdl file as the source."
        )
    return folder / found[0]


def _find_params(
    file: Location, contents: mdl.Contents, given: Location | None
) -> tuple[list[ConfigFile], list[ConfigFile]]:
    """All that could describe these weights: the files, and those that the checkpoint embeds."""
    if given:
        return [ConfigFile(read_yaml(given), given)], []
    embedded = contents.params()
    inside = []
    if embedded and describes_a_model(embedded):
        inside.append(ConfigFile(embedded, f"the params embedded in {file}"))
    beside = _params_in(file.parent, lenient=bool(inside))
    if beside or inside:
        return beside, inside
    raise UsageError(
        f"{file} has no params inside it and no params YAML beside it. Name one with --config."
    )


def _params_in(folder: Location, *, lenient: bool) -> list[ConfigFile]:
    """The YAML files in a folder that are params. With `lenient`, a damaged one is passed over."""
    found = []
    for name in folder.names():
        if name.lower().endswith((".yaml", ".yml")) and not name.startswith("."):
            try:
                if describes_a_model(document := read_yaml(folder / name)):
                    Params.of(document, folder / name)  # which raises if it is damaged
                    found.append(ConfigFile(document, folder / name))
            except DamagedError:
                if not lenient:
                    raise
    return found


CEREBRAS = ModelZoo()
