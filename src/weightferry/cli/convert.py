"""`weightferry convert`."""

from contextlib import nullcontext
from typing import Any

import click

from weightferry import convert
from weightferry.cli import convert_report, model_zoo
from weightferry.cli.options import Sectioned, json_option, source_options, threads_option
from weightferry.cli.output import say_json
from weightferry.cli.progress import showing_progress
from weightferry.dialects.cerebras.releases import NEWEST, OLDEST
from weightferry.formats import ENTRIES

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
        convert_report.show(report)
