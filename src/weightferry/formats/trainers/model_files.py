"""Finds the config and the tokenizer of a step where its trainer keeps them."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from weightferry import codecs, side_files
from weightferry.containers.documents import Document, read_json
from weightferry.dialects.hf import config
from weightferry.dialects.hf.spelling import DTYPE_KEYS
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import UsageError
from weightferry.findings import Findings
from weightferry.formats import runs
from weightferry.formats.folders import file_of
from weightferry.formats.hf.shards import ENTRY_KEY
from weightferry.state_dict import ConfigFile
from weightferry.storage import Location
from weightferry.tensors import DType, Tensor
from weightferry.tensors.dtypes import FLOATS

# Those of verl, NeMo Automodel and VeOmni, and that of older releases of verl for an adapter.
_SUBFOLDERS = ("huggingface", ".hf_metadata", "model_assets", "lora_adapter")
_WEIGHTS_IN_A_STEP = re.compile(r"pytorch_model_fsdp_\d+|model")
_MOST_LEVELS = 4  # the weights, the step, a folder of steps and the run


def places(folder: Location) -> Iterator[Location]:
    """The folders that may hold such files, from that of the weights up to that of the run."""
    for _ in range(_MOST_LEVELS):
        yield folder
        yield from (folder / name for name in _SUBFOLDERS if (folder / name).is_dir())
        is_in_step = _WEIGHTS_IN_A_STEP.fullmatch(folder.name) or runs.is_tracked(folder)
        if not (is_in_step or runs.is_step(folder) or runs.holds_steps(folder)):
            return
        folder = folder.parent


def find(
    folder: Location, tensors: Mapping[str, Tensor], options: ReadOptions, findings: Findings
) -> tuple[ConfigFile, dict[str, Tensor]]:
    """The config, made to describe how `tensors` are stored, and the side files."""
    own = next((place for place in places(folder) if _has_model_config(place)), None)
    given = file_of(options.config, config.NAME) if options.config else None
    home = own or options.base_folder
    if file := given or (home and home / config.NAME):
        document = read_json(file)
    elif not (document := options.base_config()):
        raise UsageError(
            f"{folder} holds weights, but its trainer saved no config.json with them. Name the "
            "model that the run started from with --base DIR, or its config.json with --config."
        )
    if not given:
        findings.note(f"Took the config from {file or '--base'}.")

    files = side_files.collect(own, findings, config=document) if own else {}
    if not side_files.of_tokenizer(files):
        files |= tokenizer_near(folder, findings)
    beside_config = given.parent if given and given.name == config.NAME else None
    if other := options.base_folder or beside_config:
        more = side_files.collect(other, findings, config=document)
        replaced = side_files.of_tokenizer(more) if side_files.of_tokenizer(files) else {}
        files = {name: each for name, each in more.items() if name not in replaced} | files
    return ConfigFile(_describing(document, tensors), file or folder), files


def tokenizer_near(folder: Location, findings: Findings) -> dict[str, Tensor]:
    """The files of the first tokenizer that the run saved, in the step or further up."""
    found = (side_files.collect(place, findings, tokenizer_only=True) for place in places(folder))
    return next(filter(None, found), {})


def _has_model_config(place: Location) -> bool:
    """A run's folder may have a config.json with the settings of training."""
    file = place / config.NAME
    return file.is_file() and "model_type" in read_json(file)


def _describing(document: Document, tensors: Mapping[str, Tensor]) -> Document:
    """The config is often that of the model before training, whose weights had another type."""
    document = {key: value for key, value in document.items() if key != ENTRY_KEY}
    counts = Counter[DType]()
    for tensor in tensors.values():
        counts[tensor.dtype] += tensor.size
    if not any(dtype.itemsize == 1 and dtype.name != "bool" for dtype in counts):
        document = codecs.without_config(document)
    if floats := [dtype for dtype in counts if dtype in FLOATS]:
        dtype_keys = [key for key in DTYPE_KEYS if key in document]
        document |= dict.fromkeys(dtype_keys, str(max(floats, key=counts.__getitem__)))
    if isinstance(classes := document.get("architectures"), list):  # FSDP2 renames the class
        document["architectures"] = [str(name).removeprefix("FSDP") for name in classes]
    return document
