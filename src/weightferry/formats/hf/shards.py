"""The weight files of a Hugging Face folder, single or sharded under an index."""

from collections.abc import Mapping
from pathlib import PurePosixPath

import msgspec

from weightferry.containers import safetensors
from weightferry.containers.documents import MOST_JSON_BYTES, json_bytes, parsing, read_json
from weightferry.containers.torch_file import TorchFile
from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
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


def read(entry: Location, findings: Findings) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors under their names without wrappers, and the folder's entries that hold them."""
    if entry.name.endswith(".index.json"):
        tensors, holders = _read_index(entry, findings)
    else:
        tensors, holders = read_file(entry), [entry.name]
    names = without_wrappers(tensors, entry, known_family=False)
    if wrapped := next((stored for name, stored in names.items() if name != stored), None):
        findings.note(
            f"Removed the prefixes that training wrappers add to tensor names, as in {wrapped}."
        )
    return {name: tensors[stored] for name, stored in names.items()}, holders


def _read_index(index: Location, findings: Findings) -> tuple[dict[str, Tensor], list[str]]:
    """The index decides: a file that patches one tensor leaves the old one in its shard."""
    with parsing(index, "shard index"):
        places = msgspec.convert(read_json(index, MOST_JSON_BYTES)["weight_map"], dict[str, str])
    tensors: dict[str, Tensor] = {}
    replaced: dict[str, str] = {}  # the shard that has the old tensor, by its name
    shards = sorted(set(places.values()))
    files = [index.parent.inside(shard, index) for shard in shards]
    for shard, held in zip(shards, read_each(read_file, files), strict=True):
        for name, tensor in held.items():
            if name not in places:
                raise DamagedError(index, f"{shard} holds {name}, but the index does not list it")
            if places[name] == shard:
                tensors[name] = tensor
            else:
                replaced[name] = shard
    for name, shard in replaced.items():
        if name not in tensors:
            problem = f"{shard} holds {name}, but the index places it in {places[name]}"
            raise DamagedError(index, problem)
    if absent := [f"{name} ({places[name]})" for name in places if name not in tensors]:
        raise DamagedError(index, f"it lists tensors that their shards lack: {some(absent, 3)}")
    if replaced:
        old = (f"{name} in {shard}" for name, shard in replaced.items())
        findings.leave_behind(
            f"second copies of tensors, which the index does not use: {some(old, 3)}"
        )
    return tensors, [PurePosixPath(shard).parts[0] for shard in shards]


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
