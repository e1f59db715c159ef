"""The spellings of the Cerebras Model Zoo's `convert_checkpoint`, and its names for the output."""

import re
from pathlib import Path
from typing import Any

import click

from weightferry import Report, convert, convert_config, formats
from weightferry.cli import loose_files
from weightferry.cli.options import accept_option, group, set_option
from weightferry.cli.output import say_heading, say_list, say_table
from weightferry.dialects.cerebras.releases import NEWEST, OLDEST
from weightferry.pipeline.target import HEADLESS

_MODELS = {
    "llama": ("llamav2", "code-llama", "wizardlm"),
    "mistral": (),
    "mixtral": (),
    "gemma2": (),
    "gpt2": (),
}
_FLAGS = ("export-safetensors", "drop-unmatched-keys", "no-progress-bar", "debug")
_KEYWORDS = ("src_fmt", "tgt_fmt", "hf_shard_size", *(flag.replace("-", "_") for flag in _FLAGS))

convert_options = group(
    *(click.option(f"--{name}", hidden=True) for name in ("src-fmt", "tgt-fmt", "hf-shard-size")),
    *(click.option(f"--{flag}", is_flag=True, hidden=True) for flag in _FLAGS),
)


def translate(options: dict[str, Any]) -> dict[str, Any]:
    """Replace their options of `convert` by ours, and return theirs."""
    theirs = {key: options.pop(key) for key in _KEYWORDS}
    options["source_format"] = theirs["src_fmt"] or options["source_format"]
    options["to"] = theirs["tgt_fmt"] or options["to"]
    options["model"] = _family(options["model"])
    if options["to"].lower() == "hf":
        options["max_shard_size"] = theirs["hf_shard_size"] or options["max_shard_size"]
    if theirs["drop_unmatched_keys"]:
        options["drop"] = ("*",)
    return theirs


def convert_beside(checkpoint: str, output_dir: str | None, **options: Any) -> Report:
    """To `<name>_to_<format>`: a folder, or for Cerebras a `.mdl` and a `.yaml`."""
    target = _target(options["to"])
    stem = _output_path(checkpoint, output_dir, target)
    if not target.startswith("cs-"):
        return convert(checkpoint, stem, **options)
    from weightferry.dialects.cerebras.dialect import PARAMS
    from weightferry.formats.cerebras.format import WEIGHTS

    config = _output_path(options["config"], output_dir, target) if options["config"] else stem
    paths = {PARAMS: Path(f"{config}.yaml"), WEIGHTS: Path(f"{stem}.mdl")}
    return loose_files.convert_to_files(checkpoint, paths, **options)


def _family(model: str | None) -> str | None:
    if model is None:
        return None
    name = model.lower().removesuffix(HEADLESS)
    family = next((family for family, others in _MODELS.items() if name in others), name)
    return family + model.lower().removeprefix(name)


def _target(name: str) -> str:
    entry = formats.named(name)
    return str(NEWEST) if entry.name in ("cerebras", "cs-current", "cs-auto") else entry.name


def _output_path(source: str, output_dir: str | None, target: str) -> Path:
    if "://" in (output_dir or source):
        raise click.UsageError("Name a local folder with --output-dir.")
    path = Path(source).expanduser().absolute()
    stem = re.sub(r"(\.[A-Za-z]+){1,4}$", "", path.name)  # as of model.safetensors.index.json
    return (Path(output_dir).expanduser() if output_dir else path.parent) / f"{stem}_to_{target}"


@click.command("convert-config", hidden=True)
@click.argument("config")
@click.option(
    "--src-fmt", "--from", "source_format", metavar="FORMAT", help="The format of CONFIG."
)
@click.option(
    "--tgt-fmt", "--to", "to", default="hf", metavar="FORMAT", help="The format to write."
)
@click.option("--model", metavar="FAMILY", help="The model_type to write, if several fit.")
@click.option("--output-dir", metavar="DIR", help="Where to write.  [default: beside CONFIG]")
@click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
@click.option("--debug", is_flag=True, hidden=True, expose_value=False)
@accept_option
@set_option
def config_command(config: str, output_dir: str | None, overwrite: bool, **options: Any) -> None:
    """Convert the config file CONFIG alone, into <name>_to_<format>."""
    options["model"] = _family(options["model"])
    converted = convert_config(config, **options)
    stem = _output_path(config, output_dir, _target(converted.format))
    path = Path(f"{stem}{Path(converted.name).suffix}")
    loose_files.write_text(path, converted.text, overwrite=overwrite)
    say_list("Warnings", converted.notes, "warning")
    say_list("Left behind", converted.left_behind, "warning")
    say_heading(f"Wrote {path}.", "good")


@click.command("list", hidden=True)
@click.argument("model", default="all")
@click.option("--hide-notes", is_flag=True, hidden=True, expose_value=False)
def list_command(model: str) -> None:
    """List the Model Zoo's models that can be converted."""
    wanted = (_family(model) or "").removesuffix(HEADLESS)
    if wanted not in ("all", *_MODELS):
        raise click.UsageError(f"There is no model {model!r}. There are {', '.join(_MODELS)}.")
    listed = [name for name in _MODELS if wanted in ("all", name)]
    say_table((name, ", ".join((name + HEADLESS, *_MODELS[name]))) for name in listed)
    releases = f"the releases {OLDEST} to {NEWEST}"
    say_heading(f"Each converts between hf and those of {releases} that can run it.", "plain")


COMMANDS = {"convert-config": config_command, "list": list_command, "list-converters": list_command}
