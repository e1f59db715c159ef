"""LoRA: `--lora` merges an adapter into the source, and an adapter alone becomes a PEFT folder."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Protocol, cast

from weightferry import formats
from weightferry.api import base_model, precision, tokenizers
from weightferry.errors import RefusedError, UsageError, some
from weightferry.formats.interface import ReadOptions, WriteOptions
from weightferry.formats.tokenizer import Tokenizer
from weightferry.model import Findings, Model
from weightferry.model.adapter import EMBEDDING, HEAD, Adapter, merge
from weightferry.model.comparing import real_differences
from weightferry.model.restating import losses, restate
from weightferry.model.stated import show
from weightferry.model.weights import shapes
from weightferry.plan import Plan
from weightferry.storage import Location

_PACKAGES = ("hf", "megatron", "nemo")  # those with a module `adapter`
_FOR_MODELS = ("lora", "tokenizer", "vocab_size", "text_only", "undo", "config")
# An adapter for other values of these is for another model, although its shapes may fit.
_DEFINING = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts")
# And a run may have changed these.
_TUNABLE = ("rope_theta", "rope_scaling", "norm_eps", "sliding_window", "num_experts_per_tok")


class _Reader(Protocol):
    def holds(self, location: Location, options: ReadOptions) -> bool: ...

    def read(
        self, location: Location, base: Model | None, options: ReadOptions, findings: Findings
    ) -> Adapter: ...


def _reader(entry: formats.Entry) -> _Reader | None:
    if (package := entry.implementation.partition(".")[0]) not in _PACKAGES:
        return None
    return cast(_Reader, import_module(f"{formats.__name__}.{package}.adapter"))


def is_adapter(entry: formats.Entry, location: Location, options: ReadOptions) -> bool:
    reader = _reader(entry)
    return reader is not None and reader.holds(location, options)


def require_alone(location: Location, options: Mapping[str, object], *, allowed: bool) -> None:
    """Stop unless the command and its options make sense for an adapter without its model."""
    foreign = [f"--{name.replace('_', '-')}" for name in _FOR_MODELS if options.get(name)]
    if foreign or not allowed:
        raise UsageError(
            f"{location} holds only a LoRA adapter, and {some(foreign) or 'this'} is for a whole "
            f"model. Name its base model, with --lora {location}."
        )


def merged(model: Model, location: Location, findings: Findings, *, keep_tokenizer: bool) -> Model:
    if (location / "adapter_config.json").is_file():  # whatever else the folder holds
        entry = formats.named("hf")
    elif not is_adapter(entry := formats.detect(location), location, ReadOptions()):
        raise UsageError(
            f"--lora {location} is not an adapter. Name a PEFT folder with adapter_config.json, or "
            "a checkpoint that NeMo 2 or Megatron-Bridge saved while training LoRA."
        )
    held = entry.load().nearest(model, WriteOptions())
    if entry.name == "hf" and not losses(model.architecture, held):
        model = restate(model, held, findings)  # the weights as peft saw them, scales included
    adapter = _read_for(model, entry, location, ReadOptions(), findings)
    model = merge(model, adapter.in_layout_of(model.architecture, findings), findings)
    return model if keep_tokenizer or not adapter.files else _with_files(model, adapter, findings)


def _with_files(model: Model, adapter: Adapter, findings: Findings) -> Model:
    """Training may have added tokens or a chat template."""
    findings.note(f"Took {some(adapter.files)} from the adapter. --tokenizer chooses others.")
    if not (tokens := Tokenizer(adapter.files).size):
        return replace(model, files=model.files | adapter.files)
    if tokens > max(model.architecture.vocab_size, Tokenizer(model.files).size or 0):
        findings.object_to(
            "vocab_size",
            f"The tokenizer of {adapter.where} has {tokens:,} tokens, but the embedding only "
            f"{model.architecture.vocab_size:,} rows.",
        )
    return tokenizers.with_files(model, adapter.files)


def _read_for(
    base: Model | None,
    entry: formats.Entry,
    location: Location,
    options: ReadOptions,
    findings: Findings,
) -> Adapter:
    reader = _reader(entry)
    assert reader
    adapter = reader.read(location, base, options, findings)
    if base is None or entry.name == "hf":  # PEFT records nothing of the base to compare
        return adapter

    ours, theirs = base.architecture, adapter.architecture
    stored = entry.load().nearest(base, WriteOptions())
    contrasts = {
        name: f"{location} was trained with {name} = {show(getattr(theirs, name))}, but the model "
        f"has {show(getattr(ours, name))}."
        for name in real_differences(theirs, ours)
        if name in real_differences(theirs, stored)
    }
    every = shapes(ours)
    every.setdefault(HEAD, every[EMBEDDING])
    other = [text for name, text in contrasts.items() if name in _DEFINING] + [
        f"{location} does not fit the model's {weight}."
        for weight, tensor in shapes(theirs).items()
        if (weight in adapter.updates or weight in adapter.replaced) and every.get(weight) != tensor
    ]
    if other:
        raise RefusedError(f"{other[0]} Name the model that the adapter was trained on.")
    for name in _TUNABLE:
        if name in contrasts:
            findings.object_to(name, f"{contrasts[name]} --set {name}=VALUE changes the model's.")
    return adapter


def read_alone(
    entry: formats.Entry,
    location: Location,
    base: Location | None,
    options: ReadOptions,
    findings: Findings,
) -> tuple[Adapter, Model]:
    """The adapter, and its tensors in the model that it is for, as far as that is known."""
    model = base_model.described(base, findings) if base else None
    adapter = _read_for(model, entry, location, options, findings)
    model = model or Model(adapter.architecture, {}, family=adapter.family)
    if base:
        adapter = replace(adapter, base_name=str(base).removeprefix("hf://"))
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
    from weightferry.formats.hf import adapter_writer, config

    if target != "hf" or (wanted := precision.named(dtype, target)) is precision.FP8:
        raise UsageError(
            f"{adapter.where} holds only an adapter, which converts only to a PEFT folder (--to "
            f"hf), and not to FP8. To merge it, convert its base model with --lora {adapter.where}."
        )
    findings.stop_if_refused()
    precision.announce(model, wanted, findings)
    family, held = config.choose_family(model, options.model)
    files = adapter_writer.lay_out(adapter.in_layout_of(held, findings), family, held, wanted)
    findings.note(f"The adapter has the names of {family.model_type}. --model or --base sets that.")
    return Plan(files, findings.checks), f"peft.PeftModel.from_pretrained(base, {destination!r})"
