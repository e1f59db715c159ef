"""The optimizer in a folder where Trainer has also saved the whole model."""

from functools import partial

from weightferry.formats.trainers.optimizer import dcp
from weightferry.formats.trainers.optimizer.adam import SavedAdam, Weights
from weightferry.formats.trainers.optimizer.whole import WholeAdam


def find(weights: Weights) -> SavedAdam | None:
    files = (weights.folder / name for name in ("optimizer.pt", "optimizer.bin"))
    file = next((file for file in files if file.is_file()), None)
    opener = (
        partial(WholeAdam, file) if file else dcp.in_folder(weights.folder / dcp.TRAINERS_FOLDER)
    )
    return opener(weights) if opener else None
