"""`convert`: read the source, plan the output, and deliver it."""

import time
from typing import Unpack

from weightferry import formats
from weightferry.api import accepting, planning, unfinished_downloads
from weightferry.api.delivering import Delivery
from weightferry.api.options import ConvertOptions, reject_unknown
from weightferry.api.reading import read
from weightferry.api.report import Report
from weightferry.storage import Address


def convert(
    source: Address, destination: Address, to: str = "hf", **options: Unpack[ConvertOptions]
) -> Report:
    """Write the checkpoint at `source` to the folder or bucket `destination`, in the format `to`.

    The keywords are the options of `weightferry convert`, as `ConvertOptions` lists them. Raises a
    `WeightferryError`, and leaves the destination as it was, if the output could not be the same
    model.
    """
    reject_unknown(options, ConvertOptions)
    if str(options.get("iteration")).strip().lower() == "all":
        from weightferry.api.every_iteration import convert_all

        return convert_all(_convert, source, destination, to, options)
    return _convert(source, Delivery(destination, to, options), to, options)


def _convert(source: Address, delivery: Delivery, to: str, options: ConvertOptions) -> Report:
    started, entry = time.perf_counter(), formats.named(to)
    how = planning.write_options(entry, options)
    reading = read(source, options, or_adapter=True)
    accepting.reject_unknown(reading.findings)
    verify, dry_run = options.get("verify", False), options.get("dry_run", False)
    unfinished_downloads.refuse(reading.locations, reading.findings, dry_run=dry_run)
    planned = planning.plan(reading, entry, how, delivery.address, options)
    outcome = delivery.run(planned.plan, reading.locations, planned.verify if verify else None)
    return Report(
        source=str(reading.source.folder),
        source_format=reading.source.format,
        destination=delivery.address,
        format=entry.name,
        dry_run=dry_run,
        verified=verify and not dry_run,
        parameters=sum(planned.model.parameters_by_dtype().values()),
        files={file.name: file.size for file in planned.plan.files},
        side_files=planned.side_files,
        bytes=planned.plan.size,
        seconds=time.perf_counter() - started,
        notes=reading.findings.notes,
        left_behind=reading.findings.left_behind,
        how_to_load=planned.how_to_load,
        **outcome._asdict(),
    )
