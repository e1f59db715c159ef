"""Reads one iteration of a Megatron checkpoint, of whichever kind it is."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from weightferry.containers import dcp
from weightferry.containers.torch_file import TorchFile
from weightferry.errors import DamagedError
from weightferry.formats import side_files, sidecar
from weightferry.formats.interface import DoubtfulLength, Padding, ReadOptions, Source
from weightferry.formats.megatron import (
    arguments,
    forks,
    from_base,
    global_keys,
    iterations,
    model_config,
    names,
    rank_reader,
    releases,
    source_limits,
)
from weightferry.formats.megatron.assembled import unwrapped
from weightferry.formats.megatron.global_keys import COMMON
from weightferry.formats.megatron.parallel import Layout
from weightferry.model import Architecture, Findings, Model
from weightferry.model.architecture import Size
from weightferry.model.comparing import real_differences
from weightferry.model.stated import Stated, show
from weightferry.storage import Location

SIDE_FILES = "tokenizer"  # where Megatron-Bridge keeps them too

_SLIME_LENGTH = 4096  # which it puts in place of a length that the user did not give


class _Settings(NamedTuple):
    architecture: Architecture  # but for vocab_size, which only the weights tell
    layout: Layout
    padding: Padding
    stated: Stated
    doubtful_length: DoubtfulLength | None = None
    is_the_bases: bool = False  # whether the run saved no description of its own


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
            assembled = global_keys.read_torch_dist(index, folder, findings, unwrapped)
        else:
            assembled = global_keys.read_zarr(folder, findings, unwrapped)

    architecture = replace(found.architecture, vocab_size=assembled.vocabulary_rows())
    if found.is_the_bases:  # a run may have left out the base's prediction layers
        parsed = map(names.Name.parse, assembled.tensors)
        layers = {name.layer for name in parsed if name.stack == names.PREDICTION}
        architecture = replace(architecture, num_nextn_predict_layers=len(layers))
    for note in source_limits.notes(architecture):
        findings.note(note)
    weights = assembled.weights(architecture, findings)
    if beside := iterations.model_beside(folder):
        files = side_files.collect(beside, findings, checkpoint=folder.parent)
    else:
        files = side_files.collect(folder / SIDE_FILES, findings, checkpoint=folder)
    return Source(
        model=Model(architecture, weights, files),
        format=format_name,
        folder=folder,
        container=container,
        parallelism=found.layout.sizes(experts=architecture.num_experts > 0),
        padding=found.padding,
        trained_length=found.stated.get("seq_length", Size, 0),
        doubtful_length=found.doubtful_length,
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
    base, is_ours = options.base, (folder / sidecar.NAME).is_file()
    if args is None and run_config.is_file():
        found = _from_run_config(model_config.stated_in(run_config, options, findings))
    else:
        values = forks.without_placeholders(args or {})
        if not legacy_model:  # megatron-core's model never looks at this flag
            values["openai_gelu"] = False
        stated = Stated(values, f"args in {where}", findings, options.corrections)
        if not stated.has_key("hidden_size"):
            return _from_base_alone(stated, base, folder)
        found = _from_args(stated)
        if run_config.is_file():
            other = model_config.stated_in(run_config, options, findings)
            _require_agreement(found.architecture, stated, other)
        elif not is_ours:
            source_limits.require_one_reading(found.architecture, stated, legacy_model=legacy_model)
    if base is None or is_ours:
        return found
    return found._replace(architecture=from_base.unstated(found.architecture, base, found.stated))


def _from_args(stated: Stated) -> _Settings:
    architecture = arguments.TABLE.architecture(stated, vocab_size=1)
    layout, doubt = arguments.layout(stated), None
    if releases.is_slime(stated) and architecture.max_position_embeddings == _SLIME_LENGTH:
        doubt = DoubtfulLength("the placeholder of slime and miles", trained=0)
    return _Settings(architecture, layout, arguments.padding(stated, layout.tp), stated, doubt)


def _from_run_config(stated: Stated) -> _Settings:
    model_config.object_to_custom_code(stated)
    architecture = model_config.TABLE.architecture(stated, vocab_size=1)
    layout, doubt = arguments.layout(stated), None
    if architecture.positions == "rope":  # training replaces the model's length with its own
        doubt = DoubtfulLength("the run's seq_length", architecture.max_position_embeddings)
    return _Settings(architecture, layout, model_config.padding(stated, layout.tp), stated, doubt)


def _from_base_alone(stated: Stated, base: Architecture | None, folder: Location) -> _Settings:
    if base is None:
        raise DamagedError(
            folder,
            f"it has neither args with the model's sizes nor a {model_config.RUN_CONFIG}, so "
            "nothing describes it",
            "ms-swift 4 and verl save none: pass --base with the model that the run started from. "
            f"Otherwise restore {COMMON} or that file.",
        )
    layout = arguments.layout(stated)
    padding = arguments.padding(stated, layout.tp)
    return _Settings(from_base.whole(base, stated), layout, padding, stated, is_the_bases=True)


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
