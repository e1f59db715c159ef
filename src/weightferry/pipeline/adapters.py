"""Reads a LoRA adapter, and checks that it was trained on the model at hand."""

import shlex
from dataclasses import replace

from weightferry.dialects.interface import ReadOptions
from weightferry.errors import RefusedError, UsageError, show
from weightferry.findings import Findings
from weightferry.formats.interface import Source
from weightferry.model import Model
from weightferry.model.adapter import Adapter
from weightferry.model.params import EMBEDDING, HEAD
from weightferry.pipeline.complete.base_model import departures

# An adapter for other values of these is for another model, although its shapes may fit.
_DEFINING = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts")
# A run may have changed these, so a difference can be accepted.
_TUNABLE = ("rope_theta", "rope_scaling", "norm_eps", "sliding_window", "num_experts_per_tok")


def needs_a_model(where: str, what: str) -> UsageError:
    return UsageError(
        f"{where} holds only a LoRA adapter, and {what} needs a whole model. Name its base model "
        f"as the source, with --lora {shlex.quote(where)}."
    )


def read_for(
    base: Model | None, source: Source, options: ReadOptions, findings: Findings
) -> Adapter:
    dialect, location = source.dialect, source.where
    adapter = dialect.read_adapter(source.state, base, options, findings)
    if base is None or not dialect.adapters_record_base:
        return adapter

    ours, theirs = base.architecture, adapter.architecture
    if theirs.num_nextn_predict_layers and not ours.num_nextn_predict_layers:
        adapter = _without_prediction_layers(adapter, findings)
    stored = dialect.nearest(base)
    contrasts = {
        name: f"{location} was trained with {name} = {show(getattr(theirs, name))}, but the model "
        f"has {show(getattr(ours, name))}."
        for name in departures(theirs, ours, stored)
    }
    every = ours.shapes()
    every.setdefault(HEAD, every[EMBEDDING])
    other = [text for name, text in contrasts.items() if name in _DEFINING] + [
        f"{location} does not fit the model's {weight}."
        for weight, tensor in theirs.shapes().items()
        if (weight in adapter.updates or weight in adapter.replaced) and every.get(weight) != tensor
    ]
    if other:
        raise RefusedError(f"{other[0]} Name the model that the adapter was trained on.")
    for name in _TUNABLE:
        if name in contrasts:
            findings.object_to(name, f"{contrasts[name]} --set {name}=VALUE changes the model's.")
    return adapter


def _without_prediction_layers(adapter: Adapter, findings: Findings) -> Adapter:
    """transformers saves a model without its prediction layers, so the base may lack them."""
    layers = adapter.architecture.prediction_layers
    if any(weight.layer in layers for weight in adapter.tensors()):
        findings.leave_behind(
            "the adapter's tensors for multi-token prediction layers, which the model lacks"
        )
    return replace(
        adapter,
        updates={w: update for w, update in adapter.updates.items() if w.layer not in layers},
        replaced={w: tensor for w, tensor in adapter.replaced.items() if w.layer not in layers},
    )
