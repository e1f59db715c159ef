"""The keys of torch_dist and zarr, in which layers and experts may be extra leading axes."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import chain

from weightferry.containers import dcp, torch_file
from weightferry.containers.documents import json_bytes, read_json
from weightferry.dialects.megatron import names
from weightferry.dialects.megatron.adapter import ALL_EXPERTS
from weightferry.dialects.megatron.names import Name
from weightferry.errors import DamagedError, RefusedError, show
from weightferry.findings import Findings
from weightferry.formats.megatron import engine_names, non_weights
from weightferry.mapping.rules import require_one_dtype
from weightferry.model.features import MOST_EXPERTS
from weightferry.plan import OutputFile
from weightferry.state_dict import StateDict
from weightferry.storage import Location
from weightferry.tensors import Shape, Tensor, concat

COMMON = "common.pt"
COMMON_STATE = "common_state/shard_0_1"
BACKENDS_FILE = "metadata.json"
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}

Rename = Callable[[str], str]  # takes a framework's prefix off a key

_EXPERTS = ".experts.experts."
_HYBRID_NORM = "decoder.final_norm."
# Every Transformer Engine release accepts None, and Megatron ignores a surplus entry.
_NO_EXTRA_STATE = [None]
_SINGLETON_HALF = re.compile(r"(.*\.(?:weight|bias))_([wv])")


def backend_of(folder: Location) -> str:
    if (folder / BACKENDS_FILE).is_file():
        backend = read_json(folder / BACKENDS_FILE).get("sharded_backend")
        if backend in ("torch_dist", "zarr"):
            return str(backend)
        kind = show(backend)
    elif (folder / dcp.INDEX).is_file() and not (folder / COMMON).is_file():
        keys = dcp.DistributedCheckpoint(folder).keys
        if not any(key.startswith("model") for key in keys):
            raise _half_written(folder)
        kind = "torch_dcp"
    else:
        raise _half_written(folder)
    raise RefusedError(
        f"{folder} is in Megatron's {kind} format, which weightferry does not read. "
        "Load it in Megatron and save it with --ckpt-format torch_dist."
    )


def _half_written(folder: Location) -> DamagedError:
    return DamagedError(
        folder,
        f"it has no mp_rank folders and no {BACKENDS_FILE}, which Megatron writes last, "
        "so it may be half written",
        "Choose another one with --iteration, or leave out --from if it is in another format.",
    )


def read(folder: Location, findings: Findings, strip: Rename) -> StateDict:
    if backend_of(folder) == "zarr":
        return read_zarr(folder, findings, strip)
    return read_torch_dist(dcp.DistributedCheckpoint(folder), folder, findings, strip)


def read_torch_dist(
    checkpoint: dcp.DistributedCheckpoint, where: Location, findings: Findings, strip: Rename = str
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
    if (backend := backend_of(folder)) != "torch_dist":
        raise RefusedError(f"{folder} is an adapter in {backend}. Save it as torch_dist.")
    index = dcp.DistributedCheckpoint(folder)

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


def read_zarr(folder: Location, findings: Findings, strip: Rename = str) -> StateDict:
    from weightferry.containers import zarr

    keys = [name for name in folder.names() if "." in name or name.endswith("_state")]
    keys = _weight_keys([key for key in keys if (folder / key).is_dir()], findings)
    return unstacked({key: zarr.read(folder / key) for key in keys}, folder, strip)


def _weight_keys(keys: list[str], findings: Findings) -> list[str]:
    groups = {key: non_weights.entry_for(key) for key in keys}
    for group in sorted(filter(None, set(groups.values())), key=lambda entry: entry.text):
        findings.add(group)
    return [key for key, group in groups.items() if group is None]


def unstacked(tensors: Mapping[str, Tensor], where: Location, strip: Rename) -> StateDict:
    state = StateDict(where=where)
    for key, tensor in tensors.items():
        text = engine_names.from_engine(strip(key)).replace(_EXPERTS, ".experts.")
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


def lay_out(
    state: StateDict,
    folder: str,
    common: Mapping[str, object],
    *,
    most_file_bytes: int,
    prefix: str = "",
    more: Iterable[dcp.Piece] = (),
) -> list[OutputFile]:
    """A torch_dist checkpoint. `more` is written after the weights."""
    pieces, objects = pieces_of(state, prefix)
    pieces.reverse()  # each is let go once it is laid out, since there may be 100,000
    in_order = chain((pieces.pop() for _ in range(len(pieces))), more)
    return [
        *dcp.lay_out(folder, in_order, objects, most_file_bytes),
        # Not the newer `common_state` object: every release reads this file.
        OutputFile(folder + COMMON, torch_file.without_tensors(common)),
        OutputFile(folder + BACKENDS_FILE, json_bytes(_BACKENDS)),
    ]


def pieces_of(state: StateDict, prefix: str = "") -> tuple[list[dcp.Piece], dict[str, object]]:
    """One chunk for each layer and expert, and the objects that a strict load asks for."""
    tensors = state.tensors
    parsed = {
        Name.parse(key): tensors[text] for text, key in engine_names.to_engine(tensors).items()
    }
    depth: dict[tuple[str, str], int] = {}  # Gemma 4 stacks each kind of attention by itself
    for name in parsed:
        stack = name.stack, name.rest
        depth[stack] = max(depth.get(stack, 0), (name.layer or 0) + 1)
    experts = 1 + max(name.expert or 0 for name in parsed)

    pieces, objects, by_key = [], dict[str, object](), dict[str, Tensor]()
    for name, tensor in parsed.items():
        index: Shape = ()
        sizes: Shape = ()
        keeps_number = name.stack.endswith(state.unstacked) or names.PREDICTION in name.stack
        if name.layer is not None and not keeps_number:
            index, sizes = (name.layer,), (depth[name.stack, name.rest],)
            name = name._replace(layer=None)
        if name.expert is not None:
            index, sizes = (*index, name.expert), (*sizes, experts)
            name = name._replace(expert=None)
        key = names.in_wrapper(str(name), "transformer_layer")
        key = prefix + key.replace(".experts.", _EXPERTS)
        require_one_dtype(key, (by_key.setdefault(key, tensor), tensor))
        chunk = tensor.reshape((1,) * len(index) + tensor.shape)
        pieces.append(dcp.Piece(key, sizes + tensor.shape, index + (0,) * len(tensor.shape), chunk))

        shard = "_".join(".".join(map(str, numbers)) for numbers in (index or (0,), sizes or (1,)))
        for module in engine_names.modules_with_extra_state(key, engine=True):
            objects[f"{module}._extra_state/shard_{shard}"] = _NO_EXTRA_STATE
        if _HYBRID_NORM in key:  # unlike the plain model, the hybrid one asks for this
            head = key.partition(_HYBRID_NORM)[0] + "output_layer"
            objects[f"{head}._extra_state/shard_0_1"] = _NO_EXTRA_STATE
    return pieces, objects
