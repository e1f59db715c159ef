"""Reads a Model Zoo state dict of any release into a model, and writes one for a release."""

from dataclasses import dataclass, replace
from typing import ClassVar

from weightferry.containers.documents import Document
from weightferry.dialects.cerebras import fields, mup, names, params, settings, training
from weightferry.dialects.cerebras.params import Params
from weightferry.dialects.cerebras.releases import NEWEST, OLDEST, RELEASES, Release
from weightferry.dialects.interface import Dialect, ReadOptions
from weightferry.errors import UsageError, show, some, suggestion
from weightferry.findings import Findings
from weightferry.mapping.settings import Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model
from weightferry.model.edits import losses
from weightferry.state_dict import ConfigFile, StateDict

PARAMS = "params.yaml"


@dataclass(frozen=True)
class Cerebras(Dialect):
    """A source's state dict has every params document that could describe it, the best first."""

    name: ClassVar = "cerebras"

    known_release: Release | None = None  # as the user or the checkpoint names it
    saver: Release | None = None  # of the program that saved it, for that release or an older one
    family: str | None = None  # as `--model` names it

    @property
    def release(self) -> Release:
        """The one that is written."""
        return next(r for r in (self.known_release, self.saver, NEWEST) if r in RELEASES)

    def read(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        model = self.read_config(state, options, findings)
        sparse = Params.of(*next(iter(state.configs.values()))).pruned_are_nan
        weights = names.read(
            state.tensors, model.architecture, state.where, findings, pruned_are_nan=sparse
        )
        return replace(model, weights=weights, files=state.files)

    def read_config(self, state: StateDict, options: ReadOptions, findings: Findings) -> Model:
        first, *others = (Params.of(*config) for config in state.configs.values())
        release, corrections = self.known_release, options.corrections
        bounds = (release, release) if release else (OLDEST, self.saver or NEWEST)
        architecture = first.architecture(*bounds, findings, corrections)
        if release:
            first.refuse_ignored(release, findings, corrections)
        elif not self.saver:
            first.require_one_window(findings, corrections)
        is_run = state.saved_training is not None  # then the other sections go with its state
        if first.other_sections and not is_run:
            findings.leave_behind(f"other sections of the params: {some(first.other_sections, 12)}")
        rivals = [(other, other.architecture(*bounds, Findings(), corrections)) for other in others]
        params.require_agreement([(first, architecture), *rivals])
        native = {
            self.name: first.native(corrections) | ({training.IS_RUN: True} if is_run else {})
        }
        return Model(architecture, {}, family=_family_named(first), native_settings=native)

    def read_back(self, model: Model) -> Architecture:
        return _held(model, self.release)

    def raise_objections(self, model: Model, findings: Findings) -> None:
        ours, held = model.architecture, _held(model, self.release)
        later = [release for release in RELEASES if release > self.release]
        for name in losses(ours, held):
            able = (r for r in later if name not in losses(ours, _held(model, r)))
            if first := next(able, None):
                findings.object_to(
                    name,
                    f"The model has {name} = {show(getattr(ours, name))}, which {self.release} "
                    f"cannot hold: it would have {show(getattr(held, name))}. The first release "
                    f"that can is {first}.",
                )

    def write(self, model: Model, findings: Findings) -> StateDict:
        config = ConfigFile(self._params(model, _family(model, self.family), findings))
        tensors, links = names.write(model, self.release)
        return StateDict(configs={PARAMS: config}, tensors=tensors, links=links, files=model.files)

    def _params(self, model: Model, family: str, findings: Findings) -> Document:
        """In the flat layout, which every release reads and which needs no trainer's settings."""
        a, source = model.architecture, _source(model)
        values = settings.write(a, self.release, source)
        values |= training.write(model, _native(model), self.release, findings)
        values |= mup.initializers(a, self.release, source, values)
        if fields.accepts(self.release, "name"):
            values["name"] = family
        document = {"model": params.nested(values)}
        if (ratio := mup.width_ratio(a, source)) and "output_logits_scale" in values:
            document["optimizer"] = {"adjust_learning_rate": {mup.LEARNING_RATE_SCALE: 1 / ratio}}
        return document


def _native(model: Model) -> Values:
    return model.native_settings.get(Cerebras.name, {})


def _source(model: Model) -> TypedConfig:
    return TypedConfig(_native(model), "the source's params")


def _held(model: Model, release: Release) -> Architecture:
    ours = model.architecture
    written = TypedConfig(settings.write(ours, release, _source(model)), "the output")
    held = settings.read(written, release)
    same_rows = (held.head_dim, held.rotary_dim) == (ours.head_dim, ours.rotary_dim)
    if held.positions == "rope" and same_rows:  # several fractions give the same number of rows
        return held.replace(partial_rotary_factor=ours.partial_rotary_factor)
    return held


def _family(model: Model, asked: str | None) -> str:
    a = model.architecture
    if asked is not None and asked.lower() not in settings.FAMILIES:
        raise UsageError(
            f"The Model Zoo has no model {asked!r}.{suggestion(asked.lower(), settings.FAMILIES)} "
            f"--model takes {', '.join(settings.FAMILIES)}."
        )
    fitting = {
        "gpt2": a.positions == "learned",
        "mixtral": a.num_experts,
        "gemma2": a.post_norms,
        "mistral": a.sliding_window or model.family == "mistral",
    }
    return (asked or next((name for name, fits in fitting.items() if fits), "llama")).lower()


def _family_named(found: Params) -> str | None:
    """Not `llama`, under which the Model Zoo runs whatever has no name of its own."""
    name = str(found.values.get("name")).lower()
    return name if name in settings.FAMILIES[1:] else None
