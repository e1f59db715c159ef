"""Reads Meta's `consolidated.NN.pth` and Mistral's `consolidated.safetensors`."""

import re
from dataclasses import dataclass
from typing import ClassVar

from weightferry import side_files
from weightferry.containers.documents import read_json
from weightferry.dialects.hf import config
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.native import names, params, ranks
from weightferry.dialects.native.release import Release
from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.formats.folders import folder_of
from weightferry.formats.hf import shards as weight_files
from weightferry.formats.interface import Source, SourceFormat
from weightferry.side_files import native_tokenizers
from weightferry.state_dict import ConfigFile, Shard, StateDict
from weightferry.storage import Location, read_each
from weightferry.tensors import Tensor

_RANK_FILE = re.compile(r"consolidated\.(\d{2,3})\.pth")
_SAFETENSORS = ("consolidated.safetensors", "consolidated.safetensors.index.json")
_ADAPTER = "lora.safetensors"  # mistral-finetune saves this, or else the merged model
_UNNUMBERED = "consolidated.pth"  # of Llama 3.2's small models


@dataclass(frozen=True, kw_only=True)
class Consolidated(SourceFormat):
    """A folder with `params.json`, the weights and the maker's tokenizer."""

    read_options: ClassVar = frozenset({"config"})

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        folder = folder_of(location)
        configs = _configs(folder, options)
        stated = configs[params.NAME].values if params.NAME in configs else {}
        whole = next((folder / name for name in _SAFETENSORS if (folder / name).is_file()), None)
        if whole and not location.name.endswith(".pth"):
            tensors = weight_files.read(whole, findings)[0]
            shards = {name: [Shard(tensor, whole)] for name, tensor in tensors.items()}
        else:
            whole, shards = None, _read_ranks(folder)
        if (folder / _ADAPTER).is_file() and stated.get("lora"):
            findings.object_to(
                "lora",
                f"{folder} has a {_ADAPTER}, which weightferry does not merge. Merge it with "
                "mistral-finetune, and convert the result.",
            )
        is_3_1 = bool(stated.get("use_scaled_rope"))
        files = _side_files(folder, shards, findings, since_llama_3_1=is_3_1)
        if base := options.base_folder:
            files = _without_tokenizer_of(base, files, findings)
        return Source(
            state=StateDict(where=folder, configs=configs, shards=shards, files=files),
            dialect=Release(),
            format="mistral" if whole or params.is_mistrals(stated) else "meta",
            folder=folder,
            container="safetensors" if whole else "a file for each rank",
        )


def _configs(folder: Location, options: ReadOptions) -> dict[str, ConfigFile]:
    """`--config` may name a params.json or a Hugging Face config."""
    file = options.config or folder / params.NAME
    if not options.config and not file.is_file():
        return {}
    document = read_json(file)
    if isinstance(document.get("model"), dict):  # Llama 1 to 3 may nest it so
        document = document["model"]
    is_params = "dim" in document or "model_type" not in document
    return {params.NAME if is_params else config.NAME: ConfigFile(document, file)}


def _read_ranks(folder: Location) -> dict[str, list[Shard]]:
    numbers = {int(match[1]) for match in map(_RANK_FILE.fullmatch, folder.names()) if match}
    files = [folder / ranks.file_name(rank) for rank in range(max(numbers, default=0) + 1)]
    if not numbers and (folder / _UNNUMBERED).is_file():
        files = [folder / _UNNUMBERED]
    elif absent := [file.name for rank, file in enumerate(files) if rank not in numbers]:
        raise DamagedError(folder, f"these ranks are missing: {some(absent)}")

    by_rank = list(read_each(weight_files.read_file, files))
    forms = [{name: (t.shape, t.dtype) for name, t in tensors.items()} for tensors in by_rank]
    for file, form in zip(files, forms, strict=True):
        if unlike := sorted({name for name, _ in form.items() ^ forms[0].items()}):
            problem = f"it differs from {files[0].name} in the shape, type or presence of"
            raise DamagedError(file, f"{problem} {some(unlike, 3)}")
    return {
        name: [Shard(tensors[name], file) for tensors, file in zip(by_rank, files, strict=True)]
        for name in by_rank[0]
    }


def _side_files(
    folder: Location, shards: dict[str, list[Shard]], findings: Findings, *, since_llama_3_1: bool
) -> dict[str, Tensor]:
    files = side_files.collect(folder, findings)
    if not side_files.of_tokenizer(files) and names.EMBEDDING in shards:
        rows = {shard.tensor.shape[0] for shard in shards[names.EMBEDDING] if shard.tensor.shape}
        files |= native_tokenizers.of_parent(folder, rows, findings)
    return native_tokenizers.for_transformers(files, findings, since_llama_3_1=since_llama_3_1)


def _without_tokenizer_of(
    base: Location, files: dict[str, Tensor], findings: Findings
) -> dict[str, Tensor]:
    """If the base has the same tokenizer, it has it with its chat template and special tokens."""
    own, theirs = side_files.of_tokenizer(files), side_files.collect(base, tokenizer_only=True)
    if not theirs or not native_tokenizers.has_same_words(own, theirs):
        return files
    findings.withdraw(native_tokenizers.OWN)
    return {name: file for name, file in files.items() if name not in own}


CONSOLIDATED = Consolidated()
