"""llama.cpp writes GGUF itself, so a user who asks for it is given the commands that get there."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from weightferry import formats
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import UsageError, WeightferryError
from weightferry.findings import Findings
from weightferry.formats import runs
from weightferry.options import ConvertOptions, source_options_in
from weightferry.storage import Address, is_address, locate

_SUFFIX = ".gguf"


def refuse(source: object, destination: Address, to: str, options: ConvertOptions) -> None:
    """Raise if the destination's name or the format asks for GGUF."""
    name = str(destination).rstrip("/")
    has_suffix = name.lower().endswith(_SUFFIX)
    if not has_suffix and to.lower() != "gguf":
        return
    name = os.path.basename(name) if "://" in name else os.path.expanduser(name)
    file, stem = (name, name[: -len(_SUFFIX)]) if has_suffix else (name + _SUFFIX, name)
    folder, commands = f"{stem}-hf", []
    flags = list(_flags({**source_options_in(options), "model": options.get("model")}))
    is_ready = is_adapter = False
    if is_address(source):
        address = os.path.expanduser(source)
        is_ready, is_adapter = _kind_of(address)
        if is_ready and not flags:
            folder = address
        else:
            commands.append(["weightferry", "convert", address, folder, *flags])
        way = "Run:"
    else:
        way = f"Convert the model to the folder {folder}, then run:"
    script = "convert_lora_to_gguf.py" if is_adapter else "convert_hf_to_gguf.py"
    commands.append(["python", f"llama.cpp/{script}", folder, "--outfile", file])

    lines = tuple(map(shlex.join, commands))
    reason = (
        "weightferry does not write GGUF, but llama.cpp makes it from a Hugging Face folder. "
        f"You need a clone of llama.cpp, with its Python requirements installed. {way}"
    )
    error = UsageError("\n".join([reason, *lines]))
    error.commands = lines
    raise error


def _kind_of(address: str) -> tuple[bool, bool]:
    """Whether it is a local Hugging Face folder, and whether it holds only an adapter."""
    if "://" not in address:
        with suppress(WeightferryError):  # the first command will say what is wrong
            named = locate(address)
            place = runs.find(named, None, Findings()).location
            entry = formats.detect(place)
            adapter = entry.reader().read_adapter(place, ReadOptions(), Findings())
            is_folder = place.is_dir() and str(place) == str(named)
            return entry == formats.HUB and is_folder, adapter is not None
    return False, False


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    """The keywords of `convert` as words of the command."""
    for name, value in options.items():
        flag = "--from" if name == "source_format" else "--" + name.replace("_", "-")
        if isinstance(value, Mapping):
            value = [f"{key}={json.dumps(item, default=str)}" for key, item in value.items()]
        if value is True:
            yield flag
        elif value is not None and value is not False:
            for item in value if isinstance(value, list | tuple | set) else [value]:
                yield from (flag, str(item))
