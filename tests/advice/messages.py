"""Finds the texts in the source that may advise a flag."""

import ast
import functools
import re
from pathlib import Path
from typing import NamedTuple

import click

import weightferry
from weightferry import cli

# What is inside these calls is help, or a remark in the report of a run that succeeded.
_NO_REFUSALS = re.compile(r"(option|note|warn|notes\.append|leave_behind|skip)$")


class Message(NamedTuple):
    place: str
    text: str  # with {} for each part that is filled in

    def is_in(self, printed):
        parts = map(re.escape, re.split(r"\{\w*\}", self.text))
        return bool(re.search(".*".join(parts), printed, re.DOTALL))


@functools.cache
def options():
    """Our own, by their flags. Other programs' flags are no advice that a test could follow."""
    context = click.Context(cli.weightferry)
    names = [*cli.weightferry.list_commands(context), "convert-config"]
    commands = (cli.weightferry.get_command(context, name) for name in names)
    every = (option for command in commands for option in command.params)
    return {flag: option for option in every for flag in (*option.opts, *option.secondary_opts)}


def naming_a_flag():
    """A flag at the very start is what a message complains of, and so no advice."""
    root = Path(weightferry.__file__).parent
    for file in sorted(root.rglob("*.py")):
        for line, text in _texts(ast.parse(file.read_text())):
            if any(flag in options() for flag in re.findall(r"(?<=[ (])--[a-z-]+", text)):
                yield Message(f"{file.relative_to(root)}:{line}", text)


def _texts(node):
    match node:
        case ast.Expr(ast.Constant()):  # a docstring
            pass
        case ast.Call(function) if _NO_REFUSALS.search(ast.unparse(function)):
            pass
        case ast.Constant(str(text)):
            yield node.lineno, text
        case ast.JoinedStr(parts):
            literal = (part.value if isinstance(part, ast.Constant) else "{}" for part in parts)
            yield node.lineno, "".join(literal)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _texts(child)
