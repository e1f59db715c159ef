"""Runs a command, reads the flags out of its refusal, and runs it again with them."""

import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

import click

from advice.messages import options
from weightferry import WeightferryError, cli

_MOST_ROUNDS = 6
_WORD = r"(?:'[^']*'|[^\s'])+"
_MENTION = re.compile(r"(?P<remove>(?:[Ll]eave out|[Ll]eave|Drop) )?(?<!\w)(?P<flag>--[a-z-]+)")
# After a flag that takes a value, these words show that the message leaves the value to the user.
_PROSE = ("and", "or", "out", "with", "to", "if", "is", "takes", "must", "does", "needs", "the")


@dataclass
class Refused:
    """A command that stops, and what its user knows beyond the message."""

    command: list
    # For a placeholder such as VALUE or N, or for a flag that the message gives no value.
    knows: dict = field(default_factory=dict)
    instead: list | None = None  # where the advice is to add the flags to another command
    first: Callable = lambda: None  # what the advice says to do besides, such as deleting a file
    not_for: tuple = ()  # the parts of the advice that are for other inputs, or need a network

    def message(self):
        message = refusal_of(self.command)
        assert message, "the command was not refused"
        return message


def refusal_of(command):
    """The message, or None if the command succeeded."""
    try:
        status = cli.weightferry.main(list(map(str, command)), standalone_mode=False)
    except WeightferryError as error:
        return str(error)
    except click.ClickException as error:
        return error.format_message()
    # `check` finds that random weights are no language model, but it has run.
    assert not status or command[0] == "check", f"{command} exited with {status}"
    return None


def ways_out(message, case, command):
    """The command as each piece of advice changes it. Flags that stand together are one piece."""
    ways, end = [], None
    for mention in _MENTION.finditer(message):
        flag, rest = mention["flag"], message[mention.end() :]
        if flag not in options() or flag in case.not_for:
            continue
        if mention["remove"]:
            ways += [_without(command, flag)] if flag in command else []
            continue
        written = "" if options()[flag].is_flag else _value_at(rest)
        if f"{flag} {written}".strip() in case.not_for or _is_complaint(mention, written, case):
            continue
        words = [flag]
        if not options()[flag].is_flag:
            words.append(_filled(flag, written, case.knows, message))
        joins = end is not None and not message[end : mention.start()].strip()
        ways.append([*(ways.pop() if joins else command), *words])
        end = mention.end() + len(written) + bool(written)
    return ways


def follow(command, case):
    """A source can have several faults, so further refusals are followed too, by their last way."""
    seen = []
    while message := refusal_of(command):
        ways = ways_out(message, case, command)
        is_stuck = not ways or message in seen or len(seen) == _MOST_ROUNDS
        assert not is_stuck, f"{shlex.join(map(str, command))}\nends at: {message}"
        seen.append(message)
        command = ways[-1]
    return seen


def _value_at(text):
    found = re.match(rf" ({_WORD})", text)
    value = found[1].rstrip(".,;:)") if found else ""
    return "" if value in _PROSE else value


def _is_complaint(mention, written, case):
    """Whether the message only repeats a flag that the user gave."""
    words = list(map(str, case.command))
    given = [words[i + 1 : i + 2] for i, word in enumerate(words) if word == mention["flag"]]
    starts_line = mention.start() == 0 or mention.string[mention.start() - 1] == "\n"
    return bool(given) and (starts_line or ([written] in given and not case.instead))


def _filled(flag, written, knows, message):
    if not written:
        assert flag in knows, f"The case must say what to give {flag} in: {message}"
        return knows[flag]
    (value,) = shlex.split(written)
    return re.sub(r"\b(VALUE|N|GLOB|DIR|X\.Y)$", lambda found: str(knows[found[0]]), value)


def _without(command, flag):
    place = command.index(flag)
    return command[:place] + command[place + (1 if options()[flag].is_flag else 2) :]
