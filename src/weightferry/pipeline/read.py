"""The first stage: a format reads the files, a codec the scales, and a dialect the names."""

from dataclasses import replace

from weightferry import codecs, formats
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import UsageError, some
from weightferry.findings import Findings
from weightferry.formats import runs
from weightferry.formats.interface import Source
from weightferry.mapping.typed_config import Corrections
from weightferry.model import Model
from weightferry.pipeline import adapters
from weightferry.pipeline.complete import base_model
from weightferry.pipeline.input import Input, Request
from weightferry.storage import Location

_NOT_FOR_ADAPTERS = ("lora", "tokenizer", "vocab_size", "text_only", "undo", "config")


def read(
    place: object,
    request: Request,
    locations: list[Location],
    findings: Findings,
    *,
    or_adapter: bool,
) -> Input:
    """`place` is a `Location`, or a model in memory."""
    options = ReadOptions(
        corrections=request.corrections,
        iteration=request.options.get("iteration"),
        config=request.config,
        base_folder=request.base_folder,
        base_config=request.base.exported_config if request.base else dict,
        wants_masters=request.wants_masters,
        text_only=bool(request.options.get("text_only")),
        merges_adapter=request.lora is not None,
    )
    source = _source_at(place, request, options, findings)
    if source.lora:
        request = _with_own_adapter(request, source.lora)
    if request.base_folder and not request.base:
        _require_taken_by_name(source, request.base_folder, options, findings)
    own_base = None
    if source.base:
        own_base = base_model.from_config(formats.HUB.load(), source.base, findings)
    request = replace(_with_vocabulary_cut(request, source), base=request.base or own_base)
    described_by = own_base or request.base
    options = replace(
        options,
        corrections=request.corrections,
        base=described_by.model.architecture if described_by else None,
    )
    found = Input(
        source=source, request=request, findings=findings, locations=locations, read_options=options
    )
    if source.is_adapter:
        return _read_adapter(found, options, allowed=or_adapter)
    if reason := source.dialect.why_unknown(source.state, options, findings):
        findings.warn(
            f"{reason} Its tensors keep their names, and were not checked against its config."
        )
        return _without_family(replace(found, why_unknown=reason))
    state, quantisation = codecs.decode(source.state, request.corrections, findings)
    model = source.dialect.read(state, options, findings)
    return replace(found, known_model=model, as_read=model, quantisation=quantisation)


def _source_at(place: object, request: Request, options: ReadOptions, findings: Findings) -> Source:
    if not isinstance(place, Location):
        from weightferry.formats import memory

        return memory.read(
            place, request.config or request.options.get("config"), options, findings
        )
    if request.options.get("config") is not None and not request.config:
        raise UsageError("config names a file here. To change a setting, pass it in `set`.")
    named = request.options.get("source_format")
    place, iteration = runs.find(place, options.iteration, findings)
    options = replace(options, iteration=iteration)
    entry = formats.source_named(named) if named else formats.detect(place)
    formats.require_read_options(entry, {"config": options.config, "iteration": iteration})
    reader = entry.reader()
    return reader.read_adapter(place, options, findings) or reader.read(place, options, findings)


def _without_family(found: Input) -> Input:
    request = found.request
    if found.source.lora:
        found.require_family(f"Merging the LoRA adapter in {found.source.lora}")
    if found.source.takes_base and request.base_folder:
        return replace(found, request=replace(request, options=request.options | {"base": None}))
    return found


def _with_own_adapter(request: Request, adapter: Location) -> Request:
    if request.lora:
        raise UsageError(
            f"{adapter} holds a LoRA adapter of its own, which is merged. To merge another one as "
            "well, convert it first."
        )
    return replace(request, lora=adapter)


def _require_taken_by_name(
    source: Source, base: Location, options: ReadOptions, findings: Findings
) -> None:
    """A base of no known family can give its config and its files only to another such model."""
    if source.is_adapter or not source.dialect.why_unknown(source.state, options, findings.copy()):
        base_model.from_config(formats.HUB.load(), base, findings)  # which says what is unknown


def _with_vocabulary_cut(request: Request, source: Source) -> Request:
    """A dialect that pads reads the rows that are stored. `--set vocab_size` then cuts them."""
    values = dict(request.corrections.values)
    if "vocab_size" not in values or not source.dialect.pads_vocabulary:
        return request
    size = values.pop("vocab_size")
    return replace(request, vocab_size=size, corrections=Corrections(values))


def _read_adapter(found: Input, options: ReadOptions, *, allowed: bool) -> Input:
    """Its tensors become the weights of the model that it is for, as far as that is known."""
    where, base, given = found.source.where, found.request.base, found.request.options
    foreign = [f"--{name.replace('_', '-')}" for name in _NOT_FOR_ADAPTERS if given.get(name)]
    if foreign or not allowed:
        raise adapters.needs_a_model(where, some(foreign) or "this command")
    if not base and not found.source.dialect.adapters_record_base:
        return found  # it can be described, but its tensors are known only by name
    adapter = adapters.read_for(base and base.model, found.source, options, found.findings)
    model = base.model if base else Model(adapter.architecture, {}, family=adapter.family)
    if base and base.from_config:
        adapter = replace(adapter, base_name=str(base.location).removeprefix("hf://"))
    return replace(found, adapter=adapter, known_model=replace(model, weights=adapter.tensors()))
