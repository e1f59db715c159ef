"""Finds one saved step in a training run, before anything is known of the step's format.

Megatron's `iter_*` folders are a part of its format, which chooses among them itself.
"""

import re
from collections.abc import Reversible
from typing import NamedTuple

from weightferry.errors import DamagedError, UsageError, some
from weightferry.findings import Findings
from weightferry.formats.folders import holds_model
from weightferry.formats.interface import Steps
from weightferry.storage import Location

# As Trainer, accelerate, DeepSpeed, verl, VeOmni, torchtitan and NeMo Automodel name a step.
_STEP = re.compile(r"(?:checkpoint[-_]|global_step_?|step[-_]|epoch_\d+_step_)(\d{1,18})")
_MEGATRON_STEP = re.compile(r"iter_\d+|release")
_HOLDERS_OF_STEPS = ("checkpoints", "checkpoint")  # some trainers put the steps one level down
# DeepSpeed and verl name the newest whole step in one of these files.
_TRACKERS = ("latest", "latest_checkpointed_iteration.txt")
_MOST_TRACKER_BYTES = 1024
# The other trainers write one of these last in each step.
_LAST_FILES = ("trainer_state.json", ".metadata", "model/.metadata", "optim/.metadata")
_POLICY = "actor"  # the model that a step of verl is trained for
_WEIGHTS = "model"  # NeMo Automodel has this folder in a step, beside `optim`
_DEEPEST_WEIGHTS = 3  # levels below a step's folder, as in actor/dist_ckpt/.metadata


class Found(NamedTuple):
    """The folder of the step that was chosen."""

    location: Location
    iteration: int | str | None  # what is left of `--iteration` for the format to apply


def find(location: Location, iteration: int | str | None, findings: Findings) -> Found:
    """The step that a run stands for. Any other location comes back as it is."""
    run, saved = _saved(location)
    if iteration is not None and saved:
        if (number := _number(iteration)) not in saved:
            raise UsageError(f"{run} has no step {iteration}. {choices(saved)}")
        return find(run / saved[number], None, findings)
    if iteration is not None and _number(iteration) in _steps_around(location):
        return find(location, None, findings)
    if iteration is not None or not location.is_dir():
        return Found(location, iteration)
    # A run may hold the model that it ended with, beside its steps.
    if holds_model(location) or any(name.endswith(".safetensors") for name in location.names()):
        return Found(location, None)
    if name := _newest(run, saved):
        if len(saved) > 1:
            findings.note(f"Took {name}, the latest complete step. {choices(saved)}")
        return find(run / name, None, findings)
    if (location / _POLICY).is_dir():
        if (location / "critic").is_dir():
            findings.leave_behind(f"the critic, which {location / 'critic'} holds")
        return Found(location / _POLICY, None)
    if (location / _WEIGHTS).is_dir() and (is_step(location) or (location / "optim").is_dir()):
        return Found(location / _WEIGHTS, None)
    return Found(location, None)


def steps(location: Location) -> Steps:
    """For `--iteration all`. There are none unless the location is such a run."""
    run, saved = _saved(location)
    if not saved:
        return Steps({}, [])
    newest = _newest(run, saved)
    last = next((number for number, name in saved.items() if name == newest), max(saved))
    return Steps(
        {number: name for number, name in saved.items() if number <= last},
        [name for number, name in saved.items() if number > last],
    )


def is_step(folder: Location) -> bool:
    return bool(_STEP.fullmatch(folder.name))


def holds_steps(folder: Location) -> bool:
    return folder.name in _HOLDERS_OF_STEPS


def deepspeed_step(folder: Location) -> Location | None:
    """The folder in `folder` that DeepSpeed saved last, if there is one."""
    tracker = _tracker(folder) if (folder / "latest").is_file() else None
    if tracker and tracker[1] in folder.names() and (folder / tracker[1]).is_dir():
        return folder / tracker[1]
    return None


def is_tracked(folder: Location) -> bool:
    """Whether it is the step that DeepSpeed saved last, which may have any name."""
    step = deepspeed_step(folder.parent)
    return step is not None and step.name == folder.name


def _tracker(run: Location) -> tuple[Location, str] | None:
    """The file that names the newest whole step, and what it says."""
    for file in (run / name for name in _TRACKERS):
        if file.is_file() and file.size <= _MOST_TRACKER_BYTES:
            return file, file.read(0, file.size).decode("utf-8-sig", "replace").strip()
    return None


def _saved(location: Location) -> tuple[Location, dict[int, str]]:
    """The folder that holds the steps, and their names in the order of their numbers."""
    names = location.names() if location.is_dir() else []
    if not any(map(_MEGATRON_STEP.fullmatch, names)):
        for run in (location, *(location / n for n in _HOLDERS_OF_STEPS if n in names)):
            matches = map(_STEP.fullmatch, run.names() if run.is_dir() else [])
            if saved := {int(m[1]): m[0] for m in matches if m and (run / m[0]).is_dir()}:
                return run, dict(sorted(saved.items()))
    return location, {}


def _newest(run: Location, saved: dict[int, str]) -> str | None:
    """The name of the last step that is whole."""
    if step := deepspeed_step(run):
        return step.name
    if tracker := _tracker(run):
        file, text = tracker
        if saved and _number(text) not in saved:
            problem = f"it names the step {text!r}, which is not there"
            raise DamagedError(file, problem, choices(saved))
        return saved.get(_number(text))
    names = list(saved.values())
    signs = [sign for sign in _LAST_FILES if names and (run / names[0] / sign).is_file()]
    whole = (n for n in reversed(names) if all((run / n / sign).is_file() for sign in signs))
    return next(whole, None)


def _steps_around(location: Location) -> list[int]:
    """The numbers of the steps that the location is, or lies in."""
    numbers = []
    if location.is_dir() and any(map(_MEGATRON_STEP.fullmatch, location.names())):
        return []
    for _ in range(_DEEPEST_WEIGHTS + 1):
        if match := _STEP.fullmatch(location.name):
            numbers.append(int(match[1]))
        location = location.parent
    return numbers


def _number(iteration: int | str) -> int:
    """From a number or a step's name. Anything else gives -1, which no step has."""
    text = str(iteration).strip().lower()
    match = _STEP.fullmatch(text) or re.fullmatch(r"(\d{1,18})", text)
    return int(match[1]) if match else -1


def choices(numbers: Reversible[int]) -> str:
    return f"Saved steps: {some(reversed(numbers), 10)}. Choose one with --iteration."
