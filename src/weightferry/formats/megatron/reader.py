"""Reads one iteration of a Megatron checkpoint, of whichever kind it is."""

from dataclasses import replace
from typing import Any

from weightferry import side_files
from weightferry.containers import dcp
from weightferry.containers.documents import read_json, read_yaml
from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.megatron import adapter
from weightferry.dialects.megatron.dialect import Megatron
from weightferry.dialects.megatron.settings import arguments
from weightferry.dialects.megatron.settings.model_config import RUN_CONFIG
from weightferry.dialects.megatron.source import run_settings
from weightferry.dialects.megatron.source.overrides import VERL_CONFIG
from weightferry.errors import DamagedError
from weightferry.findings import Findings
from weightferry.formats import masters
from weightferry.formats.interface import Source
from weightferry.formats.megatron import (
    fpdt,
    fsdp_dtensor,
    global_keys,
    iterations,
    modelopt,
    optimizer,
    rank_reader,
)
from weightferry.formats.megatron.global_keys import BACKENDS_FILE, COMMON
from weightferry.mapping.wrappers import unwrapped
from weightferry.side_files import sidecar
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location

SIDE_FILES = "tokenizer"  # where Megatron-Bridge keeps them too


def read(folder: Location, options: ReadOptions, findings: Findings) -> Source:
    is_ours = (folder / sidecar.NAME).is_file()
    name, dialect = "megatron", Megatron(written_by_us=is_ours)
    modelopt.check_folder(folder, findings)
    if ranks := list(filter(rank_reader.FOLDER.fullmatch, folder.names())):
        first = TorchFile.open(folder / ranks[0] / rank_reader.FILE)
        modelopt.check_rank_file(first, findings)
        container, is_legacy = "a file for each rank", rank_reader.is_legacy(first)
        name = "megatron-legacy" if is_legacy else "megatron-torch"
        common = first.content
        state = StateDict(where=folder, configs=_configs(common, first.file, folder))
        version = fpdt.row_order(state, rank_reader.checkpoint_version(first), options, findings)
        dialect = replace(dialect, legacy_model=is_legacy, checkpoint_version=version)
        layout = run_settings.layout_of(state, options)
        by_rank = rank_reader.read_ranks(folder, first, layout, findings)
        state = rank_reader.with_shards(state, by_rank, layout, findings)
        state = optimizer.with_state_in_ranks(state, folder, first, by_rank)
    elif index := fsdp_dtensor.index_in(folder):
        container = fsdp_dtensor.NAME
        common = fsdp_dtensor.common_state(index)
        configs = _configs(common, folder, folder)
        state = replace(fsdp_dtensor.read(index, folder, findings), configs=configs)
        fsdp_dtensor.require_parts_apart(state, run_settings.layout_of(state, options))
        state = optimizer.with_state_in_keys(state, folder, index, fsdp_dtensor.rename)
    else:
        _require_backends_file(folder)
        index = global_keys.index_in(folder)
        container = "torch_dist" if index else "zarr"
        common, file = _common_state(folder, index)
        configs = _configs(common, file, folder)
        state = replace(global_keys.read(folder, index, findings, unwrapped), configs=configs)
        state = optimizer.with_state_in_keys(state, folder, index, unwrapped)

    if container != fsdp_dtensor.NAME:  # which has only masters
        state = masters.if_wanted(state, options, findings)
    if beside := iterations.model_beside(folder):
        files = side_files.collect(beside, findings, checkpoint=folder.parent)
    else:
        files = side_files.collect(folder / SIDE_FILES, findings, checkpoint=folder)
    return Source(
        state=replace(state, files=files),
        dialect=replace(dialect, was_trained=not (is_ours or _is_at_step_0(common))),
        format=name,
        folder=folder,
        container=container,
        base=beside,
    )


def read_adapter(folder: Location, findings: Findings) -> Source | None:
    file = folder / RUN_CONFIG
    if not file.is_file() or not (document := read_yaml(file)).get("peft"):
        return None
    configs = {RUN_CONFIG: ConfigFile(document, file)}
    state = replace(global_keys.read_adapter(folder, findings), configs=configs)
    return Source(
        state=state,
        dialect=Megatron(),
        format="megatron",
        folder=folder,
        summarise_adapter=adapter.summarise,
    )


def _is_at_step_0(common: Any) -> bool:
    """An importer records that. A trainer such as verl records no step at all."""
    step = common.get("iteration") if isinstance(common, dict) else None
    return isinstance(step, int | str) and step in (0, iterations.RELEASE)


def _require_backends_file(folder: Location) -> None:
    """Without it, the folder is unfinished, or in torch_dcp, or not Megatron's at all."""
    if (folder / BACKENDS_FILE).is_file():
        return
    is_dcp = (folder / dcp.INDEX).is_file() and not (folder / COMMON).is_file()
    if is_dcp and any(key.startswith("model") for key in dcp.DistributedCheckpoint(folder).keys):
        raise global_keys.unread_format(folder, "torch_dcp")
    raise DamagedError(
        folder,
        f"it has no mp_rank folders and no {BACKENDS_FILE}, which Megatron writes last, "
        "so it may be half written",
        "Choose another one with --iteration, or leave out --from if it is in another format.",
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


def _configs(content: Any, where: Location, folder: Location) -> dict[str, ConfigFile]:
    """The `args` in the loaded file `where`, and Megatron-Bridge's config. Either may be absent."""
    configs = {}
    if (args := arguments.saved_in(content, where)) is not None:
        configs[arguments.ARGS] = ConfigFile(args, where)
    if (file := folder / RUN_CONFIG).is_file():
        configs[RUN_CONFIG] = ConfigFile(read_yaml(file), file)
    if folder.name == iterations.VERL_WEIGHTS and (saved := verl_config(folder.parent)):
        configs[VERL_CONFIG] = saved
    return configs


def verl_config(root: Location) -> ConfigFile | None:
    """The config that verl built the model from. `root` has the folders of the weights."""
    files = [root / VERL_CONFIG, *([root.parent / VERL_CONFIG] if root.name == "model" else [])]
    return next((ConfigFile(read_json(file), file) for file in files if file.is_file()), None)
