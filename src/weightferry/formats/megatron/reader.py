"""Reads one iteration of a Megatron checkpoint, of whichever kind it is."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from weightferry.containers import dcp
from weightferry.containers.documents import read_yaml
from weightferry.containers.torch_file import TorchFile
from weightferry.errors import DamagedError
from weightferry.formats import side_files
from weightferry.formats.interface import Padding, ReadOptions, Source
from weightferry.formats.megatron import arguments, global_keys, model_config, rank_reader
from weightferry.formats.megatron.doubts import doubts
from weightferry.formats.megatron.global_keys import COMMON
from weightferry.formats.megatron.parallel import Layout
from weightferry.model import Architecture, Findings, Model
from weightferry.model.comparing import real_differences
from weightferry.model.stated import Stated, show
from weightferry.storage import Location

SIDE_FILES = "tokenizer"  # where Megatron-Bridge keeps them too


class _Settings(NamedTuple):
    architecture: Architecture  # but for vocab_size, which only the weights tell
    layout: Layout
    padding: Padding


def read(folder: Location, options: ReadOptions, findings: Findings) -> Source:
    format_name, legacy_model = "megatron", False
    if ranks := list(filter(rank_reader.FOLDER.fullmatch, folder.names())):
        first = TorchFile.open(folder / ranks[0] / rank_reader.FILE)
        container, legacy_model = "a file for each rank", rank_reader.is_legacy(first)
        format_name = "megatron-legacy" if legacy_model else "megatron-torch"
        found = _read_settings(first.content, first.file, folder, options, findings)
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
    for doubt in doubts(architecture, legacy_model=legacy_model):
        findings.note(doubt)
    weights = assembled.weights(architecture, findings)
    return Source(
        model=Model(architecture, weights, side_files.collect(folder / SIDE_FILES)),
        format=format_name,
        folder=folder,
        container=container,
        parallelism=found.layout.sizes(experts=architecture.num_experts > 0),
        padding=found.padding,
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
    content: Any, where: Location, folder: Location, options: ReadOptions, findings: Findings
) -> _Settings:
    args, run_config = arguments.saved_in(content, where), folder / model_config.RUN_CONFIG
    if args is None and not run_config.is_file():
        raise DamagedError(
            folder,
            f"it has neither saved args nor a {model_config.RUN_CONFIG}, so nothing describes it",
            f"Restore {COMMON} or that file.",
        )

    def configured() -> Stated:
        values = model_config.saved_in(read_yaml(run_config), run_config)
        return Stated(values, run_config, findings, options.corrections)

    if args is None:
        stated = configured()
        model_config.object_to_special_classes(stated)
        architecture = model_config.TABLE.architecture(stated, vocab_size=1)
        layout = arguments.layout(stated)
        return _Settings(architecture, layout, model_config.padding(stated, layout.tp))

    stated = Stated(args, f"args in {where}", findings, options.corrections)
    architecture, layout = (
        arguments.TABLE.architecture(stated, vocab_size=1),
        arguments.layout(stated),
    )
    # We write both descriptions, for Megatron-LM and for Bridge. A user may edit only one.
    if run_config.is_file() and (other := configured()).raw("_target_") == model_config.provider(
        architecture
    ):
        theirs = model_config.TABLE.architecture(other, vocab_size=1)
        for name in real_differences(architecture, theirs):
            findings.refusals.append(
                f"{name} is {show(getattr(architecture, name))} by the {stated.where} but "
                f"{show(getattr(theirs, name))} by {run_config}. Say which with --set {name}=VALUE."
            )
    return _Settings(architecture, layout, arguments.padding(stated, layout.tp))
