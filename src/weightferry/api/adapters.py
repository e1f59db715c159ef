"""Finds and reads a LoRA adapter, and checks that it was trained on the model at hand."""

from dataclasses import replace
from importlib import import_module
from typing import Protocol, cast

from weightferry import formats
from weightferry.api.base_model import departures
from weightferry.errors import RefusedError
from weightferry.formats.interface import ReadOptions, WriteOptions
from weightferry.model import Findings, Model
from weightferry.model.adapter import EMBEDDING, HEAD, Adapter
from weightferry.model.stated import show
from weightferry.model.weights import shapes
from weightferry.storage import Location

_PACKAGES = ("hf", "megatron", "nemo")  # those with a module `adapter`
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
    if entry.package not in _PACKAGES:
        return None
    return cast(_Reader, import_module(f"{formats.__name__}.{entry.package}.adapter"))


def is_adapter(entry: formats.Entry, location: Location, options: ReadOptions) -> bool:
    reader = _reader(entry)
    return reader is not None and reader.holds(location, options)


def read_for(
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
    if theirs.num_nextn_predict_layers and not ours.num_nextn_predict_layers:
        adapter = _without_prediction_layers(adapter, findings)
    stored = entry.load().nearest(base, WriteOptions())
    contrasts = {
        name: f"{location} was trained with {name} = {show(getattr(theirs, name))}, but the model "
        f"has {show(getattr(ours, name))}."
        for name in departures(theirs, ours, stored)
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


def _without_prediction_layers(adapter: Adapter, findings: Findings) -> Adapter:
    """transformers saves a model without them."""
    layers = adapter.architecture.prediction_layers
    if any(weight.layer in layers for weight in adapter.tensors()):
        findings.leave_behind("what the adapter has for prediction layers, which the model lacks")
    return replace(
        adapter,
        updates={w: update for w, update in adapter.updates.items() if w.layer not in layers},
        replaced={w: tensor for w, tensor in adapter.replaced.items() if w.layer not in layers},
    )
