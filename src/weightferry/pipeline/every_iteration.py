"""`--iteration all`: each saved step of a training run, to a folder of its own."""

import os
import posixpath
import time
from collections.abc import Callable

from weightferry import formats
from weightferry.errors import DamagedError, UsageError, some
from weightferry.findings import Findings
from weightferry.formats import runs
from weightferry.options import ConvertOptions
from weightferry.pipeline.deliver import Delivery
from weightferry.pipeline.deliver.up_to_date import UpToDateError
from weightferry.pipeline.report import Report
from weightferry.storage import (
    Address,
    destination_named,
    is_address,
    locate,
    open_target,
)
from weightferry.storage.target import BusyError, OccupiedError


def convert_all(
    convert: Callable[[Address, Delivery, str, ConvertOptions], Report],
    source: object,
    destination: Address,
    to: str,
    options: ConvertOptions,
) -> Report:
    """The report adds up the steps that this call wrote."""
    if not is_address(source):
        raise UsageError("--iteration all needs the path of a training run.")
    started = time.perf_counter()
    entry, run, destination = formats.named(to), locate(source), destination_named(destination)
    dry_run = options.get("dry_run", False)
    named = options.get("source_format")
    steps, unfinished = runs.steps(run)
    first = runs.find(run, next(iter(steps)), Findings()).location if steps else run
    source_entry = formats.source_named(named) if named else formats.detect(first)
    if not steps:
        steps, unfinished = source_entry.reader().steps(run)
    if not steps:
        raise UsageError(
            f"{run} has no iter_* folder, and none such as checkpoint-500 or global_step_500. With "
            "--iteration all, name the folder of a training run."
        )
    if destination == str(run) or os.path.realpath(destination) == os.path.realpath(str(run)):
        raise UsageError(f"{destination} is the run itself. Name another destination.")

    reports: dict[str, Report] = {}
    skipped = {"Already done": [], "Another run is writing": [], "Still being saved": unfinished}
    damaged: dict[str, DamagedError] = {}
    stale: list[str] = []
    for step, name in steps.items():
        of_step: ConvertOptions = {**options, "iteration": step}
        delivery = Delivery(posixpath.join(destination, name), to, of_step, unless_done=True)
        try:
            reports[name] = convert(source, delivery, to, of_step)
        except UpToDateError:
            skipped["Already done"].append(name)
        except OccupiedError:
            stale.append(name)
        except BusyError:
            skipped["Another run is writing"].append(name)
        except DamagedError as error:  # it must not hold up the steps after it
            damaged[name] = error
    if damaged:
        file, problem, _ = next(iter(damaged.values())).args
        left = some([*damaged, *stale])
        way_out = f"Every step but {left} is exported. Repair or remove what is damaged."
        raise DamagedError(file, problem, way_out)
    if stale:
        raise UsageError(
            f"{posixpath.join(destination, stale[0])} is not empty, and is not what its step and "
            "these options give now. The step was saved again, an option differs, or the folder "
            f"was changed. Every step but {some(stale)} is exported. Remove those folders, or pass "
            "--overwrite to export every step again."
        )

    done = list(reports.values())
    notes = [f"{reason}: {some(names)}." for reason, names in skipped.items() if names]
    return Report(
        source=str(run),
        source_format=done[-1].source_format if done else source_entry.name,
        destination=destination,
        format=entry.name,
        dry_run=dry_run,
        verified=bool(done) and all(report.verified for report in done),
        parameters=done[-1].parameters if done else 0,
        files={f"{name}/{file}": n for name in reports for file, n in reports[name].files.items()},
        side_files=sorted({file for report in done for file in report.side_files}),
        replaced=[f"{name}/{file}" for name in reports for file in reports[name].replaced],
        removed=[f"{name}/{file}" for name in reports for file in reports[name].removed],
        bytes=sum(report.bytes for report in done),
        missing_disk_bytes=_missing_for_all(done, destination) if dry_run else 0,
        shared_bytes=sum(report.shared_bytes for report in done),
        resumed_bytes=sum(report.resumed_bytes for report in done),
        threads=max((report.threads for report in done), default=0),
        max_memory=max((report.max_memory for report in done), default=0),
        seconds=time.perf_counter() - started,
        notes=[*notes, *dict.fromkeys(note for report in done for note in report.notes)],
        left_behind=[*dict.fromkeys(item for report in done for item in report.left_behind)],
        warnings=[*dict.fromkeys(warning for report in done for warning in report.warnings)],
        losses=[*dict.fromkeys(item for report in done for item in report.losses)],
        how_to_load=done[-1].how_to_load if done else "",
    )


def _missing_for_all(reports: list[Report], destination: str) -> int:
    free = open_target(destination, overwrite=True, sources=()).free_space()
    needed = sum(report.bytes - report.shared_bytes for report in reports)
    return 0 if free is None else max(0, needed - free)
