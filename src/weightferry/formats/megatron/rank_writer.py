"""Lays out the shards of a state dict as `mp_rank_*` files."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from weightferry.containers import torch_file
from weightferry.dialects.megatron import names
from weightferry.dialects.megatron.arguments import ARGS
from weightferry.dialects.megatron.blocks.embedding import EMBEDDING
from weightferry.dialects.megatron.blocks.heads import HEAD
from weightferry.dialects.megatron.names import Name
from weightferry.dialects.megatron.parallel import Layout
from weightferry.formats.megatron import engine_names, legacy
from weightferry.formats.megatron.rank_reader import FILE
from weightferry.plan import OutputFile
from weightferry.state_dict import StateDict
from weightferry.tensors import Tensor


def lay_out(
    state: StateDict,
    layout: Layout,
    folder: str,
    header: Mapping[str, Any],
    *,
    legacy_model: bool,
    engine: bool,
) -> list[OutputFile]:
    """`header` has what every file holds beside its model."""
    files, args = [], state.configs[ARGS].values
    tied = not args["untie_embeddings_and_output_weights"]
    lay_out_file = partial(torch_file.lay_out, outlines={})
    chunks = _by_rank(state, layout, tied=tied)
    for stage in range(layout.pp):
        for tp, ep in layout.ranks():
            content = dict(header)
            for virtual in range(layout.vp):
                mine = chunks[stage, virtual, tp, ep]
                content["model" if layout.vp == 1 else f"model{virtual}"] = (
                    legacy.state_dict(mine, engine=engine, tied=tied)
                    if legacy_model
                    else _core_state_dict(mine, engine=engine, experts=bool(args["num_experts"]))
                )
            name = f"{folder}{layout.folder(tp, stage, ep)}/{FILE}"
            files.append(lay_out_file(name, content, group=f"stage {stage}, experts {ep}"))
    return files


def _by_rank(
    state: StateDict, layout: Layout, *, tied: bool
) -> dict[tuple[int, int, int, int], dict[str, Tensor]]:
    """The tensors of each (stage, virtual stage, tensor rank, expert rank), numbered from 0."""
    shards, args = state.shards, state.configs[ARGS].values
    per_stage = layout.layers_per_stage(args["num_layers"])
    assert per_stage
    order = layout.chunks()
    depths = [per_stage[stage] // layout.vp for stage, _ in order]
    homes = {
        first + local: (chunk, local)
        for chunk, first, depth in zip(order, accumulate(depths, initial=0), depths, strict=False)
        for local in range(depth)
    }
    if tied and layout.pp > 1:  # the last stage needs its own copy
        shards = {**shards, HEAD: shards[EMBEDDING]}

    ranks, by_expert_rank = list(layout.ranks()), defaultdict(list)
    for tp, ep in ranks:
        by_expert_rank[ep].append((tp, ep))
    chunks: dict[tuple[int, int, int, int], dict[str, Tensor]] = defaultdict(dict)
    for text, pieces in shards.items():
        name, holders = Name.parse(text), ranks
        chunk = order[0] if text.startswith("embedding.") else order[-1]
        if name.layer is not None and name.stack == names.DECODER:
            chunk, local = homes[name.layer]
            name = name._replace(layer=local)
        if name.expert is not None:
            ep, local = divmod(name.expert, args["num_experts"] // layout.ep)
            name, holders = name._replace(expert=local), by_expert_rank[ep]
        key = str(name)
        for tp, ep in holders:
            chunks[(*chunk, tp, ep)][key] = pieces[tp % len(pieces)].tensor
            if text == EMBEDDING and args.get("mtp_num_layers"):  # they embed the next token
                chunks[(*order[-1], tp, ep)][text] = pieces[tp].tensor
    return chunks


def _core_state_dict(
    tensors: dict[str, Tensor], *, engine: bool, experts: bool
) -> dict[str, Tensor | None]:
    state: dict[str, Tensor | None] = {}
    renamed = engine_names.to_engine(tensors) if engine else {}
    for text, tensor in tensors.items():
        key, extra_states = _core_keys(renamed.get(text, text), engine)
        state[key] = tensor
        state |= extra_states
    if "decoder.final_norm.weight" in tensors:  # a hybrid model's
        state["output_layer._extra_state"] = None
    if "decoder.final_layernorm.weight" in tensors:
        state["output_layer._extra_state"] = None
        if not experts:
            # Among local layers too, a dense model's last norm is Transformer Engine's if that is
            # installed. Releases up to 0.12 then refuse a file without this entry.
            state["decoder.final_layernorm._extra_state"] = None
    if engine_names.has_sparse_attention(tensors):  # whose core is not Transformer Engine's
        return {k: v for k, v in state.items() if not k.endswith("core_attention._extra_state")}
    return state


@lru_cache(maxsize=1 << 14)  # every rank asks for the same names
def _core_keys(text: str, engine: bool) -> tuple[str, Mapping[str, None]]:
    """A tensor's key in a rank's file, and the empty extra states that come with it."""
    name = Name.parse(text)
    key, suffix = str(name), ""
    if name.expert is not None and engine:  # one grouped module holds all the experts
        key, suffix = str(name._replace(expert=None)), str(name.expert)
    elif name.expert is not None:
        key = key.replace(".experts.", ".experts.local_experts.")
    key = names.in_wrapper(key, "mtp_model_layer")
    modules = engine_names.modules_with_extra_state(key, engine=engine)
    return key + suffix, {f"{module}._extra_state": None for module in modules}
