"""Notices a model that ModelOpt changed. Megatron applies those changes again when it loads one."""

from typing import Any

from weightferry.containers.torch_file import TorchFile
from weightferry.findings import Findings
from weightferry.formats.megatron.global_keys import COMMON
from weightferry.storage import Location

_STATE = "modelopt_state"


def check_folder(weights: Location, findings: Findings) -> None:
    """Beside torch_dist and zarr, the state is a checkpoint of its own."""
    if (weights / _STATE).exists():
        file = weights / _STATE / COMMON
        _check(TorchFile.open(file).content if file.is_file() else None, weights, findings)


def check_rank_file(archive: TorchFile, findings: Findings) -> None:
    if isinstance(archive.content, dict) and archive.content.get(_STATE):
        _check(archive.content[_STATE], archive.file, findings)


def _check(state: Any, where: Location, findings: Findings) -> None:
    match state:
        case {"modelopt_state_dict": [] | [["kd_loss", _]]}:  # distilling changes only the training
            return
    findings.object_to(
        "modelopt_state",
        f"{where} has a modelopt_state, so ModelOpt changed the model, perhaps by quantising "
        "it. The output would have only the plain weights.",
    )
