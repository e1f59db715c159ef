"""Reads a NeMo 2 folder: `context/` and `weights/`."""

from dataclasses import replace
from functools import partial

from weightferry import side_files
from weightferry.containers.documents import Document, read_json, read_yaml
from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.interface import ReadOptions
from weightferry.dialects.nemo import adapter, vision
from weightferry.dialects.nemo.dialect import TOKENIZER, Nemo
from weightferry.dialects.nemo.model_yaml import MODEL_YAML
from weightferry.findings import Findings
from weightferry.formats import masters
from weightferry.formats.interface import Source
from weightferry.formats.megatron import global_keys, modelopt, optimizer
from weightferry.formats.megatron.global_keys import COMMON
from weightferry.mapping.wrappers import unwrapped
from weightferry.state_dict import ConfigFile
from weightferry.storage import Location
from weightferry.tensors import Tensor

CONTEXT = "context"
WEIGHTS = "weights"
PREFIX = "module."


def read(folder: Location, options: ReadOptions, findings: Findings) -> Source:
    weights, file = folder / WEIGHTS, folder / CONTEXT / MODEL_YAML
    modelopt.check_folder(weights, findings)
    document = read_yaml(file)
    index = global_keys.index_in(weights)
    state = global_keys.read(weights, index, findings, _strip)
    state = replace(
        state,
        configs={MODEL_YAML: ConfigFile(document, file)},
        files=_side_files(folder, document, file, findings),
    )
    state = optimizer.with_state_in_keys(state, weights, index, _strip)
    state = masters.if_wanted(state, options, findings)
    dialect = Nemo(was_trained=partial(_was_trained, weights))
    return Source(state=state, dialect=dialect, format="nemo", folder=folder, container="NeMo 2")


def read_adapter(folder: Location, findings: Findings) -> Source | None:
    if not folder.is_dir() or not (metadata := folder / WEIGHTS / adapter.METADATA).is_file():
        return None
    file = folder / CONTEXT / MODEL_YAML
    configs = {
        MODEL_YAML: ConfigFile(read_yaml(file), file),
        adapter.METADATA: ConfigFile(read_json(metadata), metadata),
    }
    state = global_keys.read_adapter(folder / WEIGHTS, findings, _strip)
    state = replace(state, where=folder, configs=configs)
    return Source(
        state=state,
        dialect=Nemo(),
        format="nemo",
        folder=folder,
        summarise_adapter=adapter.summarise,
    )


def _strip(key: str) -> str:
    return unwrapped(key).removeprefix(vision.TEXT_PREFIX)


def _was_trained(weights: Location) -> bool:
    if not (weights / COMMON).is_file():
        return False
    state = TorchFile.open(weights / COMMON).content
    step = state.get("global_step") if isinstance(state, dict) else None
    return isinstance(step, int) and step > 0


def _side_files(
    folder: Location, document: Document, file: Location, findings: Findings
) -> dict[str, Tensor]:
    context, tokenizer = folder / CONTEXT, document.get("tokenizer")
    collect = partial(side_files.collect, findings=findings, checkpoint=folder)
    tokenizer = tokenizer if isinstance(tokenizer, dict) else {}
    files = collect(context / "artifacts") | collect(context / TOKENIZER)
    # A tokenizer that was given by its hub name or an absolute path was not saved.
    model, name = tokenizer.get("model_path"), tokenizer.get("pretrained_model_name")
    if isinstance(model, str) and model in context.names():
        files |= side_files.take(context.inside(model, file), "tokenizer.model", folder, findings)
    elif isinstance(name, str) and name in context.names():
        files |= collect(context.inside(name, file))
    return files
