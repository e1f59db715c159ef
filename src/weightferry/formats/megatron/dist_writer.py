"""Lays out a state dict as torch_dist, with its layers and experts stacked as Megatron has them."""

from collections.abc import Iterable, Mapping
from itertools import chain

from weightferry.containers import dcp, torch_file
from weightferry.containers.documents import json_bytes
from weightferry.dialects.megatron import names
from weightferry.dialects.megatron.names import Name
from weightferry.formats.megatron import engine_names
from weightferry.formats.megatron.global_keys import BACKENDS_FILE, COMMON, STACKED_EXPERTS
from weightferry.mapping.rules import require_one_dtype
from weightferry.plan import OutputFile
from weightferry.state_dict import StateDict
from weightferry.tensors import Shape, Tensor

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_HYBRID_NORM = "decoder.final_norm."
# Every Transformer Engine release accepts None, and Megatron ignores a surplus entry.
_NO_EXTRA_STATE = [None]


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
        key = prefix + key.replace(".experts.", STACKED_EXPERTS)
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
