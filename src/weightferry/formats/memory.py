"""A source in memory: a transformers model, or a state dict with its config.

No tensor is copied as a whole, so a model on a GPU comes to the host one slab at a time.
"""

import json
from collections.abc import Mapping
from typing import Any

from weightferry.containers.documents import Document, read_json
from weightferry.dialects.hf import config as hf_config
from weightferry.dialects.hf.dialect import HuggingFace
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import UsageError, show
from weightferry.findings import Findings
from weightferry.formats.folders import file_of
from weightferry.formats.interface import Source
from weightferry.mapping.wrappers import without_wrappers
from weightferry.side_files.known import GENERATION
from weightferry.state_dict import ConfigFile, StateDict
from weightferry.storage import Location
from weightferry.tensors import DType, Tensor
from weightferry.tensors.in_memory import Array, InMemory

# DDP and torch.compile keep the model in these attributes.
_WRAPPED = ("module", "_orig_mod")


def read(source: Any, config: Any, options: ReadOptions, findings: Findings) -> Source:
    """`config` is a dictionary, a transformers config or a file. A model has its own."""
    if options.iteration is not None:
        raise UsageError("iteration is for a training run, and the source is in memory.")
    if isinstance(source, tuple) and len(source) == 2:
        source, config = source
    while inner := next((n for n in _WRAPPED if hasattr(source, n)), None):
        if _is_model(source) and inner == "module":
            break
        source = getattr(source, inner)

    files: dict[str, Tensor] = {}
    if isinstance(source, Mapping):
        where, arrays, document = "the state dict", source, _document(config)
    elif _is_model(source):
        where, document = f"the {type(source).__name__} in memory", _config_of(source, config)
        known = not hf_config.why_unknown(document, where, findings, options.corrections)
        arrays = _state_dict_of(source, known_family=known)
        if source.can_generate() and (generation := source.generation_config):
            files[GENERATION] = InMemory(generation.to_json_string().encode())
    else:
        raise UsageError(
            "A source is a path, an open Checkpoint, a transformers model, or a state dict with "
            f"its config, and not {show(source)}."
        )
    names = without_wrappers(list(map(str, arrays)), where, known_family=False)
    state = StateDict(
        where=where,
        configs={hf_config.NAME: ConfigFile(document, f"the config of {where}")},
        tensors={name: _tensor(arrays[key], key) for name, key in names.items()},
        files=files,
    )
    return Source(state=state, dialect=HuggingFace(), format="hf", folder=None, container="memory")


def _is_model(source: Any) -> bool:
    return all(hasattr(source, name) for name in ("state_dict", "config", "can_generate"))


def _document(config: Any) -> Document:
    if isinstance(config, Location):
        return read_json(file_of(config, hf_config.NAME))
    if hasattr(config, "to_json_string"):
        return dict(json.loads(config.to_json_string()))
    if not isinstance(config, Mapping):
        raise UsageError(
            "A state dict needs its config: a dictionary, a transformers config, or the path of a "
            "config.json. Pass it as `config`, or give the pair (state_dict, config) as the source."
        )
    # Through JSON, as a file would be: keys become text, and so does a torch dtype.
    text = json.dumps(dict(config), default=lambda value: str(value).removeprefix("torch."))
    return dict(json.loads(text))


def _config_of(model: Any, given: Any) -> Document:
    """A config is not kept up to date with its model. These are what `save_pretrained` sets."""
    if given is not None:
        return _document(given)
    name, dtype = type(model).__name__.removeprefix("FSDP"), str(model.dtype).removeprefix("torch.")
    document = _document(model.config)
    key = "torch_dtype" if "torch_dtype" in document else "dtype"
    return document | {"architectures": [name], key: dtype}


def _state_dict_of(model: Any, *, known_family: bool) -> Mapping[str, Any]:
    if hasattr(model, "peft_config"):
        raise UsageError(
            "The model has a PEFT adapter on it. Pass model.merge_and_unload(), or save the "
            "adapter and convert its base model with `lora`."
        )
    arrays: dict[str, Any] = model.state_dict()
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    for name, original in tied.items():
        both = [arrays[key] for key in (name, original) if key in arrays]
        if len(both) == 2 and both[0].data_ptr() == both[1].data_ptr():
            del arrays[name]
    for name in getattr(model, "_keys_to_ignore_on_save", None) or ():
        arrays.pop(name, None)
    if known_family or not hasattr(model, "all_tied_weights_keys"):
        return arrays
    # transformers 5 renames and fuses some tensors as it loads them. A family's rules know those
    # names. For any other model, only transformers can give the names that its files have.
    from transformers.core_model_loading import revert_weight_conversion

    return dict(revert_weight_conversion(model, arrays))


def _tensor(array: Any, name: str) -> Tensor:
    kind = str(getattr(array, "dtype", "")).removeprefix("torch.")
    if kind not in DType.__members__:
        raise UsageError(
            f"{name} is {kind or type(array).__name__}, which is no tensor that weightferry can "
            "store. Take it out of the state dict."
        )
    if getattr(array, "is_meta", False) or hasattr(array, "placements"):
        raise UsageError(
            f"{name} is offloaded or sharded, so this process does not hold its values. Gather the "
            "full state dict first, or save a checkpoint and convert that."
        )
    return Array(array, DType[kind])
