"""Everything that reaches the terminal passes here, so text from a checkpoint stays text."""

import json
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

import click
import msgspec


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str = "", *, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def say_list(title: str, items: Iterable[str]) -> None:
    if lines := [item.replace("\n", "\\n") for item in items]:
        say(f"\n{title}:\n" + "\n".join(f"  - {line}" for line in lines))


def say_table(rows: Iterable[tuple[str, ...]], indent: str = "") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in cells)
    click.echo("\n".join(indent + line.rstrip() for line in lines))


def say_json(value: Any) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def fail(message: str, kind: str) -> NoReturn:
    say(f"error: {message}", err=True)
    if "--json" in sys.argv:
        say_json({"error": message, "kind": kind})
    sys.exit(2)
