"""The keys of torch_dist and zarr, in which layers and experts may be extra leading axes."""

import re
from collections.abc import Mapping

from weightferry.containers import dcp, zarr
from weightferry.errors import DamagedError
from weightferry.formats.megatron import names
from weightferry.formats.megatron.assembled import Assembled
from weightferry.formats.megatron.names import Name
from weightferry.model import Findings
from weightferry.model.architecture import MOST_EXPERTS
from weightferry.model.rules import require_one_dtype
from weightferry.plan import OutputFile
from weightferry.storage import Location
from weightferry.tensors import Shape, Tensor, concat

COMMON_STATE = "common_state/shard_0_1"
BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}

_EXPERTS = ".experts.experts."
_SINGLETON_HALF = re.compile(r"(.*\.(?:weight|bias))_([wv])")


def read_torch_dist(
    checkpoint: dcp.DistributedCheckpoint, where: Location, findings: Findings, prefix: str = ""
) -> Assembled:
    keys = _weight_keys([key for key in checkpoint.keys if key != COMMON_STATE], findings)
    tensors = {}
    for key in keys:
        if checkpoint.is_tensor(key):
            tensors[key] = checkpoint.tensor(key)
        elif key.startswith(prefix + "decoder.") or key in (names.EMBEDDING, names.HEAD):
            raise DamagedError(where, f"{key} is a pickled object where a tensor belongs")
        else:
            findings.leave_behind(f"the object {key.partition('/')[0]}")
    return assemble(tensors, where, prefix)


def read_zarr(folder: Location, findings: Findings, prefix: str = "") -> Assembled:
    keys = [name for name in folder.names() if "." in name or name.endswith("_state")]
    keys = _weight_keys([key for key in keys if (folder / key).is_dir()], findings)
    return assemble({key: zarr.read(folder / key) for key in keys}, folder, prefix)


def _weight_keys(keys: list[str], findings: Findings) -> list[str]:
    groups = {key: names.non_weight_group(key) for key in keys}
    for group in sorted(filter(None, set(groups.values()))):
        findings.leave_behind(group)
    return [key for key, group in groups.items() if group is None]


def assemble(tensors: Mapping[str, Tensor], where: Location, prefix: str = "") -> Assembled:
    assembled = Assembled(where)
    for key, tensor in tensors.items():
        text = names.from_engine(key.removeprefix(prefix)).replace(_EXPERTS, ".experts.")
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
                assembled.add(
                    str(Name(name.stack, layer, name.in_experts, expert, name.rest)), part, key
                )
    return assembled


def _unstack(tensor: Tensor, key: str, where: Location, times: int = 1) -> dict[int | None, Tensor]:
    if len(tensor.shape) < 2 or not 0 < tensor.shape[0] * times <= MOST_EXPERTS:
        raise DamagedError(where, f"{key} has the shape {list(tensor.shape)}, which is no stack")
    return dict(enumerate(tensor.unstack()))


def lay_out(
    tensors: Mapping[str, Tensor],
    folder: str,
    *,
    per_layer: Mapping[str, bool],
    most_file_bytes: int,
    prefix: str = "",
) -> list[OutputFile]:
    """A torch_dist checkpoint with one chunk for each layer and expert.

    `per_layer` tells for a stack of layers whether the model that will load it numbers its keys.
    """
    parsed = {
        Name.parse(names.to_engine(text, tensors)): tensor for text, tensor in tensors.items()
    }
    depth = {name.stack: (name.layer or 0) + 1 for name in parsed}
    experts = 1 + max(name.expert or 0 for name in parsed)

    pieces, objects, by_key = [], {}, dict[str, Tensor]()
    for name, tensor in parsed.items():
        index: Shape = ()
        sizes: Shape = ()
        if name.layer is not None and not per_layer.get(name.stack):
            index, sizes, name = (name.layer,), (depth[name.stack],), name._replace(layer=None)
        if name.expert is not None:
            index, sizes, name = (
                (*index, name.expert),
                (*sizes, experts),
                name._replace(expert=None),
            )
        key = prefix + str(name).replace(".experts.", _EXPERTS)
        require_one_dtype(key, (by_key.setdefault(key, tensor), tensor))
        chunk = tensor.reshape((1,) * len(index) + tensor.shape)
        pieces.append(dcp.Piece(key, sizes + tensor.shape, index + (0,) * len(tensor.shape), chunk))

        shard = "_".join(".".join(map(str, numbers)) for numbers in (index or (0,), sizes or (1,)))
        for module in names.modules_with_extra_state(key, engine=True):
            # Every Transformer Engine release accepts None, and Megatron ignores a surplus entry.
            objects[f"{module}._extra_state/shard_{shard}"] = [None]
    return dcp.lay_out(folder, pieces, objects, most_file_bytes)
