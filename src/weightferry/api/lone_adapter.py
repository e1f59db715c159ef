"""A source that holds only a LoRA adapter, which converts to a PEFT folder."""

import shlex
from collections.abc import Mapping
from dataclasses import replace

from weightferry import formats
from weightferry.api import precision
from weightferry.api.adapters import read_for
from weightferry.api.base_model import Base
from weightferry.errors import UsageError, some
from weightferry.formats.interface import ReadOptions, WriteOptions
from weightferry.model import Findings, Model
from weightferry.model.adapter import Adapter
from weightferry.plan import Plan
from weightferry.storage import Location

_FOR_MODELS = ("lora", "tokenizer", "vocab_size", "text_only", "undo", "config")


def require_usable(location: Location, options: Mapping[str, object], *, allowed: bool) -> None:
    """Stop unless the command and its options make sense for an adapter without its model."""
    foreign = [f"--{name.replace('_', '-')}" for name in _FOR_MODELS if options.get(name)]
    if foreign or not allowed:
        raise UsageError(
            f"{location} holds only a LoRA adapter, and {some(foreign) or 'this command'} needs a "
            "whole model. Name its base model as the source, with "
            f"--lora {shlex.quote(str(location))}."
        )


def read(
    entry: formats.Entry,
    location: Location,
    base: Base | None,
    options: ReadOptions,
    findings: Findings,
) -> tuple[Adapter, Model]:
    """The adapter, and its tensors in the model that it is for, as far as that is known."""
    model = base.model if base else None
    adapter = read_for(model, entry, location, options, findings)
    model = model or Model(adapter.architecture, {}, family=adapter.family)
    if base and base.is_hugging_face:
        adapter = replace(adapter, base_name=str(base.location).removeprefix("hf://"))
    return adapter, replace(model, weights=adapter.tensors())


def as_peft(
    adapter: Adapter,
    model: Model,
    target: str,
    dtype: str | None,
    options: WriteOptions,
    destination: str,
    findings: Findings,
) -> tuple[Plan, str]:
    """The plan, and how to load its output."""
    from weightferry.formats.hf import adapter_writer
    from weightferry.formats.hf.adapter import as_trained

    if target != "hf" or (wanted := precision.named(dtype, target)) is precision.FP8:
        raise UsageError(
            f"{adapter.where} holds only an adapter, which converts only to a PEFT folder (--to "
            "hf), and not to FP8. To merge it, convert its base model with "
            f"--lora {shlex.quote(str(adapter.where))}."
        )
    findings.stop_if_refused()
    precision.announce(model, wanted, findings)
    family, held = as_trained(model, options.model)
    fitted = adapter.in_layout_of(held, findings)
    files = adapter_writer.lay_out(fitted, family, held, wanted, findings)
    findings.note(f"The adapter has the names of {family.model_type}. --model or --base sets that.")
    return Plan(files, findings.checks), f"peft.PeftModel.from_pretrained(base, {destination!r})"
