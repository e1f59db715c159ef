"""From an address to a whole neutral model: detect, read, and add what the format did not keep."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypedDict, Unpack

import msgspec

from weightferry import formats
from weightferry.api import adapting, completing
from weightferry.errors import UsageError, suggestion
from weightferry.formats.interface import ReadOptions, Source
from weightferry.formats.tokenizer import SPECIAL_IDS
from weightferry.model import Findings, Model
from weightferry.model.adapter import Adapter
from weightferry.model.restating import restate
from weightferry.model.stated import Corrections
from weightferry.proof import slips
from weightferry.storage import Address, Location, locate

_PADDING = "megatron", "nemo"


class SourceOptions(TypedDict, total=False):
    """How to read a source. Each has the meaning of the command's option of the same name."""

    source_format: str | None  # --from
    config: Address | None
    iteration: int | str | None
    tokenizer: Address | None
    base: Address | None
    lora: Address | None
    vocab_size: int | None
    text_only: bool
    undo: Collection[str]
    drop: Collection[str]
    accept: Collection[str]
    set: Mapping[str, Any] | None


@dataclass(frozen=True)
class Reading:
    source: Source
    findings: Findings
    locations: list[Location]
    adapter: Adapter | None = None  # if that is all that the source holds

    @property
    def model(self) -> Model:
        return self.source.model


def read(
    address: Address, or_adapter: bool = False, /, **options: Unpack[SourceOptions]
) -> Reading:
    """Refusals are left in the findings: `inspect` lists them where `convert` stops."""
    if unknown := options.keys() - SourceOptions.__annotations__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    findings = Findings(_several(options.get("drop")), _several(options.get("accept")))
    values = dict(options.get("set") or {})
    location = locate(address)
    named = options.get("source_format")
    entry = formats.named(named) if named else formats.detect(location)
    # A format that pads reads the rows that it has, and the user's number then cuts them.
    vocab_size = values.pop("vocab_size", None) if entry.name.startswith(_PADDING) else None
    corrections = Corrections(values)

    iteration = options.get("iteration")
    config = None if (named_config := options.get("config")) is None else locate(named_config)
    if config and entry.name.startswith(_PADDING):
        raise UsageError(f"--config is for hf and Cerebras, and {location} is {entry.name}.")
    base, tokenizer, lora = (
        None if given is None else locate(given)
        for given in (options.get("base"), options.get("tokenizer"), options.get("lora"))
    )
    places = [place for place in (location, config, base, tokenizer, lora) if place]
    how = ReadOptions(corrections=corrections, iteration=iteration, config=config)
    if adapting.is_adapter(entry, location, how):
        adapting.require_alone(location, options, allowed=or_adapter)
        adapter, model = adapting.read_alone(entry, location, base, how, findings)
        model = _with_plain_keys(model, corrections)
        source = Source(model=model, format=entry.name, folder=location, container="adapter")
        return Reading(source, findings, places, adapter)
    source = entry.load().read(location, how, findings)
    if iteration is not None and not source.format.startswith("megatron"):
        raise UsageError(f"--iteration is for a Megatron run, and {location} is {source.format}.")
    asked = options.get("vocab_size")
    model = completing.complete(
        source,
        findings,
        corrected=corrections.features,
        base=base,
        tokenizer=tokenizer,
        vocab_size=vocab_size if asked is None else asked,
    )
    if lora:
        model = adapting.merged(model, lora, findings, keep_tokenizer=bool(tokenizer))
    if options.get("text_only"):
        model = _without_vision(model, findings)
    model = slips.undo(model, _several(options.get("undo")), findings)
    source = replace(source, model=_with_plain_keys(model, corrections))
    return Reading(source, findings, places)


def _several(words: Collection[str] | None) -> Collection[str]:
    return [words] if isinstance(words, str) else words or ()


def _without_vision(model: Model, findings: Findings) -> Model:
    if not model.architecture.vision:
        return model
    findings.leave_behind("the vision tower and its processor files")
    text = restate(model, msgspec.structs.replace(model.architecture, vision=None), Findings())
    files = {name: file for name, file in model.files.items() if "processor_config" not in name}
    return replace(text, files=files)


def _with_plain_keys(model: Model, corrections: Corrections) -> Model:
    """Apply what `--set` says of config keys outside the architecture, such as token ids."""
    plain = {*SPECIAL_IDS, *model.hf_config}
    for key in corrections.unknown():
        if key not in plain:
            raise UsageError(
                f"--set {key} names no setting of this source."
                f"{suggestion(key, corrections.known | plain)} `weightferry inspect` lists them."
            )
    changes = {key: value for key, value in corrections.values.items() if key in plain}
    return replace(model, hf_config=model.hf_config | changes)
