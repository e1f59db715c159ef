"""From a source that has been read to the plan of its output."""

import shlex
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

from weightferry import formats
from weightferry.api import fitting, heads, lone_adapter, output_files, verifying
from weightferry.api.options import ConvertOptions
from weightferry.api.reading import Reading
from weightferry.errors import some
from weightferry.formats.interface import WriteOptions
from weightferry.formats.sidecar import Sidecar
from weightferry.formats.tokenizer import Tokenizer
from weightferry.model import Model
from weightferry.plan import OutputFile, Plan
from weightferry.storage import Location
from weightferry.units import parse_size


class Planned(NamedTuple):
    plan: Plan
    model: Model
    how_to_load: str
    verify: Callable[[Location], None]
    side_files: list[str]  # by their names in a Hugging Face folder


def write_options(entry: formats.Entry, options: ConvertOptions) -> WriteOptions:
    given: dict[str, Any] = {field.name: options.get(field.name) for field in fields(WriteOptions)}
    entry.require_options("to", given)
    if (size := given["max_shard_size"]) is not None:
        given["max_shard_size"] = parse_size(size, "--max-shard-size")
    return WriteOptions(**given)


def plan(
    reading: Reading,
    entry: formats.Entry,
    how: WriteOptions,
    destination: str,
    options: ConvertOptions,
) -> Planned:
    model, findings, dtype = reading.model, reading.findings, options.get("dtype")
    if reading.adapter:
        planned, how_to_load = lone_adapter.as_peft(
            reading.adapter, model, entry.name, dtype, how, destination, findings
        )
        verify = partial(verifying.verify_as_planned, planned)
        return Planned(planned, model, how_to_load, verify, sorted(reading.adapter.files))

    writer, init_head = entry.load(), options.get("init_head", False)
    model, how = heads.adjust(model, entry.name, how, findings, init_head=init_head)
    fitted = fitting.fit_to(writer, entry.name, model, how, dtype, findings)
    findings.stop_if_refused()
    Tokenizer(fitted.files).require_whole()
    for glob in findings.idle_drops():
        findings.note(
            f"--drop {shlex.quote(glob)} left nothing out. It is for tensors that the settings "
            "have no place for, so to leave out a part of the model, also change those with --set."
        )
    fitted, written = output_files.choose(fitted, reading.source.format, entry.name, findings)
    output = writer.lay_out(replace(fitted, files=written), how, destination, findings)
    if unused := output_files.unused_code(fitted, output):
        findings.leave_behind(f"code that the output's config does not name: {some(unused)}")
        fitted, written = output_files.without(unused, fitted, written)
        output = writer.lay_out(replace(fitted, files=written), how, destination, findings)
    if output.sidecar_path:
        memory = Sidecar.of(replace(model, hf_config=fitted.hf_config), fitted.architecture)
        output.files.insert(-1, OutputFile(output.sidecar_path, memory.to_bytes()))

    planned = Plan(output.files, findings.checks)
    verify = partial(
        verifying.verify,
        fitted,
        planned,
        entry,
        sources=reading.locations,
        threads=options.get("threads"),
        max_memory=options.get("max_memory"),
    )
    return Planned(planned, model, output.how_to_load, verify, sorted(fitted.files))
