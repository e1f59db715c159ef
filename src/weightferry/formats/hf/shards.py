"""The weight files of a Hugging Face folder, single or sharded under an index."""

from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from weightferry.containers import safetensors
from weightferry.containers.documents import json_bytes
from weightferry.containers.torch_file import TorchFile
from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.formats.hf.shard_index import ShardIndex
from weightferry.mapping.wrappers import without_wrappers
from weightferry.plan import OutputFile
from weightferry.storage import Location, read_each
from weightferry.tensors import Tensor

ENTRY_KEY = "transformers_weights"  # a config can name the file that transformers loads

# In the order in which transformers prefers them.
_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_FROM_FSDP = "pytorch_model_fsdp.bin"  # accelerate's whole state dict


def find(folder: Location, named: object, config: Location) -> Location:
    """The single weight file, or the index. `named` is what the config has under `ENTRY_KEY`."""
    if named:
        return folder.inside(str(named), config)
    names = folder.names()
    for name in (*_ENTRY_POINTS, _FROM_FSDP):
        if name in names:
            return folder / name
    raise DamagedError(
        folder,
        f"it has none of {some(_ENTRY_POINTS)}",
        "Download the whole model, or name a single weight file as the source.",
    )


class Contents(NamedTuple):
    """What the weight files of a folder have."""

    tensors: dict[str, Tensor]  # under their names without wrappers
    holders: list[str]  # the folder's entries that they are in
    unlisted: frozenset[str]  # those that the index does not have


def read(
    entry: Location, findings: Findings, is_spare: Callable[[str], bool] = lambda name: False
) -> Contents:
    """`is_spare` tells the tensors that an index may list although no shard has them."""
    if entry.name.endswith(".index.json"):
        index = ShardIndex(entry)
        held = read_each(read_file, list(index.shards.values()))
        tensors = index.choose(dict(zip(index.shards, held, strict=True)), findings)
        index.require_listed(tensors, is_spare, findings)
        holders = [PurePosixPath(shard).parts[0] for shard in index.shards]
        unlisted = tensors.keys() - index.places.keys()
    else:
        tensors, holders, unlisted = read_file(entry), [entry.name], set()
    names = without_wrappers(tensors, entry, known_family=False)
    if wrapped := next((stored for name, stored in names.items() if name != stored), None):
        findings.note(
            f"Removed the prefixes that training wrappers add to tensor names, as in {wrapped}."
        )
    return Contents(
        {name: tensors[stored] for name, stored in names.items()},
        holders,
        frozenset(name for name, stored in names.items() if stored in unlisted),
    )


def read_file(file: Location) -> dict[str, Tensor]:
    """The tensors in one safetensors or torch.save file, under their stored names."""
    if file.name.endswith(".safetensors"):
        return safetensors.read(file)
    archive = TorchFile.open(file)
    return {name: archive.tensor(value, name) for name, value in archive.entries(archive.content)}


def lay_out(tensors: Mapping[str, Tensor], most_bytes: int) -> list[OutputFile]:
    shards: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if filled and filled + tensor.nbytes > most_bytes:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += tensor.nbytes
    if len(shards) == 1:
        return [safetensors.lay_out("model.safetensors", tensors)]

    named = {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    files = [safetensors.lay_out(file, shard) for file, shard in named.items()]
    return [*files, OutputFile("model.safetensors.index.json", json_bytes(index))]
