"""Reads what NeMo 1 saves in training, which has its settings under `hyper_parameters`."""

from dataclasses import dataclass, replace
from typing import ClassVar

from weightferry.containers import omegaconf
from weightferry.containers.documents import Document, parsing
from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.nemo.nemo_1 import CONFIG, Nemo1
from weightferry.errors import DamagedError, UsageError, some
from weightferry.findings import Findings
from weightferry.formats import masters, nemo_runs, runs
from weightferry.formats.folders import file_of, folder_of
from weightferry.formats.interface import Source, SourceFormat, Steps
from weightferry.formats.megatron import global_keys
from weightferry.formats.nemo import archive
from weightferry.formats.nemo.format import NEMO
from weightferry.formats.nemo_runs import is_unfinished, name_of, step_of
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location


@dataclass(frozen=True, kw_only=True)
class NemoTraining(SourceFormat):
    """An experiment's folder, its `checkpoints/`, or one checkpoint in that."""

    read_options: ClassVar = frozenset({"iteration"})

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        if options.iteration is None and (final := _final_model(location)):
            return NEMO.read(final, options, findings)
        chosen = _choose(location, options.iteration, findings)
        file = file_of(chosen, nemo_runs.COMMON)
        configs = {CONFIG: ConfigFile(_settings(TorchFile.open(file)), file)}
        if chosen.is_dir():
            state = global_keys.read(chosen, global_keys.index_in(chosen), findings, archive.strip)
            state = replace(state, configs=configs)
        else:
            root = nemo_runs.root_of(chosen)
            state = StateDict(where=root, configs=configs)
            state = archive.with_ranks(state, root, chosen.name, options, findings)
        return Source(
            state=masters.if_wanted(state, options, findings),
            dialect=Nemo1(),
            format="nemo-training",
            folder=folder_of(chosen),
            container="NeMo 1",
        )

    def steps(self, run: Location) -> Steps:
        saved = nemo_runs.named_by(run)
        return Steps(
            {step: name_of(place) for step, place in _whole_by_step(saved).items()},
            [name_of(place) for place in saved if is_unfinished(place)],
        )


def _final_model(location: Location) -> Location | None:
    """The `.nemo` that a run ended with, which lies beside its steps and has the tokenizer."""
    if not location.is_dir():
        return None
    root = nemo_runs.root_of(location)
    found = [name for name in root.names() if name.lower().endswith(".nemo")]
    return root / found[0] if len(found) == 1 else None


def _whole_by_step(saved: list[Location]) -> dict[int, Location]:
    """A step can be there twice: as one of the best, and as the last."""
    steps = ((step_of(place), place) for place in sorted(saved, key=name_of, reverse=True))
    whole = {step: place for step, place in steps if step is not None and not is_unfinished(place)}
    return dict(sorted(whole.items()))


def _choose(location: Location, iteration: int | str | None, findings: Findings) -> Location:
    saved = nemo_runs.named_by(location)
    steps = _whole_by_step(saved)
    choices = runs.choices(steps)
    if iteration is not None:
        chosen = next((p for step, p in steps.items() if str(step) == str(iteration).strip()), None)
        if chosen is None:
            way_out = choices if steps else "Its name has no number of a step."
            raise UsageError(f"{location} has no step {iteration}. {way_out}")
        return chosen
    if steps:
        if len(saved) > 1:
            findings.note(f"Took {steps[max(steps)].name}, the latest complete step. {choices}")
        return steps[max(steps)]
    if len(saved) != 1:
        held = some((place.name for place in saved), 3) or "no checkpoint of NeMo 1"
        raise UsageError(f"{location} holds {held}. Name one .ckpt file, or one step's folder.")
    if is_unfinished(saved[0]):
        raise DamagedError(saved[0], "NeMo marks it as still being saved", "Name another step.")
    return saved[0]


def _settings(file: TorchFile) -> Document:
    """Lightning has saved the model's config both as `hyper_parameters` and as `cfg` in that."""
    with parsing(file.file, "Lightning checkpoint"):
        saved = omegaconf.plain(file.content.get("hyper_parameters"))
    values = saved.get("cfg", saved) if isinstance(saved, dict) else None
    if not isinstance(values, dict):
        raise DamagedError(file.file, "it has no hyper_parameters, which describe the model")
    return {key: value for key, value in values.items() if isinstance(key, str)}


NEMO_TRAINING = NemoTraining()
