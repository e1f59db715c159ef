"""Breaks sentences and commands into lines, so that what a user may copy stays valid."""

import ast
import builtins
import re
import sys
from collections.abc import Iterable
from itertools import takewhile

_INDENT = "    "
_SHELL_WORD = r"""(?:'[^']*'|"[^"]*"|\S)+"""
# The parts of a sentence that hold spaces, but that a user copies as a whole.
_UNBROKEN = (
    r"\S+\.py --.*",  # a script and its flags, which end the sentence
    r"pip install \S+",
    r"`[^`]*`",
    r"\d [kMGT]?i?B\b",  # a size
    rf"--[a-z-]+ (?!-){_SHELL_WORD}",
)


def sentences(text: str, width: int, first: str, rest: str) -> list[str]:
    """`first` starts the first line and `rest` the others. A long word sticks out."""
    if len(first + text) <= width:
        return [first + text]
    typed = [re.escape(word) for word in sys.argv[1:] if " " in word.strip()]  # such as a path
    word = "|".join([*typed, *_UNBROKEN, r"\S"])
    return _filled(re.findall(f"(?:{word})+", text), width, first, rest)


def shell(command: str, width: int) -> list[str]:
    """A backslash continues each line, and a flag stays with its value."""
    if len(command) <= width:
        return [command]
    words = re.findall(rf"--\S+ (?!-){_SHELL_WORD}|{_SHELL_WORD}", command)
    *lines, last = _filled(words, width - 2, "", _INDENT)
    return [*(line + " \\" for line in lines), last]


def python(code: str, width: int) -> list[str]:
    """The statements of `code` on lines of their own, after the imports that they need."""
    tree = ast.parse(code)
    lines = _preamble(tree)
    for statement in tree.body:
        match statement:
            case ast.Assign([target], value):
                lines += _expression(value, width, f"{ast.unparse(target)} = ", "")
            case ast.Expr(value):
                lines += _expression(value, width, "", "")
            case _:
                lines += ast.unparse(statement).split("\n")
    return lines


def _filled(words: Iterable[str], width: int, first: str, rest: str) -> list[str]:
    lines: list[str] = []
    for word in words:
        if lines and len(lines[-1]) + 1 + len(word) <= width:
            lines[-1] += " " + word
        else:
            lines.append((rest if lines else first) + word)
    return lines


def _preamble(tree: ast.Module) -> list[str]:
    """Imports the modules whose functions are called, and names the variables that are left."""
    nodes = list(ast.walk(tree))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    defined = {name.id for name in names if isinstance(name.ctx, ast.Store)} | set(dir(builtins))
    defined |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    defined |= {node.name for node in nodes if isinstance(node, ast.alias)}
    modules = set()
    for called in (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)):
        *path, _ = called.split(".")
        if path and all(map(str.isidentifier, path)) and path[0] not in defined:
            modules.add(".".join(takewhile(str.islower, path)))  # a class ends the module's name
    defined |= {module.partition(".")[0] for module in modules}
    lines = [f"import {module}" for module in sorted(modules)]
    if undefined := sorted({name.id for name in names} - defined):
        lines.append(f"# Define these first: {', '.join(undefined)}")
    return lines


def _expression(node: ast.expr, width: int, before: str, after: str) -> list[str]:
    """A call that is too long gets a line for each argument."""
    line = before + ast.unparse(node) + after
    if len(line) <= width or not isinstance(node, ast.Call):
        return [line]
    margin = " " * (len(before) - len(before.lstrip()))
    if isinstance(node.func, ast.Attribute) and isinstance(node.func.value, ast.Call):
        lines = _expression(node.func.value, width, before, f".{node.func.attr}(")
    else:
        lines = [f"{before}{ast.unparse(node.func)}("]
    for argument in node.args:
        lines += _expression(argument, width, margin + _INDENT, ",")
    for keyword in node.keywords:
        name = f"{keyword.arg}=" if keyword.arg else "**"
        lines += _expression(keyword.value, width, margin + _INDENT + name, ",")
    return [*lines, f"{margin}){after}"]
