"""Finds the folder of one iteration in a training run."""

import re

from weightferry.errors import DamagedError, UsageError, some
from weightferry.formats.folders import folder_of
from weightferry.formats.interface import Steps
from weightferry.storage import Location

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
VERL_WEIGHTS, VERL_MODEL = "dist_ckpt", "huggingface"  # side by side in an actor's folder

_SAVED = re.compile(rf"iter_(\d+)|{RELEASE}")


def saved(run: Location) -> dict[int | str, Location]:
    """By number, or "release", in order."""
    matches = filter(None, map(_SAVED.fullmatch, run.names()))
    return {int(m[1]) if m[1] else RELEASE: run / m[0] for m in matches if (run / m[0]).is_dir()}


def find(location: Location, iteration: int | str | None) -> Location:
    """From the run's folder, an iteration's folder, or anything in that."""
    folder = weights_folder(location)
    iterations = saved(folder)
    if not iterations and not (folder / TRACKER).is_file():
        match = _SAVED.fullmatch(folder.name)
        if iteration is not None and not (
            match and _parse(iteration) == _parse(match[1] or RELEASE)
        ):
            raise UsageError(
                f"{folder} is a single iteration. With --iteration, name the run's folder."
            )
        return folder

    choices = f"Saved iterations: {some(reversed(iterations), 10) or 'none'}."
    if iteration is not None:
        if (chosen := _parse(iteration)) not in iterations:
            raise UsageError(f"{folder} has no iteration {iteration}. {choices}")
    elif (folder / TRACKER).is_file():
        chosen = _parse((folder / TRACKER).read_all(1024).decode("utf-8-sig", "replace"))
        if chosen not in iterations:
            raise DamagedError(
                folder / TRACKER,
                f"it names the iteration {chosen!r}, which is not there",
                f"{choices} Choose one with --iteration.",
            )
    elif len(iterations) == 1:
        (chosen,) = iterations
    else:  # the newest may be half written
        raise UsageError(f"{folder} has no {TRACKER}. {choices} Choose one with --iteration.")
    return iterations[chosen]


def steps(run: Location) -> Steps:
    """Those after the one that the tracker names are unfinished: Megatron updates it last."""
    names = {step: folder.name for step, folder in saved(run).items()} if run.is_dir() else {}
    if not names or not (run / TRACKER).is_file():
        return Steps(names, [])
    latest = find(run, None).name
    last = next(step for step, name in names.items() if name == latest)
    # A run starts from `release`, so every numbered step comes after that.
    later = [s for s in names if isinstance(s, int) and (isinstance(last, str) or s > last)]
    return Steps(names, [names.pop(step) for step in later])


def weights_folder(location: Location) -> Location:
    """That of the run or of the iteration, whichever the user pointed into."""
    folder = folder_of(location)
    if folder.name.startswith("mp_rank_"):
        return folder.parent
    return folder / VERL_WEIGHTS if (folder / VERL_WEIGHTS).is_dir() else folder


def model_beside(folder: Location) -> Location | None:
    """The config and tokenizer that verl saves beside the weights in `folder`."""
    if folder.name == VERL_WEIGHTS and (folder.parent / VERL_MODEL / "config.json").is_file():
        return folder.parent / VERL_MODEL
    return None


def _parse(iteration: int | str) -> int | str:
    text = str(iteration).strip().lower().removeprefix("iter_")
    return int(text) if text.isdecimal() and len(text) < 20 else text
