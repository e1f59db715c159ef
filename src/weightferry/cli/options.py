"""The options that several commands share."""

import json
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import click

from weightferry.options import RunOptions, SourceOptions, TargetOptions

Command = TypeVar("Command", bound=Callable[..., Any])
Decorator = Callable[[Command], Command]


_HEADINGS = {
    **dict.fromkeys(("to", *TargetOptions.__annotations__), "What to write"),
    **dict.fromkeys(SourceOptions.__annotations__, "How to read the source"),
    **dict.fromkeys((*RunOptions.__annotations__, "as_json"), "How to run"),
}


class Sectioned(click.Command):
    """Lists its options under headings, as the API divides its keywords."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for option in self.params:
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                sections[_HEADINGS.get(str(option.name), "Options")].append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=24)


def group(*decorators: Decorator[Any]) -> Decorator[Any]:
    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _pairs(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, Any]:
    values = {}
    for pair in pairs:
        key, found, text = (part.strip() for part in pair.partition("="))
        if not found or not key:
            raise click.BadParameter(f"write KEY=VALUE, not {pair!r}")
        words = {"true": True, "false": False, "null": None, "none": None}
        try:
            values[key] = words[text.lower()] if text.lower() in words else json.loads(text)
        except (ValueError, RecursionError):
            values[key] = text
    return values


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
threads_option = click.option(
    "--threads", type=int, metavar="N", help="Work on N threads.  [default: twice the cores]"
)
accept_option = click.option(
    "--accept",
    multiple=True,
    metavar="SETTING",
    help=(
        "Convert even though this setting is lost and the output computes something else. The "
        "error that stops a conversion gives the name."
    ),
)
set_option = click.option(
    "--set",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_pairs,
    help="Correct a setting of the source. VALUE is JSON or a plain word.",
)

source_options = group(
    click.option("--from", "source_format", metavar="FORMAT", help="Override the detected format."),
    click.option(
        "--config",
        metavar="FILE",
        help="The source's config.json or Cerebras params, if it is not beside the weights.",
    ),
    click.option(
        "--iteration",
        metavar="N",
        help="Which saved step of a training run to read.  [default: the latest]",
    ),
    click.option(
        "--tokenizer",
        metavar="DIR|FILE|hf://…",
        help="Take the tokenizer and its special token ids from here.",
    ),
    click.option(
        "--base",
        metavar="DIR|hf://…",
        help="The model that the run started from, in any format. It supplies the tokenizer and "
        "every setting that the run's format could not store.",
    ),
    click.option(
        "--vocab-size", type=int, metavar="N", help="Cut the padded vocabulary to N rows."
    ),
    click.option(
        "--lora",
        metavar="ADAPTER",
        help="Merge a LoRA adapter from PEFT, NeMo 2 or Megatron-Bridge into the weights.",
    ),
    click.option(
        "--text-only", is_flag=True, help="Keep only the language model, without the vision tower."
    ),
    click.option(
        "--undo",
        multiple=True,
        metavar="SLIP",
        help="Repair an earlier converter's mistake, by the name that diff or check gives it.",
    ),
    click.option(
        "--drop",
        multiple=True,
        metavar="GLOB",
        help="Leave out the tensors whose names match, if the model does not use them.",
    ),
    accept_option,
    set_option,
)
