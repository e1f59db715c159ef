"""Reads one iteration of a Megatron checkpoint, of whichever kind it is."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from weightferry.containers import dcp
from weightferry.containers.torch_file import TorchFile
from weightferry.errors import DamagedError
from weightferry.formats import side_files
from weightferry.formats.interface import Padding, ReadOptions, Source
from weightferry.formats.megatron import (
    arguments,
    global_keys,
    model_config,
    rank_reader,
    source_limits,
)
from weightferry.formats.megatron.global_keys import COMMON
from weightferry.formats.megatron.parallel import Layout
from weightferry.model import Architecture, Findings, Model
from weightferry.model.architecture import Size
from weightferry.model.comparing import real_differences
from weightferry.model.stated import Stated, show
from weightferry.storage import Location

SIDE_FILES = "tokenizer"  # where Megatron-Bridge keeps them too


class _Settings(NamedTuple):
    architecture: Architecture  # but for vocab_size, which only the weights tell
    layout: Layout
    padding: Padding
    trained_length: int


def read(folder: Location, options: ReadOptions, findings: Findings) -> Source:
    format_name, legacy_model = "megatron", False
    if ranks := list(filter(rank_reader.FOLDER.fullmatch, folder.names())):
        first = TorchFile.open(folder / ranks[0] / rank_reader.FILE)
        container, legacy_model = "a file for each rank", rank_reader.is_legacy(first)
        format_name = "megatron-legacy" if legacy_model else "megatron-torch"
        found = _read_settings(first.content, first.file, folder, options, findings, legacy_model)
        assembled = rank_reader.read_megatron_ranks(
            folder, first, found.layout, found.architecture, findings
        )
    else:
        container = global_keys.backend_of(folder)
        index = dcp.DistributedCheckpoint(folder) if container == "torch_dist" else None
        found = _read_settings(*_common_state(folder, index), folder, options, findings)
        if index:
            assembled = global_keys.read_torch_dist(index, folder, findings)
        else:
            assembled = global_keys.read_zarr(folder, findings)

    architecture = replace(found.architecture, vocab_size=assembled.vocabulary_rows())
    for doubt in source_limits.about_source(architecture, legacy_model=legacy_model):
        findings.note(doubt)
    weights = assembled.weights(architecture, findings)
    return Source(
        model=Model(architecture, weights, side_files.collect(folder / SIDE_FILES)),
        format=format_name,
        folder=folder,
        container=container,
        parallelism=found.layout.sizes(experts=architecture.num_experts > 0),
        padding=found.padding,
        trained_length=found.trained_length,
    )


def _common_state(
    folder: Location, index: dcp.DistributedCheckpoint | None
) -> tuple[Any, Location]:
    """Up to Megatron 0.18 a file of its own; since then an object among the weights."""
    if (folder / COMMON).is_file():
        return TorchFile.open(folder / COMMON).content, folder / COMMON
    if index and global_keys.COMMON_STATE in index.keys:
        state = index.object(global_keys.COMMON_STATE)
        return state[0] if isinstance(state, list) and state else state, folder
    return None, folder


def _read_settings(
    content: Any,
    where: Location,
    folder: Location,
    options: ReadOptions,
    findings: Findings,
    legacy_model: bool = False,
) -> _Settings:
    args, run_config = arguments.saved_in(content, where), folder / model_config.RUN_CONFIG
    if args is None and not run_config.is_file():
        raise DamagedError(
            folder,
            f"it has neither saved args nor a {model_config.RUN_CONFIG}, so nothing describes it",
            f"Restore {COMMON} or that file.",
        )

    if args is None:
        stated = model_config.stated_in(run_config, options, findings)
        model_config.object_to_custom_code(stated)
        architecture = model_config.TABLE.architecture(stated, vocab_size=1)
    else:
        if not legacy_model:  # megatron-core's model never looks at this flag
            args = args | {"openai_gelu": False}
        stated = Stated(args, f"args in {where}", findings, options.corrections)
        architecture = arguments.TABLE.architecture(stated, vocab_size=1)
        if run_config.is_file():
            other = model_config.stated_in(run_config, options, findings)
            _require_agreement(architecture, stated, other)
    layout = arguments.layout(stated)
    padding = (model_config if args is None else arguments).padding(stated, layout.tp)
    return _Settings(architecture, layout, padding, stated.get("seq_length", Size, 0))


def _require_agreement(ours: Architecture, args: Stated, run_config: Stated) -> None:
    """We write both descriptions, for Megatron-LM and for Bridge. A user may edit only one."""
    if run_config.raw("_target_") != model_config.provider(ours):
        return
    theirs = model_config.TABLE.architecture(run_config, vocab_size=1)
    for name in real_differences(ours, theirs):
        args.findings.refusals.append(
            f"{name} is {show(getattr(ours, name))} by the {args.where} but "
            f"{show(getattr(theirs, name))} by {run_config.where}. "
            f"Say which with --set {name}=VALUE."
        )
