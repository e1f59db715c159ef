"""`weightferry inspect`."""

from typing import Any, cast

import click
import msgspec

from weightferry.api import accepting
from weightferry.api.checkpoint import Checkpoint
from weightferry.api.options import SourceOptions
from weightferry.api.reading import read
from weightferry.cli.options import Sectioned, json_option, source_options
from weightferry.cli.output import say, say_json, say_list, say_table
from weightferry.model.architecture import DEFAULTS
from weightferry.model.stated import show

_FIELDS = (
    "path",
    "format",
    "container",
    "family",
    "parallelism",
    "parameters",
    "dtypes",
    "architecture",
    "side_files",
    "left_behind",
    "notes",
    "refusals",
)


@click.command("inspect", cls=Sectioned)
@click.argument("source", metavar="SRC")
@click.option("--tensors", is_flag=True, help="List every weight with its dtype and shape.")
@source_options
@json_option
def command(source: str, tensors: bool, as_json: bool, **options: Any) -> None:
    """Describe the checkpoint SRC from its headers alone."""
    reading = read(source, cast(SourceOptions, options))
    accepting.reject_unknown(reading.findings)
    checkpoint = Checkpoint(reading)
    listed = {}
    if tensors:  # under Hugging Face's names, unless no family there has this architecture
        weights = checkpoint.weights if checkpoint.family else reading.model.weights
        listed = {
            str(name): {"dtype": str(t.dtype), "shape": t.shape} for name, t in weights.items()
        }
    if as_json:
        described = {name: getattr(checkpoint, name) for name in _FIELDS}
        say_json(described | ({"tensors": listed} if tensors else {}))
        return

    parallelism = ", ".join(f"{k.upper()}={v}" for k, v in checkpoint.parallelism.items())
    rows = {
        "Path": checkpoint.path,
        "Format": f"{checkpoint.format} ({checkpoint.container})",
        "Family": checkpoint.family or "none in Hugging Face",
        "Parallelism": parallelism or "none",
        "Parameters": f"{checkpoint.parameters:,}",
        "Dtypes": ", ".join(f"{name} ({count:,})" for name, count in checkpoint.dtypes.items()),
        "Side files": ", ".join(checkpoint.side_files) or "none",
    }
    say_table(rows.items())
    say("\nArchitecture (settings not shown are as in plain Llama):")
    features = msgspec.structs.asdict(checkpoint.architecture).items()
    plain = {k: v for k, v in DEFAULTS.items() if k not in ("rope_theta", "tie_word_embeddings")}
    say_table(((k, show(v)) for k, v in features if (k, v) not in plain.items()), indent="  ")
    say_list("Not weights", checkpoint.left_behind)
    say_list("Notes", checkpoint.notes)
    say_list("A conversion would stop at", checkpoint.refusals)
    if tensors:
        say("\nTensors:")
        say_table(((n, str(t["dtype"]), str(list(t["shape"]))) for n, t in listed.items()), "  ")
