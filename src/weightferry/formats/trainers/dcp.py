"""torch.distributed.checkpoint, as Trainer, accelerate, NeMo Automodel and VeOmni save it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from weightferry.containers.dcp import DistributedCheckpoint
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import UsageError
from weightferry.findings import Findings
from weightferry.formats import plain_dcp
from weightferry.formats.trainers import FSDP_WEIGHTS
from weightferry.formats.trainers.format import Joined, TrainerFormat
from weightferry.formats.trainers.optimizer.dcp import find as find_optimizer
from weightferry.storage import Location

_MODEL = "model."
_IN_A_BACKBONE = {"layers", "embed_tokens", "language_model", "encoder", "decoder"}
_BESIDE_A_BACKBONE = {"model", "lm_head"}


@dataclass(frozen=True, kw_only=True)
class Dcp(TrainerFormat):
    name: ClassVar = "dcp"
    container: ClassVar = "torch.distributed.checkpoint"

    def join(self, folder: Location, options: ReadOptions, findings: Findings) -> Joined:
        if (folder / FSDP_WEIGHTS).is_dir():
            folder = folder / FSDP_WEIGHTS
        checkpoint = DistributedCheckpoint(folder)
        if not (weights := plain_dcp.read_weights(checkpoint, findings)):
            raise UsageError(
                f"{folder} holds training state and no weights. Name the folder of the step, "
                f"{folder.parent}."
            )
        _object_to_muon_experts(checkpoint, weights, findings)
        has_other_state = len(weights) < len(checkpoint.keys)
        prefix = _prefix(weights, is_nested=has_other_state or folder.name == FSDP_WEIGHTS)
        tensors = {key.removeprefix(prefix): tensor for key, tensor in weights.items()}
        return Joined(tensors, folder, find_optimizer(folder, checkpoint))


def _prefix(keys: Collection[str], *, is_nested: bool) -> str:
    """The key under which the trainer put the model's state dict, if it put it under one.

    That is nearly always `model`, which is also what most models call their own backbone.
    """
    if nested := next((p for p in plain_dcp.HOLDERS if all(k.startswith(p) for k in keys)), None):
        return nested + _prefix([key.removeprefix(nested) for key in keys], is_nested=True)
    inner = {key.split(".")[1] for key in keys if key.startswith(_MODEL)}
    if inner & _BESIDE_A_BACKBONE:
        return _MODEL
    is_common = all(key.startswith(_MODEL) for key in keys)
    return _MODEL if is_common and (is_nested or not inner & _IN_A_BACKBONE) else ""


def _object_to_muon_experts(
    checkpoint: DistributedCheckpoint, weights: Collection[str], findings: Findings
) -> None:
    """With Muon, VeOmni may cut experts twice on their first axis, and record the wrong order."""
    if not any(".experts." in key and key.endswith(".momentum_buffer") for key in checkpoint.keys):
        return
    for key in (key for key in weights if ".experts." in key):
        corners = checkpoint.corners(key)
        if len(corners) >= 4 and all(len(at) == 3 and not any(at[1:]) for at in corners):
            findings.object_to(
                "expert_order",
                f"Muon trained {key}, and the ranks divide only its experts. If the run had both "
                "expert parallelism and FSDP for the experts, VeOmni has stored them in another "
                "order, which nothing records. Export such a run with VeOmni itself.",
            )
            break


DCP = Dcp()
