"""Reads NeMo 1: a `.nemo` archive, or the folder that it unpacks to."""

from dataclasses import replace

from weightferry import side_files
from weightferry.containers.documents import Document, read_yaml
from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron.blocks.heads import HEAD
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.nemo import nemo_1
from weightferry.dialects.nemo.nemo_1 import CONFIG, Nemo1
from weightferry.errors import DamagedError, some
from weightferry.findings import OPTIMIZER_STATE, Findings
from weightferry.formats.interface import Source
from weightferry.formats.megatron import global_keys, legacy, rank_reader
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location
from weightferry.tensors import Tensor, concat

_WEIGHTS = "model_weights.ckpt"
_TOKENIZER_FILES = {
    "model": "tokenizer.model",
    "vocab_file": "vocab.json",
    "merge_file": "merges.txt",
}


def read(root: Location, options: ReadOptions, findings: Findings) -> Source:
    document = read_yaml(root / CONFIG)
    configs = {CONFIG: ConfigFile(document, root / CONFIG)}
    if (weights := root / "model_weights").is_dir():
        state = global_keys.read(weights, global_keys.index_in(weights), findings, strip)
    else:
        state = StateDict(where=root, configs=configs)
        state = with_ranks(state, root, _WEIGHTS, options, findings)
    state = replace(state, configs=configs, files=_tokenizer(root, document, findings))
    return Source(state=state, dialect=Nemo1(), format="nemo", folder=root, container="NeMo 1")


def with_ranks(
    state: StateDict, root: Location, name: str, options: ReadOptions, findings: Findings
) -> StateDict:
    """`state`, which has the settings, with the shards in each rank's file of that name."""
    layout = nemo_1.layout_of(state, options)
    ranks = _read_ranks(root, name, layout, findings)
    dense = Layout(layout.tp, layout.pp, etp=layout.tp)
    return rank_reader.with_shards(state, ranks, dense, findings)


def strip(key: str) -> str:
    return key.removeprefix("model.").removeprefix("module.")


def _rename(key: str) -> str:
    key = strip(key)
    if key == "word_embeddings.weight":  # the last stage's copy of a tied embedding
        return HEAD
    return legacy.to_core(key) if key.startswith("language_model.") else rank_reader.from_core(key)


def _read_ranks(root: Location, name: str, layout: Layout, findings: Findings) -> rank_reader.Ranks:
    files = {
        (tp, stage, 0): _rank_folder(root, layout, tp, stage) / name
        for stage in range(layout.pp)
        for tp in range(layout.tp)
    }
    if absent := [file for file in files.values() if not file.is_file()]:
        raise DamagedError(root, f"these weights are missing: {some(absent, 3)}")
    ranks = {}
    for place, file in files.items():
        archive = TorchFile.open(file)
        content = archive.content if isinstance(archive.content, dict) else {}
        if content.get("optimizer_states"):
            findings.add(OPTIMIZER_STATE)
        states = [content[f"model{i}"] for i in range(layout.vp) if f"model{i}" in content]
        ranks[place] = [
            _with_halves_joined(rank_reader.read_chunk(archive, state, _rename, findings))
            for state in states or [content.get("state_dict", archive.content)]
        ]
    return ranks


def _rank_folder(root: Location, layout: Layout, tp: int, stage: int) -> Location:
    if layout.pp > 1:
        return root / f"tp_rank_{tp:02d}_pp_rank_{stage:03d}"
    return root / f"mp_rank_{tp:02d}" if layout.tp > 1 else root


def _with_halves_joined(chunk: rank_reader.Chunk) -> rank_reader.Chunk:
    """Without `fast-`, a gated MLP has its up rows in a second module."""
    for name in [name for name in chunk if "dense_h_to_4h_2" in name.rest]:
        first = name._replace(rest=name.rest.replace("dense_h_to_4h_2", "linear_fc1"))
        if entry := chunk.get(first):
            gate, up = entry.shard.tensor, chunk[name].shard.tensor
            if up.shape and (gate.shape, gate.dtype) == (up.shape, up.dtype):
                chunk[first] = entry._replace(shard=entry.shard._replace(tensor=concat([gate, up])))
                del chunk[name]
    return chunk


def _tokenizer(root: Location, document: Document, findings: Findings) -> dict[str, Tensor]:
    tokenizer, files = document.get("tokenizer"), dict[str, Tensor]()
    for key, name in _TOKENIZER_FILES.items():
        cited = tokenizer.get(key) if isinstance(tokenizer, dict) else None
        if isinstance(cited, str) and cited.startswith("nemo:"):
            file = root.inside(cited.removeprefix("nemo:"), root / CONFIG)
            files |= side_files.take(file, name, root, findings)
    return files
