"""From an address to a whole neutral model: detect, read, and add what the format did not keep."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from weightferry import formats
from weightferry.api import adapters, base_model, completing, lone_adapter, merging
from weightferry.api.base_model import Base
from weightferry.api.options import SourceOptions, settings_in, several
from weightferry.errors import RefusedError, UsageError, suggestion
from weightferry.formats import sidecar
from weightferry.formats.interface import ReadOptions, Source
from weightferry.formats.tokenizer import SPECIAL_IDS
from weightferry.model import Findings, Model
from weightferry.model.adapter import Adapter
from weightferry.model.architecture import TYPES
from weightferry.model.restating import restate
from weightferry.model.stated import Corrections, Stated, show
from weightferry.proof import slips
from weightferry.storage import Address, Location, locate


@dataclass(frozen=True)
class Reading:
    source: Source
    findings: Findings
    locations: list[Location]
    adapter: Adapter | None = None  # if that is all that the source holds
    stand_ins: dict[str, Any] = field(default_factory=dict)  # as in `Completed`
    stored: Model | None = None  # as the format read it, with its padding

    @property
    def model(self) -> Model:
        return self.source.model

    def as_run(self, label: str, accepted: Collection[str], notes: list[str]) -> Model:
        """The model that its own framework computes, which knows nothing of weightferry.json."""
        stored = {name: value for name, value in self.stand_ins.items() if name not in accepted}
        for name, value in self.stand_ins.items():
            taken = (
                f"That is taken here too, unless you pass --accept {name}."
                if name in stored
                else "As accepted, the original is taken here."
            )
            notes.append(
                f"{label} has its original {name} only in {sidecar.NAME}, so its framework takes "
                f"{show(value)}. {taken}"
            )
        architecture = msgspec.structs.replace(self.model.architecture, **stored)
        return replace(self.model, architecture=architecture)


def read(address: Address, options: SourceOptions, *, or_adapter: bool = False) -> Reading:
    """Refusals are left in the findings: `inspect` lists them where `convert` stops."""
    findings = Findings(several(options.get("drop")), settings_in(options.get("accept")))
    location, named = locate(address), options.get("source_format")
    entry = formats.named(named) if named else formats.detect(location)
    config, base_location, tokenizer, lora = others = [
        None if given is None else locate(given)
        for given in (
            options.get("config"),
            options.get("base"),
            options.get("tokenizer"),
            options.get("lora"),
        )
    ]
    places = [location, *filter(None, others)]

    values, vocab_size = dict(options.get("set") or {}), options.get("vocab_size")
    if "vocab_size" in values and entry.load().pads_vocabulary:
        # Such a format reads the rows that it has, and the user's number then cuts them.
        vocab_size = values.pop("vocab_size")
    own_config = base_model.saved_with(entry, location, findings)
    base = own_config
    if base_location:
        base = _read_base(options.get("base") or "", base_location, findings)
    described_by = own_config or base
    how = ReadOptions(
        corrections=Corrections(values),
        iteration=options.get("iteration"),
        config=config,
        base=described_by.model.architecture if described_by else None,
        merges_adapter=lora is not None,
    )
    entry.require_options("from", {"config": config, "iteration": how.iteration})

    if adapters.is_adapter(entry, location, how):
        lone_adapter.require_usable(location, options, allowed=or_adapter)
        adapter, model = lone_adapter.read(entry, location, base, how, findings)
        model = _with_plain_keys(model, how.corrections)
        source = Source(model=model, format=entry.name, folder=location, container="adapter")
        return Reading(source, findings, places, adapter)

    source = entry.load().read(location, how, findings)
    model, stand_ins = completing.complete(
        source,
        findings,
        corrected=how.corrections.features,
        base=base,
        tokenizer=tokenizer,
        vocab_size=vocab_size,
    )
    if lora:
        model = merging.merged(model, source.format, lora, findings, keep_tokenizer=bool(tokenizer))
    if options.get("text_only"):
        model = _without_vision(model, findings)
    model = slips.undo(model, several(options.get("undo")), findings)
    whole = replace(source, model=_with_plain_keys(model, how.corrections))
    return Reading(whole, findings, places, stand_ins=stand_ins, stored=source.model)


def _read_base(address: Address, location: Location, findings: Findings) -> Base:
    """Only its settings and side files are used, so its weights are never read."""
    # A training run's folder may hold a config.json too, which need not describe it.
    is_run = formats.detect(location).package == "megatron"
    if not is_run and (base := base_model.from_config(location, findings)):
        return base
    reading = read(address, {"accept": findings.accept})
    if reading.findings.refusals:
        raise RefusedError(
            f"--base {location} needs a decision of its own. Convert it to hf first, and name the "
            "result as the base. That conversion says:\n" + "\n".join(reading.findings.refusals)
        )
    return Base(location, replace(reading.model, weights={}, fp8=None), is_hugging_face=False)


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
    for key, value in corrections.unknown().items():
        from weightferry.formats.hf.config import architecture_keys

        if key in TYPES:  # its value is not of the feature's type, and this says how
            Stated({}, "--set").typed(key, value, TYPES[key])
        if key in architecture_keys(model.hf_config):
            raise UsageError(
                f"--set {key} is a key of Hugging Face's config, and the source is in another "
                "format. Set a name that `weightferry inspect` shows, "
                "or choose a family with --model."
            )
        if key not in plain:
            raise UsageError(
                f"--set {key} names no setting of this source."
                f"{suggestion(key, {*corrections.known, *TYPES, *plain})} "
                "`weightferry inspect` lists them."
            )
    changes = {key: value for key, value in corrections.values.items() if key in plain}
    return replace(model, hf_config=model.hf_config | changes)
