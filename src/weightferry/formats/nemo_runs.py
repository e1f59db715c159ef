"""Where a NeMo 1 training run keeps its checkpoints. This only lists folders.

A checkpoint has a name such as `gpt--val_loss=2.31-step=500-consumed_samples=4000.0-last`. It is
a folder of that name, one file NAME.ckpt, or such a file in a folder for each rank.
"""

import re

from weightferry.formats import keys
from weightferry.formats.folders import file_of, folder_of, holds_model
from weightferry.storage import Location

COMMON = "common.pt"
SUFFIX = ".ckpt"
RANK_FOLDER = re.compile(r"mp_rank_\d+|tp_rank_\d+_pp_rank_\d+")
MARKERS = (COMMON, f"*{SUFFIX}", "*step=*", "mp_rank_[0-9]*", "tp_rank_*", "checkpoints")

_STEP = re.compile(r"(?<![a-z])step=(\d{1,18})")


def root_of(location: Location) -> Location:
    """The folder that holds the checkpoints, or the folders of their ranks."""
    folder = folder_of(location)
    if RANK_FOLDER.fullmatch(folder.name):
        return folder.parent
    return folder / "checkpoints" if (folder / "checkpoints").is_dir() else folder


def named_by(location: Location) -> list[Location]:
    """The checkpoints that a location stands for, each as its folder or its first rank's file."""
    if location.name.endswith(SUFFIX) and location.is_file():
        return [location]
    if (folder_of(location) / COMMON).is_file():
        return [folder_of(location)]
    if not location.is_dir():
        return []
    root = root_of(location)
    listed = root.names()
    found = [root / n for n in listed if _STEP.search(n) and (root / n / COMMON).is_file()]
    for folder in (root, *(root / n for n in sorted(filter(RANK_FOLDER.fullmatch, listed))[:1])):
        found += [folder / name for name in folder.names() if name.endswith(SUFFIX)]
    # The moving average of the weights is saved beside a step, and is read only if it is named.
    return [place for place in found if not name_of(place).endswith("-EMA")]


def name_of(checkpoint: Location) -> str:
    return checkpoint.name.removesuffix(SUFFIX)


def step_of(checkpoint: Location) -> int | None:
    match = _STEP.search(checkpoint.name)
    return int(match[1]) if match else None


def is_unfinished(checkpoint: Location) -> bool:
    """NeMo keeps a marker beside a checkpoint for as long as it is being saved."""
    root = checkpoint.parent if checkpoint.is_dir() else root_of(checkpoint)
    return (root / f"{name_of(checkpoint)}-unfinished").exists()


def is_training_checkpoint(location: Location) -> bool:
    """Lightning saves the settings with it. A `.nemo` has them in a file of their own."""
    folder = folder_of(location)
    if location.is_dir() and (holds_model(folder) or (folder / "model_config.yaml").exists()):
        return False
    whole = (place for place in named_by(location) if not is_unfinished(place))
    if (first := next(whole, None)) is None:
        return False
    file = file_of(first, COMMON)
    return keys.mention(file, "hyper_parameters") and keys.mention(file, "encoder_seq_length")
