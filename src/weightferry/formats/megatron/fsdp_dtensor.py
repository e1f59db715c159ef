"""Reads `fsdp_dtensor`, in which Megatron-FSDP saves each module's tensors under their own keys."""

import re
from copy import copy
from typing import Any

from weightferry.containers import dcp
from weightferry.dialects.megatron import names
from weightferry.dialects.megatron.blocks import RULES
from weightferry.dialects.megatron.parallel import Layout
from weightferry.errors import RefusedError
from weightferry.findings import Findings
from weightferry.formats.megatron import global_keys, non_weights
from weightferry.mapping.wrappers import unwrapped
from weightferry.state_dict import StateDict
from weightferry.storage import Location

NAME = "fsdp_dtensor"

_MODEL, _ARGS = "model.", "args"
_GROUPED_EXPERT = re.compile(r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)(_[wv])?$")
_WHOLE = re.compile(r".*\.(?:weight|bias)\d*")  # the parts of a split tensor have a further ending


def index_in(folder: Location) -> dcp.DistributedCheckpoint | None:
    """None for any other kind of checkpoint."""
    if (folder / global_keys.BACKENDS_FILE).is_file() or not (folder / dcp.INDEX).is_file():
        return None
    index = dcp.DistributedCheckpoint(folder)
    return index if any(key.startswith(f"{_MODEL}module.") for key in index.keys) else None


def common_state(index: dcp.DistributedCheckpoint) -> dict[str, Any]:
    """`args` is one object, unless it was a dictionary: PyTorch saves each value of those apart."""
    if _ARGS in index.keys:
        return {_ARGS: index.object(_ARGS)}
    flat = [key for key in index.keys if key.startswith(f"{_ARGS}.") and not index.is_tensor(key)]
    return {_ARGS: {key.partition(".")[2]: index.object(key) for key in flat}} if flat else {}


def read(index: dcp.DistributedCheckpoint, folder: Location, findings: Findings) -> StateDict:
    of_model = copy(index)
    of_model.keys = [key for key in index.keys if key.startswith(_MODEL)]
    for key in index.keys:
        if group := non_weights.entry_for(key):
            findings.add(group)
    findings.note(
        f"{NAME} stores only the optimizer's masters, the float32 copies of the weights, so those "
        "were taken. If the run computed in bfloat16, --dtype bfloat16 gives the weights that it "
        "ran with."
    )
    return global_keys.read_torch_dist(of_model, folder, findings, rename)


def rename(key: str) -> str:
    name = unwrapped(key.removeprefix(_MODEL)).replace(".experts.local_experts.", ".experts.")
    return _GROUPED_EXPERT.sub(r".experts.\2.\1\3", name)


def require_parts_apart(state: StateDict, layout: Layout) -> None:
    """A fused tensor that was saved whole has its parts in turns, one for each tensor rank."""
    fused = tuple(
        rule.name.rpartition("}")[2].replace("*", "weight") for rule in RULES if rule.tp.by_sections
    )
    for name, tensor in state.tensors.items():
        ranks = layout.etp if names.Name.parse(name).in_experts else layout.tp
        if ranks == 1 or not name.endswith(fused) or not _WHOLE.fullmatch(state.stored_names[name]):
            continue
        down = state.tensors.get(name.replace("linear_fc1", "linear_fc2"))
        if down is tensor or down is None or tensor.shape[:1] != down.shape[1:]:  # it has a gate
            raise RefusedError(
                f"{state.where}: {state.stored_names[name]} fuses several weights, and was saved "
                f"whole from {ranks} tensor ranks, which mixes their rows. Load the checkpoint in "
                "Megatron and save it with --ckpt-format torch_dist."
            )
