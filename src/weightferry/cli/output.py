"""Everything that reaches the terminal passes here, so text from a checkpoint stays text."""

import json
import os
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import click
import msgspec

from weightferry.errors import StorageError


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _echo(text: str, *, err: bool = False) -> None:
    try:
        click.echo(text, err=err)
    except OSError as error:
        # Nothing more can be said there, and flushing at exit must not try again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())
        # A reader that has seen enough, such as `head`, changes neither the job nor its exit code.
        if not err and not isinstance(error, BrokenPipeError):
            raise StorageError(f"Cannot write to standard output: {error.strerror}.") from None


def say(text: str = "", *, err: bool = False) -> None:
    """Print one line, after the empty lines with which `text` starts."""
    line = text.lstrip("\n")
    _echo(text.removesuffix(line) + printable(line), err=err)


def say_list(title: str, items: Iterable[str]) -> None:
    if lines := [f"  - {printable(item)}" for item in items]:
        _echo("\n".join([f"\n{title}:", *lines]))


def say_table(rows: Iterable[tuple[str, ...]], indent: str = "") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in cells)
    _echo("\n".join(indent + line.rstrip() for line in lines))


def say_json(value: Any) -> None:
    _echo(json.dumps(msgspec.to_builtins(value), indent=2))


def fail(message: str, kind: str) -> NoReturn:
    for line in message.split("\n"):  # each is marked, so that none can pass for a report's line
        say(f"error: {line}", err=True)
    _exit_failed(message, kind)


def fail_usage(error: click.ClickException) -> NoReturn:
    error.show()
    _exit_failed(error.format_message(), "UsageError")


def _exit_failed(message: str, kind: str) -> NoReturn:
    if "--json" in sys.argv:
        say_json({"error": message, "kind": kind})
    sys.exit(2)
