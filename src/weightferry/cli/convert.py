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
    help=f"The format to write: {', '.join(entry.name for entry in ENTRIES)}, or a Cerebras "
    f"release from {OLDEST} to {NEWEST}.",
)
@click.option(
    "--dtype",
    metavar="TYPE",
    help="Convert the weights to bfloat16, float16 or float32, or quantise them to fp8 or mxfp4.  "
    "[default: each tensor keeps its type]",
)
@click.option(
    "--model",
    metavar="FAMILY",
    help=(
        "The Hugging Face model_type to write, if several fit. FAMILY-headless leaves the output "
        "head out."
    ),
)
@click.option(
    "--init-head",
    is_flag=True,
    help="Add an output head with random weights, if the source has none.",
)
@click.option(
    "--training-state/--no-training-state",
    default=None,
    help=(
        "Keep the optimizer state, so that training can go on from the same step. Unless you "
        "choose, it is kept from Megatron or NeMo to megatron, and from Cerebras to Cerebras."
    ),
)
@click.option(
    "--min-lr",
    type=float,
    metavar="RATE",
    help=(
        "The learning rate at the end of the run's decay, for a run that moves to megatron and "
        "records no schedule.  [default: 0]"
    ),
)
@click.option(
    "--max-shard-size", metavar="SIZE", help="The largest size of one weight file.  [default: 5GB]"
)
@click.option("--tp", type=int, metavar="N", help="Megatron's tensor-parallel size.")
@click.option("--pp", type=int, metavar="N", help="Its pipeline-parallel size.")
@click.option(
    "--vp", type=int, metavar="N", help="The number of virtual stages on each pipeline rank."
)
@click.option("--ep", type=int, metavar="N", help="Its expert-parallel size.")
@click.option(
    "--etp", type=int, metavar="N", help="The tensor-parallel size of the experts.  [default: --tp]"
)
@click.option(
    "--first-stage-layers",
    "--decoder-first-pipeline-num-layers",
    type=int,
    metavar="N",
    help="The number of layers in the first pipeline stage, if the stages differ.",
)
@click.option(
    "--last-stage-layers",
    "--decoder-last-pipeline-num-layers",
    type=int,
    metavar="N",
    help="The number of layers in the last pipeline stage, if the stages differ.",
)
@click.option(
    "--transformer-impl",
    metavar="NAME",
    help=(
        "The layers that will load Megatron's per-rank files, which decide the names of the "
        "tensors: transformer_engine (the default) or local."
    ),
)
@source_options
@click.option(
    "--overwrite", is_flag=True, help="Replace the checkpoint in DST, and keep its other files."
)
@click.option("--verify", is_flag=True, help="Read the output back before it is put in place.")
@click.option(
    "--dry-run",
    is_flag=True,
    help="Check the source and list the output's files, but write nothing.",
)
@threads_option
@click.option(
    "--max-memory", metavar="SIZE", help="Use at most this much memory.  [default: 512MiB]"
)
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

    Each is a path or an s3://, gs:// or az:// address. SRC may also be a model on the Hugging Face
    hub, written hf://org/name[@revision]. The format of SRC is detected.

    If the process is killed, run the same command again, and it carries on where it stopped. To
    convert every saved step of a training run, pass --iteration all.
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
