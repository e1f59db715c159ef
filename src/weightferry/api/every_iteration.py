"""`--iteration all`: each saved step of a Megatron run, to a folder of its own."""

import posixpath
import time
from collections.abc import Callable
from contextlib import suppress

from weightferry import formats
from weightferry.api.options import ConvertOptions
from weightferry.api.report import Report
from weightferry.errors import DamagedError, UsageError, some
from weightferry.formats.megatron import iterations
from weightferry.storage import Address, Location, destination_named, locate, open_target
from weightferry.storage.target import BusyError, OccupiedError


def convert_all(
    convert: Callable[..., Report],
    source: Address,
    destination: Address,
    to: str,
    options: ConvertOptions,
) -> Report:
    """The report adds up the steps that this call wrote."""
    started = time.perf_counter()
    entry, run, destination = formats.named(to), locate(source), destination_named(destination)
    dry_run = options.get("dry_run", False)
    steps, unfinished = _steps(run)

    reports: dict[str, Report] = {}
    skipped = {"Already done": [], "Another run is writing": [], "Still being saved": unfinished}
    damaged: dict[str, DamagedError] = {}
    for step, name in steps.items():
        folder = posixpath.join(destination, name)
        try:
            # An output appears whole, so one that is there is done. This spares reading its source.
            open_target(folder, overwrite=options.get("overwrite", False), sources=()).preview(())
            reports[name] = convert(source, folder, to, **{**options, "iteration": step})
        except OccupiedError:
            _require_export(locate(folder), entry, run / name)
            skipped["Already done"].append(name)
        except BusyError:
            skipped["Another run is writing"].append(name)
        except DamagedError as error:  # it must not hold up the steps after it
            damaged[name] = error
    if damaged:
        file, problem, _ = next(iter(damaged.values())).args
        way_out = f"Every step but {some(damaged)} is exported. Repair or remove what is damaged."
        raise DamagedError(file, problem, way_out)

    done = list(reports.values())
    notes = [f"{reason}: {some(names)}." for reason, names in skipped.items() if names]
    return Report(
        source=str(run),
        source_format=done[-1].source_format if done else "megatron",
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
        resumed_bytes=sum(report.resumed_bytes for report in done),
        threads=max((report.threads for report in done), default=0),
        max_memory=max((report.max_memory for report in done), default=0),
        seconds=time.perf_counter() - started,
        notes=[*notes, *dict.fromkeys(note for report in done for note in report.notes)],
        left_behind=[*dict.fromkeys(item for report in done for item in report.left_behind)],
        how_to_load=done[-1].how_to_load if done else "",
    )


def _steps(run: Location) -> tuple[dict[int | str, str], list[str]]:
    """The folder of each saved step, and those of the steps after the one that the run names."""
    saved = iterations.saved(run) if run.is_dir() else {}
    if not saved:
        raise UsageError(
            f"{run} has no iter_* folder. With --iteration all, name the folder of a Megatron run."
        )
    names = {step: folder.name for step, folder in saved.items()}
    if not (run / iterations.TRACKER).is_file():
        return names, []
    # Megatron updates its tracker once a step is whole. A run starts from `release`.
    latest = iterations.find(run, None).name
    last = next(step for step, name in names.items() if name == latest)
    later = [s for s in names if isinstance(s, int) and (isinstance(last, str) or s > last)]
    return names, [names.pop(step) for step in later]


def _require_export(folder: Location, entry: formats.Entry, step: Location) -> None:
    """What is in a step's folder counts as done only if this command could have put it there."""
    if str(folder) == str(step):
        raise UsageError(f"{folder.parent} is the run itself. Name another destination.")
    with suppress(UsageError):
        if formats.detect(folder).package == entry.package:
            return
    raise OccupiedError.of(folder, folder.names())


def _missing_for_all(reports: list[Report], destination: str) -> int:
    free = open_target(destination, overwrite=True, sources=()).free_space()
    return 0 if free is None else max(0, sum(report.bytes for report in reports) - free)
