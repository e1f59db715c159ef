"""Lays out the shards of a state dict as `mp_rank_*` files."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from weightferry.containers import torch_file
from weightferry.dialects.megatron import names
from weightferry.dialects.megatron.blocks.embedding import EMBEDDING
from weightferry.dialects.megatron.blocks.heads import HEAD
from weightferry.dialects.megatron.names import Name
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.settings.arguments import ARGS
from weightferry.dialects.megatron.settings.model_config import RUN_CONFIG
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
    as_saved: Callable[[dict[str, Tensor]], Mapping[str, object]]
    if RUN_CONFIG in state.configs:
        as_saved = _bridge_state_dict
    elif legacy_model:
        tied = not args["untie_embeddings_and_output_weights"]
        as_saved = partial(legacy.state_dict, engine=engine, tied=tied)
    else:
        as_saved = partial(_core_state_dict, engine=engine, experts=bool(args["num_experts"]))
    lay_out_file = partial(torch_file.lay_out, outlines={})
    chunks = _by_rank(state, layout)
    for stage in range(layout.pp):
        for tp, ep in layout.ranks():
            content = dict(header)
            for virtual in range(layout.vp):
                mine = chunks[stage, virtual, tp, ep]
                content["model" if layout.vp == 1 else f"model{virtual}"] = as_saved(mine)
            name = f"{folder}{layout.folder(tp, stage, ep)}/{FILE}"
            files.append(lay_out_file(name, content, group=f"stage {stage}, experts {ep}"))
    return files


def _by_rank(
    state: StateDict, layout: Layout
) -> dict[tuple[int, int, int, int], dict[str, Tensor]]:
    """The tensors of each (stage, virtual stage, tensor rank, expert rank), numbered from 0."""
    shards = dict(state.shards)
    prefix = names.TEXT if names.TEXT + EMBEDDING in shards else ""
    embedding, decoder = prefix + EMBEDDING, prefix + names.DECODER
    if layout.pp > 1:  # the last stage needs its own copy of a tied head
        shards.setdefault(prefix + HEAD, shards[embedding])
    parsed = {text: Name.parse(text) for text in shards}
    layers = 1 + max(name.layer or 0 for name in parsed.values() if name.stack == decoder)
    experts = 1 + max(name.expert or 0 for name in parsed.values())
    predicts = any(names.PREDICTION in name.stack for name in parsed.values())
    homes, order = _homes_of_layers(state, layout, layers), layout.chunks()

    ranks, by_expert_rank = list(layout.ranks()), defaultdict(list)
    for tp, ep in ranks:
        by_expert_rank[ep].append((tp, ep))
    chunks: dict[tuple[int, int, int, int], dict[str, Tensor]] = defaultdict(dict)
    for text, pieces in shards.items():
        name, holders = parsed[text], ranks
        is_input = text.startswith(f"{prefix}embedding.") or not text.startswith(prefix)  # a tower
        chunk = order[0] if is_input else order[-1]
        if name.layer is not None and name.stack == decoder:
            chunk, local = homes[name.layer]
            name = name._replace(layer=local)
        if name.expert is not None:
            ep, local = divmod(name.expert, experts // layout.ep)
            name, holders = name._replace(expert=local), by_expert_rank[ep]
        key = str(name)
        for tp, ep in holders:
            chunks[(*chunk, tp, ep)][key] = pieces[tp % len(pieces)].tensor
            if text == embedding and predicts:  # prediction layers embed the next token
                chunks[(*order[-1], tp, ep)][text] = pieces[tp].tensor
    return chunks


def _homes_of_layers(
    state: StateDict, layout: Layout, layers: int
) -> list[tuple[tuple[int, int], int]]:
    """For each layer, its (stage, virtual stage) and its number there."""
    args = state.configs[ARGS].values  # they count Megatron's layers, which may be twice ours
    per_stage = replace(
        layout,
        first_stage_layers=args["decoder_first_pipeline_num_layers"],
        last_stage_layers=args["decoder_last_pipeline_num_layers"],
    ).layers_per_stage(layers)
    assert per_stage
    return [
        ((stage, virtual), local)
        for stage, virtual in layout.chunks()
        for local in range(per_stage[stage] // layout.vp)
    ]


def _bridge_state_dict(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """It has no `_extra_state`, which Megatron-Bridge never loads."""
    renamed = engine_names.to_engine(tensors)
    for text in tensors:  # only torch_dist names Kimi delta attention's norm as if it were fused
        layer, found, _ = text.partition("input_layernorm.")
        if found and f"{layer}self_attention.f_a_proj.weight" in tensors:
            renamed[text] = text
    return {_core_keys(renamed[text], True)[0]: tensor for text, tensor in tensors.items()}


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
