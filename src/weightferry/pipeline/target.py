"""The target of a conversion: a format with the user's options for it."""

from dataclasses import dataclass, replace
from typing import Any

from weightferry import formats
from weightferry.formats.interface import Format
from weightferry.options import TargetOptions
from weightferry.pipeline.transform.dtype import Scheme, named
from weightferry.tensors import DType
from weightferry.units import parse_size

HEADLESS = "-headless"  # the end of a --model that asks for no head

_FOR_EVERY_FORMAT = ("dtype", "init_head", "training_state")


@dataclass(frozen=True)
class Target:
    """What to write."""

    name: str  # as `--to` names it
    format: Format
    dtype: DType | None = None
    family: str | None = None  # as `--model` names it
    headless: bool = False
    init_head: bool = False
    scheme: Scheme | None = None  # if `--dtype` names a quantised form; `dtype` is then None
    training_state: bool | None = None

    @classmethod
    def of(cls, to: str, options: TargetOptions) -> "Target":
        entry = formats.named(to)
        own: dict[str, Any] = {
            name: value
            for name in TargetOptions.__annotations__
            if name not in _FOR_EVERY_FORMAT and (value := options.get(name)) is not None
        }
        formats.require_write_options(entry, own)
        if "max_shard_size" in own:
            own["max_shard_size"] = parse_size(own["max_shard_size"], "--max-shard-size")
        if headless := own.get("model", "").lower().endswith(HEADLESS):
            own["model"] = own["model"][: -len(HEADLESS)]
        writer = replace(entry.load(), **own)
        wanted, scheme = named(options.get("dtype"), entry.name, writer)
        return cls(
            entry.name,
            writer,
            wanted,
            own.get("model"),
            headless,
            init_head=options.get("init_head", False),
            scheme=scheme,
            training_state=options.get("training_state"),
        )
