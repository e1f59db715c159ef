"""`weightferry inspect`."""

from typing import Any, cast

import click
import msgspec

from weightferry.api.checkpoint import Checkpoint
from weightferry.cli.options import Sectioned, json_option, source_options
from weightferry.cli.output import say_heading, say_json, say_list, say_table
from weightferry.errors import WeightferryError, show
from weightferry.model.architecture import DEFAULTS
from weightferry.options import SourceOptions
from weightferry.pipeline import accepted_names
from weightferry.pipeline.load import load

_ALWAYS_SHOWN = ("rope_theta", "tie_word_embeddings")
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
    "warnings",
    "refusals",
)


@click.command("inspect", cls=Sectioned)
@click.argument("source", metavar="SRC")
@click.option("--tensors", is_flag=True, help="List every weight with its dtype and shape.")
@source_options
@json_option
def command(source: str, tensors: bool, as_json: bool, **options: Any) -> None:
    """Describe the checkpoint SRC from its headers alone."""
    found = load(source, cast(SourceOptions, options))
    accepted_names.reject_unknown(found.findings)
    checkpoint, model = Checkpoint(found), found.known_model
    training, listed = _training_of(checkpoint), {}
    if tensors:  # under Hugging Face's names, unless no family there has this architecture
        weights = model.weights if model and not checkpoint.family else checkpoint.weights
        listed = {
            str(name): {"dtype": str(t.dtype), "shape": t.shape} for name, t in weights.items()
        }
    if as_json:
        described = {name: getattr(checkpoint, name) for name in _FIELDS}
        described["training_state"] = training
        say_json(described | ({"tensors": listed} if tensors else {}))
        return

    parallelism = ", ".join(f"{k.upper()}={v}" for k, v in checkpoint.parallelism.items())
    rows = {
        "Format": f"{checkpoint.format} ({checkpoint.container})",
        "Family": checkpoint.family or ("none in Hugging Face" if model else "none"),
        "Parallelism": parallelism or "none",
        "Parameters": f"{checkpoint.parameters:,}",
        "Dtypes": ", ".join(f"{name} ({count:,})" for name, count in checkpoint.dtypes.items()),
        "Side files": ", ".join(checkpoint.side_files) or "none",
    }
    say_list("A conversion would stop at", checkpoint.refusals, "bad")
    say_list("Warnings", checkpoint.warnings, "warning")
    say_heading(checkpoint.path)
    say_table(rows.items(), "  ")
    if model:
        say_heading("Architecture (settings not shown are as in plain Llama):")
        plain = {k: v for k, v in DEFAULTS.items() if k not in _ALWAYS_SHOWN}.items()
        shown = [item for item in model.architecture.features().items() if item not in plain]
    else:
        say_heading("Config:")
        shown = list(checkpoint.config.items())
    say_table(((name, show(value)) for name, value in shown), indent="  ")
    if training:
        say_heading("Optimizer state:")
        say_table(((name, show(v)) for name, v in training.items() if v is not None), indent="  ")
    losses = found.findings.losses
    say_list("Not a part of the model", losses)
    say_list("Notes", (note for note in checkpoint.notes if note not in checkpoint.warnings))
    say_list(
        "Bookkeeping", (what for what in checkpoint.left_behind if what not in losses), "minor"
    )
    if tensors:
        say_heading("Tensors:")
        say_table(((n, str(t["dtype"]), str(list(t["shape"]))) for n, t in listed.items()), "  ")


def _training_of(checkpoint: Checkpoint) -> dict[str, Any] | None:
    """The weights can be converted whatever is wrong with the optimizer's files."""
    try:
        state = checkpoint.training_state
    except WeightferryError as error:
        for notes in (checkpoint.notes, checkpoint.warnings):
            notes.append(f"Its optimizer state cannot be read: {error}")
        return None
    if state is None:
        return None
    settings = msgspec.structs.asdict(state.settings)
    return {name: msgspec.to_builtins(v) for name, v in settings.items() if name != "native"}
