"""`weightferry inspect`."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import click
import msgspec

from weightferry.api.checkpoint import Checkpoint
from weightferry.cli.options import Sectioned, json_option, source_options
from weightferry.cli.output import say_heading, say_json, say_list, say_table
from weightferry.errors import WeightferryError, show, some
from weightferry.model.adapter import AdapterSummary
from weightferry.model.architecture import DEFAULTS
from weightferry.options import SourceOptions
from weightferry.pipeline import accepted_names
from weightferry.pipeline.load import load
from weightferry.units import format_size

_ALWAYS_SHOWN = ("rope_theta", "tie_word_embeddings")
_PLAINER_NAMES = {"decays_vectors": "weight decay on norms and biases"}
_FIELDS = (
    "path",
    "format",
    "container",
    "family",
    "parallelism",
    "parameters",
    "dtypes",
    "architecture",
    "adapter",
    "side_files",
    "left_behind",
    "losses",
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
    """Describe the checkpoint or LoRA adapter SRC. Only its headers are read."""
    found = load(source, cast(SourceOptions, options), or_adapter=True)
    checkpoint, model = Checkpoint(found), found.known_model
    accepted_names.reject_unknown(found.findings)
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

    _print(checkpoint, training)
    if tensors:
        say_heading("Tensors:")
        say_table(((n, str(t["dtype"]), str(list(t["shape"]))) for n, t in listed.items()), "  ")


def _print(checkpoint: Checkpoint, training: dict[str, Any] | None) -> None:
    say_list("A conversion would stop at", checkpoint.refusals, "bad")
    say_list("Warnings", checkpoint.warnings, "warning")
    say_heading(checkpoint.path)
    container, adapter = checkpoint.container, checkpoint.adapter
    rows = {
        "Format": checkpoint.format + (f" ({container})" if container else ""),
        **(_rows_of_adapter(adapter) if adapter else _rows_of_model(checkpoint)),
        "Parameters": f"{checkpoint.parameters:,}",
        "Dtypes": ", ".join(f"{name} ({count:,})" for name, count in checkpoint.dtypes.items()),
        "Side files": ", ".join(checkpoint.side_files) or "none",
    }
    say_table(rows.items(), "  ")
    if architecture := checkpoint.architecture:
        plain = {k: v for k, v in DEFAULTS.items() if k not in _ALWAYS_SHOWN}.items()
        shown = (item for item in architecture.features().items() if item not in plain)
        _say_settings("Architecture (settings not shown are as in plain Llama)", shown)
    elif not adapter:
        _say_settings("Config", checkpoint.config.items())
    if training:
        _say_settings("Optimizer state", _rows_of_training(training))
    say_list("Not a part of the model", checkpoint.losses)
    say_list("Notes", (note for note in checkpoint.notes if note not in checkpoint.warnings))
    skipped = (what for what in checkpoint.left_behind if what not in checkpoint.losses)
    say_list("Bookkeeping that a conversion does not need", skipped)


def _rows_of_model(checkpoint: Checkpoint) -> dict[str, str]:
    parallelism = ", ".join(f"{k.upper()}={v}" for k, v in checkpoint.parallelism.items())
    no_family = "none in Hugging Face" if checkpoint.architecture else "none"
    return {"Family": checkpoint.family or no_family, "Parallelism": parallelism or "none"}


def _rows_of_adapter(adapter: AdapterSummary) -> dict[str, str]:
    rows = {
        "Adapter": adapter.kind,
        "Base model": adapter.base_model or "not recorded",
        "Rank": _with_exceptions(adapter.rank, adapter.rank_pattern),
        "Alpha": _with_exceptions(adapter.alpha, adapter.alpha_pattern),
        "Targets": ", ".join(adapter.targets),
        "Trained in full": ", ".join(adapter.modules_to_save),
        "Size": format_size(adapter.bytes),
    }
    return {name: text for name, text in rows.items() if text}


def _with_exceptions(usual: float | None, by_module: dict[str, Any]) -> str:
    if usual is None:
        return ""
    others = some(f"{value:g} for {module}" for module, value in by_module.items())
    return f"{usual:g}" + (f", but {others}" if others else "")


def _rows_of_training(training: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    schedule = {f"schedule: {name}": value for name, value in (training["schedule"] or {}).items()}
    for name, value in (training | schedule).items():
        if value is not None and name != "schedule":
            yield _PLAINER_NAMES.get(name, name), value


def _say_settings(title: str, settings: Iterable[tuple[str, Any]]) -> None:
    say_heading(f"{title}:")
    say_table(((name, show(value)) for name, value in settings), "  ")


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
