"""`weightferry convert`."""

from contextlib import nullcontext
from typing import Any

import click

from weightferry import Report, convert
from weightferry.cli import model_zoo
from weightferry.cli.options import Sectioned, json_option, source_options, threads_option
from weightferry.cli.output import say, say_json, say_list
from weightferry.cli.progress import showing_progress
from weightferry.dialects.cerebras.releases import NEWEST, OLDEST
from weightferry.formats import ENTRIES
from weightferry.units import MIB, format_size

_EXAMPLES = """\b
Examples:
  weightferry convert run served --base hf://Qwen/Qwen3-8B
  weightferry convert hf://Qwen/Qwen3-8B ckpt --to megatron
  weightferry convert run wider --to megatron-torch --tp 8 --pp 2
"""


@click.command("convert", cls=Sectioned, options_metavar="[OPTIONS] SRC DST", epilog=_EXAMPLES)
@click.argument("paths", nargs=-1, metavar="")
@click.option(
    "--to",
    default="hf",
    show_default=True,
    metavar="FORMAT",
    help=f"{', '.join(entry.name for entry in ENTRIES)}, or a Cerebras release from "
    f"{OLDEST} to {NEWEST}.",
)
@click.option(
    "--dtype",
    metavar="TYPE",
    help="bfloat16, float16, float32, fp8 or mxfp4.  [default: each tensor keeps its own]",
)
@click.option(
    "--model",
    metavar="FAMILY",
    help="The family, where several fit. FAMILY-headless leaves the head out.",
)
@click.option(
    "--init-head", is_flag=True, help="Give a random, seeded head to a source without one."
)
@click.option(
    "--training-state/--no-training-state",
    default=None,
    help="Keep the optimizer state, so that the run can go on.  [default: from Megatron or NeMo "
    "to megatron, and from Cerebras to Cerebras]",
)
@click.option(
    "--max-shard-size", metavar="SIZE", help="The size of one weight file.  [default: 5GB]"
)
@click.option("--tp", type=int, metavar="N", help="Megatron's tensor-parallel size.")
@click.option("--pp", type=int, metavar="N", help="Pipeline-parallel size.")
@click.option("--vp", type=int, metavar="N", help="Virtual stages on each pipeline rank.")
@click.option("--ep", type=int, metavar="N", help="Expert-parallel size.")
@click.option("--etp", type=int, metavar="N", help="Expert tensor-parallel size.  [default: --tp]")
@click.option(
    "--first-stage-layers",
    "--decoder-first-pipeline-num-layers",
    type=int,
    metavar="N",
    help="Layers in the first pipeline stage, if uneven.",
)
@click.option(
    "--last-stage-layers",
    "--decoder-last-pipeline-num-layers",
    type=int,
    metavar="N",
    help="Layers in the last pipeline stage, if uneven.",
)
@click.option(
    "--transformer-impl",
    metavar="NAME",
    help="Whose key names rank files have: transformer_engine (the default) or local.",
)
@source_options
@click.option(
    "--overwrite", is_flag=True, help="Replace the checkpoint in DST, and keep its other files."
)
@click.option("--verify", is_flag=True, help="Read the output back before it is put in place.")
@click.option("--dry-run", is_flag=True, help="Check and plan, but write nothing.")
@threads_option
@click.option("--max-memory", metavar="SIZE", help="The ceiling on memory.  [default: 512MiB]")
@click.option("--ray", metavar="ADDRESS|local", help="Split the work over a Ray cluster.")
@json_option
# The spelling of the legacy export script.
@click.option("--input-dir", hidden=True)
@click.option("--output-dir", hidden=True)
@model_zoo.convert_options
def command(
    paths: tuple[str, ...],
    input_dir: str | None,
    output_dir: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Convert the checkpoint SRC into the folder DST.

    Each is a path or an s3://, gs:// or az:// address. SRC may be hf://org/name[@revision], and its
    format is detected. After a kill, the same command carries on. --iteration all exports every
    step of a run.
    """
    places = [place for place in (input_dir, *paths, output_dir) if place is not None]
    theirs = model_zoo.translate(options)
    beside = len(paths) == 1 and (theirs["src_fmt"] or theirs["tgt_fmt"])
    if len(places) != 2 and not beside:
        raise click.UsageError(
            "Give one source and one destination: weightferry convert SRC DST --to FORMAT"
        )
    with nullcontext() if theirs["no_progress_bar"] else showing_progress() as progress:
        if beside:
            report = model_zoo.convert_beside(paths[0], output_dir, progress=progress, **options)
        else:
            report = convert(*places, progress=progress, **options)
    if as_json:
        say_json(report)
    else:
        _print(report)


def _shortened(lines: list[str]) -> list[str]:
    """A large model has hundreds of shards. --json lists them all."""
    if len(lines) <= 20:
        return lines
    return [*lines[:10], f"... and {len(lines) - 19:,} more, which --json lists", *lines[-9:]]


def _print(report: Report) -> None:
    size = f"{len(report.files):,} files, {format_size(report.bytes)}"
    route = f"{report.parameters:,} parameters, {report.source_format} to {report.format}"
    if not report.files:  # --iteration all
        say(f"Nothing new to write to {report.destination}.")
    elif report.dry_run:
        say(f"Would write {report.destination}: {size} ({route}).")
        say(f"It would use {report.threads} threads and at most {report.max_memory // MIB} MiB.")
        if report.missing_disk_bytes:
            say(f"The disk is too small by {format_size(report.missing_disk_bytes)}.")
        files = [f"{name} ({format_size(size)})" for name, size in report.files.items()]
        say_list("Files", _shortened(files))
    else:
        say(f"Wrote {report.destination}: {size} in {report.seconds:.1f} s ({route}).")
    if report.shared_bytes:
        shared = format_size(report.shared_bytes)
        say(f"{shared} of it shares the source's blocks, and takes no new space on the disk.")
    if report.resumed_bytes:
        say(f"An earlier run had written {format_size(report.resumed_bytes)} of it.")
    if report.verified:
        say("Verified: it was read back, and every value is as it should be.")
    say_list("Would copy" if report.dry_run else "Copied", report.side_files)
    say_list("Would replace" if report.dry_run else "Replaced", _shortened(report.replaced))
    say_list("Would remove" if report.dry_run else "Removed", _shortened(report.removed))
    say_list("Left behind", report.left_behind)
    say_list("Notes", report.notes)
    if report.how_to_load:
        say("\nLoad it with:")
        say(f"  {report.how_to_load}")
