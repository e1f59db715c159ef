"""Gathers the shards in `mp_rank_*` files, of the megatron-core or the legacy model."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.megatron import names
from weightferry.dialects.megatron.names import Name
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.settings.model_config import RUN_CONFIG
from weightferry.dialects.megatron.tensors import check_copies
from weightferry.errors import DamagedError, show, some
from weightferry.findings import OPTIMIZER_STATE, Findings
from weightferry.formats.megatron import engine_names, legacy, non_weights
from weightferry.mapping.wrappers import unwrapped
from weightferry.state_dict import Shard, StateDict
from weightferry.storage import Location, read_each

FILE = "model_optim_rng.pt"
OPTIMIZER_FILE = "distrib_optim.pt"  # of the distributed optimizer
FOLDER = re.compile(r"mp_rank_\d+(_\d+){0,2}")

_SEQUENTIAL = ".experts.local_experts."
_PIPELINED = names.DECODER, names.TEXT + names.DECODER  # each stage numbers these from 0
_GROUPED = re.compile(r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)$")


class SavedShard(NamedTuple):
    """A shard, and the key that it has in its rank's file."""

    shard: Shard
    key: str


# One model chunk of one rank: its shards under megatron-core's names, numbered as in the file.
Chunk = dict[Name, SavedShard]
Ranks = dict[tuple[int, int, int], list[Chunk]]  # by tensor rank, stage and expert rank


def is_legacy(archive: TorchFile) -> bool:
    return any(isinstance(c, dict) and "language_model" in c for c in _model_chunks(archive))


def _model_chunks(archive: TorchFile) -> list[Any]:
    """`model`, or with a virtual pipeline `model0`, `model1` and so on."""
    content = archive.content if isinstance(archive.content, dict) else {}
    keys = ["model"] if "model" in content else []
    while "model" not in content and f"model{len(keys)}" in content:
        keys.append(f"model{len(keys)}")
    if not keys:
        raise DamagedError(archive.file, "it holds no model")
    return [content[key] for key in keys]


def checkpoint_version(first: TorchFile) -> float:
    version = first.content.get("checkpoint_version", 0) if is_legacy(first) else 3.0
    if not isinstance(version, int | float):
        raise DamagedError(first.file, "its checkpoint_version is not a number")
    return version


def read_ranks(folder: Location, first: TorchFile, layout: Layout, findings: Findings) -> Ranks:
    """`first` is the file of the first rank, which is already open."""
    places = {
        layout.folder(tp, stage, ep): (tp, stage, ep)
        for stage in range(layout.pp)
        for tp, ep in layout.ranks()
    }
    present = set(filter(FOLDER.fullmatch, folder.names()))
    sizes = f"TP={layout.tp}, PP={layout.pp} and EP={layout.ep}"
    require_ranks(folder, sizes, places, present)

    ranks = {}
    order = sorted(present)
    archives = read_each(
        lambda file: first if str(file) == str(first.file) else TorchFile.open(file),
        [folder / name / FILE for name in order],
    )
    for name, archive in zip(order, archives, strict=True):
        rename = legacy.to_core if is_legacy(archive) else from_core
        require_same_iteration(archive, first)
        for key in archive.content:
            if isinstance(key, str) and (group := non_weights.entry_for(key)):
                findings.add(group)
        if (folder / name / OPTIMIZER_FILE).is_file():
            findings.add(OPTIMIZER_STATE)
        ranks[places[name]] = [
            read_chunk(archive, state, rename, findings) for state in _model_chunks(archive)
        ]
    return ranks


def require_ranks(
    folder: Location, sizes: str, expected: Collection[str], present: Collection[str]
) -> None:
    """`sizes` are those in the args, for which the folder should have the `expected` entries."""
    if absent := sorted({*expected} - {*present}):
        raise DamagedError(folder, f"its args say {sizes}, but these are missing: {some(absent)}")
    if surplus := sorted({*present} - {*expected}):
        raise DamagedError(
            folder,
            f"its args say {sizes}, but it also holds {some(surplus)}",
            "Move away what an earlier save left there.",
        )


def require_same_iteration(archive: TorchFile, first: TorchFile) -> None:
    content = archive.content if isinstance(archive.content, dict) else {}
    if show(content.get("iteration")) != show(first.content.get("iteration")):
        raise DamagedError(archive.file, f"it is from another iteration than {first.file}")


def from_core(key: str) -> str:
    name = engine_names.from_engine(key).replace(_SEQUENTIAL, ".experts.")
    return _GROUPED.sub(r".experts.\2.\1", name)


def read_chunk(
    archive: TorchFile, state: Any, rename: Callable[[str], str], findings: Findings
) -> Chunk:
    chunk: Chunk = {}
    for key, value in archive.entries(state):
        if group := non_weights.entry_for(key):
            findings.add(group)
        elif value is not None and (tensor := archive.tensor(value, key)).size:
            # Transformer Engine saves an empty tensor for a bias that a layer does not have.
            entry = SavedShard(Shard(tensor, archive.file), key)
            if (other := chunk.setdefault(Name.parse(rename(unwrapped(key))), entry)) is not entry:
                raise DamagedError(archive.file, f"{key} and {other.key} are the same weight")
    return chunk


def with_shards(state: StateDict, ranks: Ranks, layout: Layout, findings: Findings) -> StateDict:
    """`state` with the shards of each tensor, whose layer and expert are numbered model-wide."""
    found: dict[str, dict[int, list[SavedShard]]] = defaultdict(lambda: defaultdict(list))
    every = (name for chunks in ranks.values() for chunk in chunks for name in chunk)
    local_experts, first_layer = 1 + max((name.expert or 0 for name in every), default=0), 0
    for virtual in range(max(map(len, ranks.values()))):
        for stage in range(layout.pp):
            depth = 0  # stages differ in size, so count the layers that are there
            for (tp, of_stage, ep), chunks in ranks.items():
                if of_stage != stage or virtual >= len(chunks):
                    continue
                for name, entry in chunks[virtual].items():
                    if name.layer is not None and name.stack in _PIPELINED:
                        depth = max(depth, name.layer + 1)
                        name = name._replace(layer=first_layer + name.layer)
                    if name.in_experts:
                        name = name._replace(expert=ep * local_experts + (name.expert or 0))
                    found[str(name)][tp % layout.etp if name.in_experts else tp].append(entry)
            first_layer += depth

    shards, keys = {}, {}
    for text, by_rank in found.items():
        count = layout.etp if Name.parse(text).in_experts else layout.tp
        keys[text] = next(iter(by_rank.values()))[0].key
        # A class of Megatron-Bridge has names of its own.
        is_known = RUN_CONFIG in state.configs or names.is_known(text)
        if is_known or text.endswith((".weight1", ".weight2")):
            shards[text] = _one_for_each_rank(by_rank, count, state.where, findings)
        else:
            shards[text] = [by_rank[min(by_rank)][0].shard]  # the inventory will name it
    return replace(state, shards=shards, stored_names=keys)


def _one_for_each_rank(
    by_rank: dict[int, list[SavedShard]], count: int, folder: object, findings: Findings
) -> list[Shard]:
    """Expert ranks and pipeline stages can hold copies of one tensor rank's shard."""
    entries = [entry for rank in sorted(by_rank) for entry in by_rank[rank]]
    (first, first_file), key = entries[0]
    if absent := [rank for rank in range(count) if rank not in by_rank]:
        raise DamagedError(folder, f"{key} is missing from tensor-parallel rank {some(absent)}")
    for (tensor, file), other_key in entries:
        if (tensor.shape, tensor.dtype) != (first.shape, first.dtype):
            raise DamagedError(
                file,
                f"{other_key} is {tensor.dtype} {list(tensor.shape)}, which does not fit "
                f"{first.dtype} {list(first.shape)} in {first_file}",
            )
    for copies in by_rank.values():
        check_copies(copies[-1].key, [entry.shard for entry in copies], findings)
    return [by_rank[rank][0].shard for rank in range(count)]
