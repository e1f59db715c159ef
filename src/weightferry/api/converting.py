"""`convert`: read, fit the model to the target, lay it out, and run the plan."""

import time
from dataclasses import asdict, replace
from functools import partial
from typing import Unpack

import msgspec

from weightferry import engine, formats
from weightferry.api import adapting, fitting, heads, verifying
from weightferry.api.delivering import Delivery
from weightferry.api.reading import SourceOptions, read
from weightferry.errors import UsageError
from weightferry.formats.interface import Format, WriteOptions
from weightferry.formats.sidecar import Sidecar
from weightferry.model import Findings, Model
from weightferry.plan import OutputFile, Plan
from weightferry.storage import Address
from weightferry.units import parse_size


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """What a conversion did, or with `dry_run` would do."""

    source: str
    source_format: str
    destination: str
    format: str
    dry_run: bool
    verified: bool
    parameters: int
    files: dict[str, int]  # sizes by relative path
    bytes: int
    missing_disk_bytes: int  # more than zero only in a dry run
    resumed_bytes: int  # taken over from a run that was cut short
    threads: int
    max_memory: int
    seconds: float
    notes: list[str]
    left_behind: list[str]
    how_to_load: str


def convert(
    source: Address,
    destination: Address,
    to: str = "hf",
    *,
    dtype: str | None = None,
    model: str | None = None,
    init_head: bool = False,
    max_shard_size: int | str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    vp: int | None = None,
    ep: int | None = None,
    etp: int | None = None,
    first_stage_layers: int | None = None,
    last_stage_layers: int | None = None,
    transformer_impl: str | None = None,
    overwrite: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    max_memory: int | str | None = None,
    ray: str | None = None,
    progress: engine.Progress | None = None,
    **source_options: Unpack[SourceOptions],
) -> Report:
    """Write the checkpoint at `source` to the folder or bucket `destination`, in the format `to`.

    The keywords are the options of `weightferry convert`. `progress` is called from worker threads
    with the bytes written so far and in all. Raises a `WeightferryError` and leaves the
    destination as it was if the output could not be the same model.
    """
    arguments = dict(locals())  # all of them, so that a resumed run notices any change
    if str(source_options.get("iteration")).strip().lower() == "all":
        from weightferry.api.every_iteration import convert_all

        return convert_all(arguments)
    delivery = Delivery(arguments)
    started = time.perf_counter()
    entry = formats.named(to)
    options = WriteOptions(
        model=model,
        max_shard_size=None
        if max_shard_size is None
        else parse_size(max_shard_size, "--max-shard-size"),
        tp=tp,
        pp=pp,
        vp=vp,
        ep=ep,
        etp=etp,
        first_stage_layers=first_stage_layers,
        last_stage_layers=last_stage_layers,
        transformer_impl=transformer_impl,
    )
    _refuse_foreign_options(options, entry)

    reading = read(source, True, **source_options)
    findings = reading.findings
    if reading.adapter:
        whole = reading.model
        plan, how_to_load = adapting.as_peft(
            reading.adapter, whole, entry.name, dtype, options, delivery.address, findings
        )
        read_back = partial(verifying.verify_as_planned, plan, reading.locations)
    else:
        whole, options = heads.adjust(
            reading.model, entry.name, options, findings, init_head=init_head
        )
        plan, fitted, how_to_load = _plan(whole, entry, dtype, options, delivery.address, findings)
        read_back = partial(
            verifying.verify,
            fitted,
            plan,
            entry,
            sources=reading.locations,
            threads=threads,
            max_memory=max_memory,
        )
    outcome = delivery.run(plan, reading.locations, read_back if verify else None)
    return Report(
        source=str(reading.source.folder),
        source_format=reading.source.format,
        destination=delivery.address,
        format=entry.name,
        dry_run=dry_run,
        verified=verify and not dry_run,
        parameters=sum(whole.parameters_by_dtype().values()),
        files={file.name: file.size for file in plan.files},
        bytes=plan.size,
        missing_disk_bytes=outcome.missing_disk_bytes,
        resumed_bytes=outcome.resumed_bytes,
        threads=outcome.threads,
        max_memory=outcome.max_memory,
        seconds=time.perf_counter() - started,
        notes=findings.notes,
        left_behind=findings.left_behind,
        how_to_load=how_to_load,
    )


def _plan(
    model: Model,
    entry: formats.Entry,
    dtype: str | None,
    options: WriteOptions,
    destination: str,
    findings: Findings,
) -> tuple[Plan, Model, str]:
    writer: Format = entry.load()
    fitted = fitting.fit_to(writer, entry.name, model, options, dtype, findings)
    findings.stop_if_refused()
    output = writer.lay_out(fitted, options, destination, findings)

    files = output.files
    memory = Sidecar.of(replace(model, hf_config=fitted.hf_config), fitted.architecture)
    if output.sidecar_path:
        files.insert(-1, OutputFile(output.sidecar_path, memory.to_bytes()))
    return Plan(files, findings.checks), fitted, output.how_to_load


def _refuse_foreign_options(options: WriteOptions, entry: formats.Entry) -> None:
    for name, value in asdict(options).items():
        if value is not None and name not in entry.load().write_options:
            takers = [e.name for e in formats.ENTRIES if name in e.load().write_options]
            raise UsageError(
                f"--{name.replace('_', '-')} does not apply to --to {entry.name}. "
                f"It is for {', '.join(takers)}."
            )
