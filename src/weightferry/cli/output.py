"""Everything that reaches the terminal passes here, so text from a checkpoint stays text.

A terminal gets colour and lines that fit it. A pipe or a log gets plain, whole lines to search.
"""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NoReturn

import click
import msgspec

from weightferry.cli import wrapping
from weightferry.errors import StorageError

Style = Literal["plain", "heading", "good", "warning", "bad", "command", "minor"]

_STYLES: dict[Style, dict[str, Any]] = {
    "heading": {"bold": True},
    "good": {"fg": "green", "bold": True},
    "warning": {"fg": "yellow", "bold": True},
    "bad": {"fg": "red", "bold": True},
    "command": {"fg": "cyan"},
    "minor": {"dim": True},
}
_WIDEST = 100  # longer lines are hard to read

_has_said = False  # whether standard output has a line, so that a section needs a gap above it


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _width(*, err: bool = False) -> int:
    stream = sys.stderr if err else sys.stdout
    if not (stream and stream.isatty()):
        return sys.maxsize
    return min(os.get_terminal_size(stream.fileno()).columns or 80, _WIDEST)


def _styled(text: str, style: Style) -> str:
    """click takes the colour out again where the stream is no terminal."""
    if style == "plain" or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return click.style(text, **_STYLES[style])


def _echo(text: str, *, err: bool = False) -> None:
    global _has_said
    _has_said = _has_said or not err
    try:
        click.echo(text, err=err)
    except OSError as error:
        # Nothing more can be said there, and flushing at exit must not try again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), (sys.stderr if err else sys.stdout).fileno())
        # A reader that has seen enough, such as `head`, changes neither the job nor its exit code.
        if not err and not isinstance(error, BrokenPipeError):
            raise StorageError(f"Cannot write to standard output: {error.strerror}.") from None


def say(text: str, style: Style = "plain", *, err: bool = False) -> None:
    lines = wrapping.sentences(printable(text), _width(err=err), "", "  ")
    _echo("\n".join(_styled(line, style) for line in lines), err=err)


def say_heading(text: str, style: Style = "heading") -> None:
    """Start a section of the report."""
    if _has_said:
        _echo("")
    say(text, style)


def say_items(items: Iterable[str], style: Style = "plain") -> None:
    width = _width()
    for item in items:
        lines = wrapping.sentences(printable(item), width, "  - ", "    ")
        _echo("\n".join(_styled(line, style) for line in lines))


def say_list(title: str, items: Iterable[str], style: Style = "heading") -> None:
    """A section, unless it would be empty."""
    if listed := list(items):
        say_heading(f"{title}:", style)
        say_items(listed)


def say_table(rows: Iterable[tuple[str, ...]], indent: str = "") -> None:
    """The last column wraps within itself, if the others leave it enough room."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    width, lines = _width(), []
    for *first, last in cells:
        start = indent + "".join(cell.ljust(n + 2) for cell, n in zip(first, widths, strict=False))
        margin = " " * len(start) if len(start) < width * 2 // 3 else indent + "    "
        lines += wrapping.sentences(last, width, start, margin) or [start]
    _echo("\n".join(line.rstrip() for line in lines))


def say_command(command: str, *, err: bool = False) -> None:
    """For a shell. It starts at the margin, so that it can be copied whole."""
    _say_code(wrapping.shell(printable(command), _width(err=err)), err=err)


def say_python(code: str) -> None:
    _say_code(wrapping.python(code, _width()), err=False)


def _say_code(lines: list[str], *, err: bool) -> None:
    _echo("\n".join(_styled(printable(line), "command") for line in lines), err=err)


def say_json(value: Any) -> None:
    _echo(json.dumps(msgspec.to_builtins(value), indent=2))


def fail(message: str, kind: str, commands: Sequence[str] = ()) -> NoReturn:
    """`commands` are the last lines of the message, if it ends with some for the user to run."""
    _say_error(message.removesuffix("".join(f"\n{command}" for command in commands)))
    for command in commands:
        say_command(command, err=True)
    _exit_failed(message, kind)


def fail_usage(error: click.ClickException) -> NoReturn:
    context, message = getattr(error, "ctx", None), error.format_message()
    if context and message == context.get_help():  # no argument was given at all
        error.show()
    else:
        _say_error(message)
        if context:
            say(f"For the options, run `{context.command_path} --help`.", err=True)
    _exit_failed(message, "UsageError")


def _say_error(message: str) -> None:
    mark = "error:"
    for part in message.split("\n"):  # each is marked, so that none can pass for a report's line
        lines = wrapping.sentences(printable(part), _width(err=True), f"{mark} ", "       ")
        _echo(_styled(mark, "bad") + "\n".join(lines).removeprefix(mark), err=True)


def _exit_failed(message: str, kind: str) -> NoReturn:
    if "--json" in sys.argv:
        say_json({"error": message, "kind": kind})
    sys.exit(2)
