"""Reads Megatron-DeepSpeed's `global_stepN/`: the legacy model in the files of DeepSpeed's engine.

Without its pipeline engine, each tensor rank has the model in `mp_rank_NN_model_states.pt`. With
it, those files have only the settings, and each layer has a file for each tensor rank.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from weightferry.containers.documents import parsing
from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron.blocks.heads import HEAD
from weightferry.dialects.megatron.dialect import Megatron
from weightferry.dialects.megatron.parallel import Layout
from weightferry.dialects.megatron.settings import arguments
from weightferry.dialects.megatron.source import run_settings
from weightferry.errors import DamagedError, RefusedError, some
from weightferry.findings import OPTIMIZER_STATE, Findings
from weightferry.formats.folders import folder_of
from weightferry.formats.interface import Source, SourceFormat
from weightferry.formats.megatron import fpdt, legacy, rank_reader
from weightferry.formats.megatron.deepspeed_masters import with_masters
from weightferry.formats.megatron.rank_reader import Chunk
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model.features import Depth
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location, read_each

_RANK_FILE = re.compile(r"(?:zero_pp_rank_0_)?mp_rank_(\d{1,6})_model_states\.pt")
_LAYER_FILE = re.compile(r"layer_(\d{1,6})(?:-model_(\d{1,6}))?-model_states\.pt")
_CACHED = ("rotary_pos_emb",)  # the pipeline keeps its table of RoPE's angles among the args
_ENCODER = "language_model.encoder."
_EMBEDDING_KEY = "word_embeddings.weight"

Layers = dict[int, int]  # the number of each transformer layer, by that of its files


@dataclass(frozen=True, kw_only=True)
class MegatronDeepSpeed(SourceFormat):
    """One step's folder. `formats.runs` finds that in a run."""

    def read(self, location: Location, options: ReadOptions, findings: Findings) -> Source:
        folder = folder_of(location)
        listed = folder.names()
        if experts := [name for name in listed if "expert" in name and name.endswith("_states.pt")]:
            raise RefusedError(
                f"{folder} has DeepSpeed's own mixture of experts, as in {experts[0]}. It drops "
                "tokens beyond each expert's capacity, so no other format computes that model."
            )
        files = {int(m[1]): folder / m[0] for m in map(_RANK_FILE.fullmatch, listed) if m}
        if not files:
            raise DamagedError(folder, f"{_rank_file(0)}, which has its args, is missing")
        first = TorchFile.open(files[min(files)])
        if (args := arguments.saved_in(first.content, first.file)) is None:
            raise DamagedError(first.file, "it has no args, which describe the model")
        args = {key: value for key, value in args.items() if key not in _CACHED}
        state = StateDict(where=folder, configs={arguments.ARGS: ConfigFile(args, first.file)})
        layout = run_settings.layout_of(state, options)
        tp = layout.tp

        rename: Callable[[str], str] = legacy.to_core
        if is_pipeline := first.content.get("module") is None:
            chunks, layers = _read_layers(folder, _steps_with_weights(state, options), tp, findings)
            rename = partial(_from_pipeline, layers)
        else:
            chunks = _read_ranks(folder, files, first, tp, findings)
        unrounded = options.wants_masters
        chunks = with_masters(chunks, folder, layout, rename, findings, unrounded=unrounded)
        if any(name.endswith("_optim_states.pt") for name in listed):
            findings.add(OPTIMIZER_STATE)
        ranks = {(rank, 0, 0): [chunk] for rank, chunk in enumerate(chunks)}
        version = fpdt.row_order(state, _checkpoint_version(first), options, findings)
        return Source(
            state=rank_reader.with_shards(state, ranks, Layout(tp, etp=tp), findings),
            dialect=Megatron(legacy_model=True, checkpoint_version=version),
            format="megatron-deepspeed",
            folder=folder,
            container="a file for each layer and rank" if is_pipeline else "a file for each rank",
        )


def _checkpoint_version(first: TorchFile) -> float:
    with parsing(first.file, "checkpoint_version"):
        return float(first.content.get("checkpoint_version", 0))


def _steps_with_weights(state: StateDict, options: ReadOptions) -> int:
    """The embedding, the layers, the final norm, and the head unless it is tied."""
    args, where = state.configs[arguments.ARGS]
    cfg = TypedConfig(args, f"args in {where}", corrections=options.corrections)
    is_untied = cfg.get("untie_embeddings_and_output_weights", bool, False)
    return int(cfg.get("num_layers", Depth, 0) + 2 + is_untied)


def _rank_file(rank: int) -> str:
    return f"mp_rank_{rank:02}_model_states.pt"


def _layer_file(number: int, rank: int) -> str:
    return f"layer_{number:02}-model_{rank:02}-model_states.pt"


def _read_ranks(
    folder: Location, files: dict[int, Location], first: TorchFile, tp: int, findings: Findings
) -> list[Chunk]:
    expected = [_rank_file(rank) for rank in range(tp)]
    rank_reader.require_ranks(folder, f"TP={tp}", expected, [_rank_file(rank) for rank in files])
    chunks = []
    for archive in (first, *read_each(TorchFile.open, [files[rank] for rank in range(1, tp)])):
        rank_reader.require_same_iteration(archive, first)
        module = archive.content.get("module") if isinstance(archive.content, dict) else None
        chunks.append(rank_reader.read_chunk(archive, module, legacy.to_core, findings))
    return chunks


def _read_layers(
    folder: Location, steps: int, tp: int, findings: Findings
) -> tuple[list[Chunk], Layers]:
    """A file's number counts all the steps of the pipeline, of which `steps` have weights."""
    files: dict[int, dict[int, Location]] = defaultdict(dict)
    for match in filter(None, map(_LAYER_FILE.fullmatch, folder.names())):
        files[int(match[1])][int(match[2] or 0)] = folder / match[0]
    # Forks of the fork number their steps otherwise, but none has fewer with weights.
    expected = range(1, 1 + steps) if len(files) < steps else sorted(files)
    places = [(number, rank) for number in expected for rank in range(tp)]
    absent = [_layer_file(number, rank) for number, rank in places if rank not in files[number]]
    if absent:
        raise DamagedError(folder, f"its args say TP={tp}, but these are missing: {some(absent)}")

    chunks: list[Chunk] = [{} for _ in range(tp)]
    layers: Layers = {}
    archives = read_each(TorchFile.open, [files[number][rank] for number, rank in places])
    for (number, rank), archive in zip(places, archives, strict=True):
        stored = [key for key, _ in archive.entries(archive.content)]
        if any("attention." in key for key in stored):
            layers.setdefault(number, len(layers))
        rename = partial(_from_step, layers, number)
        chunk = rank_reader.read_chunk(archive, archive.content, rename, findings)
        for name, entry in chunk.items():
            if chunks[rank].setdefault(name, entry) is not entry:
                raise DamagedError(archive.file, f"another layer's file has {name} too")
    return chunks, layers


def _from_pipeline(layers: Layers, name: str) -> str:
    """The pipeline names a parameter by its step's number, or as a part of the tied embedding."""
    number, _, key = name.replace("tied_modules.embed.", "0.").partition(".")
    return _from_step(layers, int(number), key) if number.isdecimal() else name


def _from_step(layers: Layers, number: int, key: str) -> str:
    """megatron-core's name for a key in that step of the pipeline."""
    if number in layers:
        return legacy.to_core(f"{_ENCODER}layers.{layers[number]}.{key}")
    if number <= min(layers, default=number):
        return f"embedding.{key}"
    if key in ("weight", "bias"):
        return legacy.to_core(f"{_ENCODER}final_norm.{key}")
    return HEAD if key in ("lm_head.weight", _EMBEDDING_KEY) else key


MEGATRON_DEEPSPEED = MegatronDeepSpeed()
