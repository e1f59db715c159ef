"""Sharded safetensors, as torch's HuggingFaceStorageWriter and NeMo Automodel write them.

Each rank's files hold its slices under the names of the whole tensors. Nothing records the whole
shapes or the number of ranks.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import msgspec

from weightferry.containers import safetensors
from weightferry.containers.documents import Document, parsing
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.formats.trainers.format import Joined, TrainerFormat
from weightferry.formats.trainers.optimizer.dcp import find as find_optimizer
from weightferry.storage import Location, read_each
from weightferry.tensors import Shape, Tensor, Zeros
from weightferry.tensors.tiling import Chunk, CoverageError, assemble

_FILE = re.compile(r"shard-(\d{5})-model-(\d{5})-of-(\d{5})\.safetensors")
_OFFSETS = ("DCP_SHARDING_INFO", "dcp_custom_metadata")  # the second is torch 2.8's name for it
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|embeddings?)\.weight$")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")
_OR_ANOTHER_CONFIG = " If none is missing, the config is that of another model."


class _Place(msgspec.Struct):
    saved_offsets: tuple[int, ...]


class _File(NamedTuple):
    """Each rank writes its slices to several files, the parts. All three numbers count from 1."""

    rank: int
    part: int
    parts: int

    def __str__(self) -> str:
        return f"shard-{self.rank:05}-model-{self.part:05}-of-{self.parts:05}.safetensors"


@dataclass(frozen=True, kw_only=True)
class SlicedSafetensors(TrainerFormat):
    name: ClassVar = "dcp-safetensors"
    container: ClassVar = "safetensors"

    def join(self, folder: Location, options: ReadOptions, findings: Findings) -> Joined:
        files = _files(folder)
        slices: dict[str, list[Chunk]] = defaultdict(list)
        names_in_part: dict[int, set[str]] = defaultdict(set)
        held = read_each(_read, [folder / str(file) for file in files])
        for file, chunks in zip(files, held, strict=True):
            names_in_part[file.part].update(chunks)
            for name, chunk in chunks.items():
                slices[name].append(chunk)
        # A rank writes no file for a part of which it holds nothing, as in a pipeline. So an
        # absent file counts only if all of that part's tensors have fewer slices than others.
        most = max(map(len, slices.values()), default=0)
        ranks, present = range(1, files[-1].rank + 1), set(files)
        for part, names in names_in_part.items():
            expected = (files[0]._replace(rank=rank, part=part) for rank in ranks)
            absent = [file for file in expected if file not in present]
            if absent and all(len(slices[name]) + len(absent) == most for name in names):
                raise _missing(folder, absent)
        _require_like_other_layers(slices, folder)
        tensors = {name: _whole(name, chunks, folder) for name, chunks in slices.items()}
        return Joined(tensors, folder, find_optimizer(folder))

    def check_against(self, document: Document, joined: Joined) -> None:
        """Without the last ranks the tensors have no holes. They are only too small."""
        text = document.get("text_config")
        sizes = document | (text if isinstance(text, dict) else {})
        shapes = {name: tensor.shape for name, tensor in joined.tensors.items() if tensor.shape}
        lengths = {
            "vocab_size": {n: s[0] for n, s in shapes.items() if _EMBEDDING.search(n)},
            "hidden_size": {n: s[0] for n, s in shapes.items() if len(s) == 1 and "norm" in n},
        }
        for key, found in lengths.items():
            if found and type(size := sizes.get(key)) is int and max(found.values()) < size:
                name = max(found, key=found.__getitem__)
                raise _last_ranks_missing(
                    joined.folder,
                    f"{name} has {found[name]:,} of the {size:,} rows that the config's {key} "
                    "asks for",
                    _OR_ANOTHER_CONFIG,
                )
        # The last stage of a pipeline takes whole layers with it, and leaves the rest as they are.
        layers = [int(match[1]) + 1 for match in map(_LAYER.search, shapes) if match]
        if layers and type(depth := sizes.get("num_hidden_layers")) is int and max(layers) < depth:
            raise _last_ranks_missing(
                joined.folder,
                f"it has {max(layers):,} of the {depth:,} layers that the config asks for",
                _OR_ANOTHER_CONFIG,
            )


def _files(folder: Location) -> list[_File]:
    files = [_File(*map(int, m.groups())) for m in map(_FILE.fullmatch, folder.names()) if m]
    if len({file.parts for file in files}) != 1:
        problem = "the shard-* files of several saves" if files else "no shard-* files"
        raise DamagedError(folder, f"it holds {problem}")
    first, ranks, parts = files[0], {f.rank for f in files}, {f.part for f in files}
    absent = [first._replace(rank=rank) for rank in range(1, max(ranks)) if rank not in ranks]
    absent += [first._replace(part=p) for p in range(1, first.parts + 1) if p not in parts]
    if absent:
        raise _missing(folder, absent)
    return files


def _missing(folder: Location, files: Iterable[_File]) -> DamagedError:
    listed = some((f"rank {file.rank - 1} ({file})" for file in files), 3)
    return DamagedError(
        folder, f"files are missing: {listed}", "Copy the files of every rank there."
    )


def _last_ranks_missing(folder: Location, evidence: str, more: str = "") -> DamagedError:
    last = _files(folder)[-1]
    following = last._replace(rank=last.rank + 1, part=1)
    return DamagedError(
        folder,
        f"{evidence}, so rank {last.rank} ({following}) seems to be missing, and any after it",
        f"Copy the files of every rank there, and no others.{more}",
    )


def _require_like_other_layers(slices: dict[str, list[Chunk]], folder: Location) -> None:
    """Ranks that hold copies share the writing, so a missing one shortens only some tensors."""
    alike: dict[tuple[str, Shape], dict[str, int]] = defaultdict(dict)
    for name, chunks in slices.items():
        if all(tensor.size for _, tensor in chunks):  # an empty slice marks the true end
            first = min(chunks, key=lambda chunk: chunk[0])[1]
            alike[re.sub(r"\.\d+\.", ".", name), first.shape][name] = len(chunks)
    for counts in alike.values():
        short, long = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
        if counts[short] < counts[long]:
            raise _last_ranks_missing(folder, f"{short} has fewer slices than {long}")


def _read(file: Location) -> dict[str, Chunk]:
    tensors, metadata = safetensors.read_with_metadata(file)
    with parsing(file, "record of its slices"):
        notes = msgspec.json.decode(metadata, type=dict[str, str])
        text = notes[next((key for key in _OFFSETS if key in notes), _OFFSETS[0])]
        places = msgspec.json.decode(text, type=dict[str, _Place])
        return {name: (places[name].saved_offsets, tensor) for name, tensor in tensors.items()}


def _whole(name: str, chunks: list[Chunk], folder: Location) -> Tensor:
    first = chunks[0][1]
    for corner, tensor in chunks:
        if not len(corner) == len(tensor.shape) == len(first.shape) or tensor.dtype != first.dtype:
            raise DamagedError(folder, f"the slices of {name} differ in their axes or their type")
    if not first.size and not any(tensor.size for _, tensor in chunks):
        return Zeros(first.shape, first.dtype)
    # An empty slice lies at the end of its axis, so it too shows how long that is.
    shape: Shape = tuple(
        max(corner[axis] + tensor.shape[axis] for corner, tensor in chunks)
        for axis in range(len(first.shape))
    )
    try:
        return assemble(shape, chunks)
    except CoverageError as error:
        raise _last_ranks_missing(folder, f"in {name}, {error}") from None


SLICED_SAFETENSORS = SlicedSafetensors()
