"""Assembles the tensors of `mp_rank_*` files, of the megatron-core or the legacy model."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from weightferry.containers.torch_file import TorchFile
from weightferry.errors import DamagedError, some
from weightferry.formats.megatron import engine_names, legacy, names, slices
from weightferry.formats.megatron.assembled import Assembled, unwrapped
from weightferry.formats.megatron.names import Name
from weightferry.formats.megatron.parallel import Layout
from weightferry.model import Architecture, Findings
from weightferry.model.stated import show
from weightferry.plan import Check
from weightferry.storage import Location, read_each
from weightferry.tensors import Tensor

FILE = "model_optim_rng.pt"
FOLDER = re.compile(r"mp_rank_\d+(_\d+){0,2}")
DRIFT = "rank_drift"  # the name for `--accept`

_SEQUENTIAL = ".experts.local_experts."
_GROUPED = re.compile(r"\.experts\.(linear_fc\d\.(?:weight|bias))(\d+)$")


class Shard(NamedTuple):
    tensor: Tensor
    key: str
    file: Location


# One model chunk of one rank: its shards under assembled names, numbered as in the file.
Chunk = dict[Name, Shard]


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


def read_megatron_ranks(
    folder: Location, first: TorchFile, layout: Layout, a: Architecture, findings: Findings
) -> Assembled:
    """`first` is the file of the first rank, which is already open."""
    places = {
        layout.folder(tp, stage, ep): (tp, stage, ep)
        for stage in range(layout.pp)
        for tp, ep in layout.ranks()
    }
    present = set(filter(FOLDER.fullmatch, folder.names()))
    sizes = f"its args say TP={layout.tp}, PP={layout.pp} and EP={layout.ep}"
    if absent := sorted(set(places) - present):
        raise DamagedError(folder, f"{sizes}, but these ranks are missing: {some(absent)}")
    if surplus := sorted(present - set(places)):
        raise DamagedError(folder, f"{sizes}, which has no rank {some(surplus)}", "Remove it.")

    version = first.content.get("checkpoint_version", 0) if is_legacy(first) else 3.0
    if not isinstance(version, int | float):
        raise DamagedError(first.file, "its checkpoint_version is not a number")
    ranks = {}
    order = sorted(present)
    archives = read_each(
        lambda file: first if str(file) == str(first.file) else TorchFile.open(file),
        [folder / name / FILE for name in order],
    )
    for name, archive in zip(order, archives, strict=True):
        rename = legacy.to_assembled if is_legacy(archive) else from_core
        if show(archive.content.get("iteration")) != show(first.content.get("iteration")):
            raise DamagedError(archive.file, f"it is from another iteration than {first.file}")
        for key in archive.content:
            if isinstance(key, str) and (group := names.non_weight_group(key)):
                findings.leave_behind(group)
        if (folder / name / "distrib_optim.pt").is_file():
            findings.leave_behind("optimizer state")
        ranks[places[name]] = [
            read_chunk(archive, state, rename, a, findings, version)
            for state in _model_chunks(archive)
        ]
    return join_ranks(ranks, folder, layout, a, findings)


def from_core(key: str) -> str:
    name = engine_names.from_engine(key).replace(_SEQUENTIAL, ".experts.")
    return _GROUPED.sub(r".experts.\2.\1", name)


def read_chunk(
    archive: TorchFile,
    state: Any,
    rename: Callable[[str], str],
    a: Architecture,
    findings: Findings,
    version: float = 3.0,
) -> Chunk:
    chunk: Chunk = {}
    for key, value in archive.entries(state):
        if group := names.non_weight_group(key):
            findings.leave_behind(group)
        elif value is not None and (tensor := archive.tensor(value, key)).size:
            # Transformer Engine saves an empty tensor for a bias that a layer does not have.
            text = rename(unwrapped(key))
            shard = Shard(
                legacy.reorder_heads(text, tensor, version, a.head_dim), key, archive.file
            )
            if (other := chunk.setdefault(Name.parse(text), shard)) is not shard:
                raise DamagedError(archive.file, f"{key} and {other.key} are the same weight")
    return chunk


def join_ranks(
    ranks: dict[tuple[int, int, int], list[Chunk]],
    folder: Location,
    layout: Layout,
    a: Architecture,
    findings: Findings,
) -> Assembled:
    """`ranks` has the chunks of each (tensor rank, stage, expert rank)."""
    slots: dict[str, dict[int, list[Shard]]] = defaultdict(lambda: defaultdict(list))
    local_experts, first_layer = a.num_experts // layout.ep, 0
    for virtual in range(max(map(len, ranks.values()))):
        for stage in range(layout.pp):
            depth = 0  # stages differ in size, so count the layers that are there
            for (tp, of_stage, ep), chunks in ranks.items():
                if of_stage != stage or virtual >= len(chunks):
                    continue
                for name, shard in _split_grouped(chunks[virtual], local_experts, a):
                    if name.layer is not None and name.stack != names.PREDICTION:
                        depth = max(depth, name.layer + 1)
                        name = name._replace(layer=first_layer + name.layer)
                    if name.expert is not None:
                        name = name._replace(expert=ep * local_experts + name.expert)
                    slots[str(name)][tp % layout.etp if name.in_experts else tp].append(shard)
            first_layer += depth

    assembled = Assembled(folder)
    for text, by_slot in slots.items():
        count = layout.etp if Name.parse(text).in_experts else layout.tp
        tensor = _join(text, by_slot, count, folder, a, findings)
        assembled.add(text, tensor, next(iter(by_slot.values()))[0].key)
    return assembled


def _split_grouped(chunk: Chunk, experts: int, a: Architecture) -> Iterator[tuple[Name, Shard]]:
    """The old GroupedMLP has a rank's experts as [in, out], stored in a shape that misleads."""
    for name, shard in chunk.items():
        width, uneven = divmod(shard.tensor.size, max(1, experts) * a.hidden_size)
        if not name.in_experts or name.rest not in ("weight1", "weight2") or uneven or not experts:
            yield name, shard
            continue
        shape = (a.hidden_size, width) if name.rest == "weight1" else (width, a.hidden_size)
        for expert, matrix in enumerate(shard.tensor.reshape((experts, *shape)).unstack()):
            single = name._replace(expert=expert, rest=f"linear_fc{name.rest[-1]}.weight")
            yield single, shard._replace(tensor=matrix.permute(1, 0))


def _join(
    name: str,
    by_slot: dict[int, list[Shard]],
    count: int,
    folder: Location,
    a: Architecture,
    findings: Findings,
) -> Tensor:
    shards = [shard for slot in sorted(by_slot) for shard in by_slot[slot]]
    first = shards[0]
    # Which implementations divide the latent down projections has changed between releases.
    whole = a.q_lora_rank if "_q_down" in name else (a.kv_lora_rank or 0) + a.rotary_dim
    axis = slices.split_axis(name, engine=first.tensor.shape[:1] == (whole,))
    if not names.is_known(name):
        return first.tensor  # the inventory will name it
    if absent := [slot for slot in range(count) if slot not in by_slot]:
        raise DamagedError(
            folder, f"{first.key} is missing from tensor-parallel rank {some(absent)}"
        )
    for shard in shards:
        ours, theirs = shard.tensor, first.tensor
        lacks_axis = len(ours.shape) <= (axis or 0)
        if lacks_axis or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise DamagedError(
                shard.file,
                f"{shard.key} is {ours.dtype} {list(ours.shape)}, which does not fit "
                f"{theirs.dtype} {list(theirs.shape)} in {first.file}",
            )
    for original, *copies in [shards] if axis is None else by_slot.values():
        if copies and DRIFT in findings.accept:
            findings.note(f"Accepted {DRIFT}: the first rank's copy of each weight was taken.")
            continue
        findings.checks += [
            Check(
                original.tensor,
                copy.tensor,
                f"{copy.key} should be the same in {original.file} and {copy.file}, but differs. "
                "The ranks drifted apart in training, or come from different runs. "
                f"Convert another iteration, or pass --accept {DRIFT} to take the first copy.",
            )
            for copy in copies
        ]
    if axis is None:
        return first.tensor
    parts = [by_slot[slot][0].tensor for slot in range(count)]
    return slices.join(name, parts, axis, gated=a.gated_mlp)
