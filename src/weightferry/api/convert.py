"""`convert`: takes a source through every stage of the pipeline."""

import shlex
import time
from typing import Unpack

from weightferry.api.checkpoint import AnySource, loaded
from weightferry.errors import UsageError
from weightferry.options import ConvertOptions, reject_unknown, source_options_in
from weightferry.pipeline import accepted_names, gguf, unfinished_downloads
from weightferry.pipeline.deliver import Delivery
from weightferry.pipeline.report import Report
from weightferry.pipeline.target import Target
from weightferry.pipeline.write import write
from weightferry.storage import Address, Location


def convert(
    source: AnySource, destination: Address, to: str = "hf", **options: Unpack[ConvertOptions]
) -> Report:
    """Write `source` to the folder or bucket `destination`, in the format `to`.

    The source is a path or an address, an open `Checkpoint`, a transformers model, or a state dict
    with its `config`. The keywords are the options of `weightferry convert`, as `ConvertOptions`
    lists them. Raises a `WeightferryError`, and leaves the destination as it was, if the output
    could not be the same model.
    """
    reject_unknown(options, ConvertOptions)
    gguf.refuse(source, destination, to, options)
    if str(options.get("iteration")).strip().lower() == "all":
        from weightferry.pipeline.every_iteration import convert_all

        return convert_all(_convert, source, destination, to, options)
    return _convert(source, Delivery(destination, to, options), to, options)


def _convert(source: AnySource, delivery: Delivery, to: str, options: ConvertOptions) -> Report:
    started, target = time.perf_counter(), Target.of(to, options)
    verifies, dry_run = options.get("verify", False), options.get("dry_run", False)

    found = loaded(source, source_options_in(options), or_adapter=True, dtype=target.dtype)
    if found.source.is_adapter and not found.adapter:
        raise UsageError(
            f"{found.source.where} is a PEFT adapter already. To merge it, convert its base model "
            f"with --lora {shlex.quote(found.source.where)}."
        )
    accepted_names.reject_unknown(found.findings)
    unfinished_downloads.refuse(found.locations, found.findings, dry_run=dry_run)
    planned = write(found, target, delivery.address)

    def read_back(output: Location) -> None:
        from weightferry.pipeline.verify import verify

        threads, memory = options.get("threads"), options.get("max_memory")
        verify(
            planned,
            target.format,
            output,
            sources=found.locations,
            threads=threads,
            max_memory=memory,
        )

    outcome = delivery.run(planned.plan, found, read_back if verifies else None)

    state, _, model = planned.written
    weights = model.weights if model else state.tensors
    return Report(
        source=found.source.where,
        source_format=found.source.format,
        destination=delivery.address,
        format=target.name,
        dry_run=dry_run,
        verified=verifies and not dry_run,
        parameters=sum(tensor.size for tensor in weights.values()),
        files={file.name: file.size for file in planned.plan.files},
        side_files=sorted(state.files.keys() & model.files if model else state.files),
        bytes=planned.plan.size,
        seconds=time.perf_counter() - started,
        notes=found.findings.notes,
        warnings=found.findings.warnings,
        left_behind=found.findings.left_behind,
        losses=found.findings.losses,
        how_to_load=planned.how_to_load,
        **outcome._asdict(),
    )
