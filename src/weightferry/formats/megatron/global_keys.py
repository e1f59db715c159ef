"""Reads the keys of torch_dist and zarr, in which layers and experts may be extra leading axes."""

import re
from collections.abc import Callable, Mapping

from weightferry.containers import dcp
from weightferry.containers.documents import read_json
from weightferry.dialects.megatron import names
from weightferry.dialects.megatron.adapter import ALL_EXPERTS
from weightferry.dialects.megatron.names import Name
from weightferry.errors import DamagedError, RefusedError, show
from weightferry.findings import Findings
from weightferry.formats.megatron import engine_names, non_weights
from weightferry.model.features import MOST_EXPERTS
from weightferry.state_dict import StateDict
from weightferry.storage import Location
from weightferry.tensors import Tensor, concat

COMMON = "common.pt"
COMMON_STATE = "common_state/shard_0_1"
BACKENDS_FILE = "metadata.json"

Rename = Callable[[str], str]  # takes a framework's prefix off a key

STACKED_EXPERTS = ".experts.experts."
_SINGLETON_HALF = re.compile(r"(.*\.(?:weight|bias))_([wv])")


def index_in(folder: Location) -> dcp.DistributedCheckpoint | None:
    """That of torch_dist, or None for zarr."""
    file = folder / BACKENDS_FILE
    if not file.is_file():
        problem = f"it has no {BACKENDS_FILE}, which is written last, so it may be half written"
        raise DamagedError(folder, problem)
    if (backend := read_json(file).get("sharded_backend")) is None:
        raise DamagedError(file, "it names no sharded_backend")
    if backend not in ("torch_dist", "zarr"):
        raise unread_format(folder, show(backend))
    return dcp.DistributedCheckpoint(folder) if backend == "torch_dist" else None


def unread_format(folder: Location, kind: str) -> RefusedError:
    return RefusedError(
        f"{folder} is in Megatron's {kind} format, which weightferry does not read. "
        "Load it in Megatron and save it with --ckpt-format torch_dist."
    )


def read(
    folder: Location, index: dcp.DistributedCheckpoint | None, findings: Findings, strip: Rename
) -> StateDict:
    """`index` is what `index_in` gave."""
    if index is None:
        return _read_zarr(folder, findings, strip)
    return read_torch_dist(index, folder, findings, strip)


def read_torch_dist(
    checkpoint: dcp.DistributedCheckpoint, where: Location, findings: Findings, strip: Rename
) -> StateDict:
    keys = _weight_keys([key for key in checkpoint.keys if key != COMMON_STATE], findings)
    tensors = {}
    for key in keys:
        if checkpoint.is_tensor(key):
            tensors[key] = checkpoint.tensor(key)
        elif names.is_known(strip(key)) or names.DECODER in key:
            raise DamagedError(where, f"{key} is a pickled object where a tensor belongs")
        else:
            findings.leave_behind(f"the object {key.partition('/')[0]}")
    return unstacked(tensors, where, strip)


def read_adapter(folder: Location, findings: Findings, strip: Rename = str) -> StateDict:
    if (index := index_in(folder)) is None:
        raise RefusedError(f"{folder} is an adapter in zarr. Save it as torch_dist.")

    def rename(key: str) -> str:
        """A matrix that all experts share has no axis for them."""
        text = engine_names.from_engine(strip(key))
        name = Name.parse(text)
        if name.in_experts and index.is_tensor(key):
            axes = len(index.tensor(key).shape) - (name.layer is None)
            numbered = any(part.isdecimal() for part in text.split("experts.")[-1].split("."))
            if axes == 2 and not numbered:
                return re.sub(r"\.mlp(\.experts)+\.", ALL_EXPERTS, text)
        return text

    return read_torch_dist(index, folder, findings, rename)


def _read_zarr(folder: Location, findings: Findings, strip: Rename) -> StateDict:
    from weightferry.containers import zarr

    keys = [name for name in folder.names() if "." in name or name.endswith("_state")]
    keys = _weight_keys([key for key in keys if (folder / key).is_dir()], findings)
    tensors = {key: zarr.read(folder / key, may_be_zero=".adapter." in key) for key in keys}
    return unstacked(tensors, folder, strip)


def _weight_keys(keys: list[str], findings: Findings) -> list[str]:
    groups = {key: non_weights.entry_for(key) for key in keys}
    for group in sorted(filter(None, set(groups.values())), key=lambda entry: entry.text):
        findings.add(group)
    return [key for key, group in groups.items() if group is None]


def unstacked(tensors: Mapping[str, Tensor], where: Location, strip: Rename) -> StateDict:
    state = StateDict(where=where)
    for key, tensor in tensors.items():
        text = engine_names.from_engine(strip(key)).replace(STACKED_EXPERTS, ".experts.")
        if half := _SINGLETON_HALF.fullmatch(text):  # gate rows, and up rows
            gate, up = (tensors.get(key[:-1] + letter) for letter in "wv")
            if gate and up and (gate.shape, gate.dtype) == (up.shape, up.dtype) and gate.shape:
                if half[2] == "v":
                    continue
                text, tensor = half[1], concat([gate, up])
        name = Name.parse(text)
        layers = {name.layer: tensor}
        if name.stack and name.layer is None:
            layers = _unstack(tensor, key, where)
        for layer, of_layer in layers.items():
            experts = {name.expert: of_layer}
            if name.in_experts and name.expert is None:
                experts = _unstack(of_layer, key, where, len(layers))
            for expert, part in experts.items():
                state.add(str(name._replace(layer=layer, expert=expert)), part, key)
    return state


def _unstack(tensor: Tensor, key: str, where: Location, times: int = 1) -> dict[int | None, Tensor]:
    if len(tensor.shape) < 2 or not 0 < tensor.shape[0] * times <= MOST_EXPERTS:
        raise DamagedError(
            where,
            f"{key} has the shape {list(tensor.shape)}, which is no stack of layers or experts",
        )
    return dict(enumerate(tensor.unstack()))
