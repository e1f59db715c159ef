"""The errors that weightferry raises. Each message names what is wrong and the way out."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


class WeightferryError(Exception):
    """Base of every expected failure. The command prints the message and exits with 2."""

    commands: tuple[str, ...] = ()  # for a shell, if the message ends with some, one to a line


class UsageError(WeightferryError):
    """An argument or option is wrong."""


class DamagedError(WeightferryError):
    """A source file is truncated, malformed or contradicts another."""

    def __init__(
        self, file: object, problem: str, way_out: str = "Download or save the checkpoint again."
    ) -> None:
        super().__init__(file, problem, way_out)

    def __str__(self) -> str:
        return one_line("{}: {}. {}".format(*self.args))


class RefusedError(WeightferryError):
    """The source is sound, but the output would be a different model."""


class StorageError(WeightferryError):
    """A file could not be read or written."""


class Preempted(BaseException):
    """Stops a run as Ctrl-C does, but keeps its work for the next. Raise it on SIGTERM."""


def despite_interrupts(step: Callable[[], None]) -> None:
    """Finish a step that must not be left half done, by starting it again after each Ctrl-C."""
    while True:
        with suppress(KeyboardInterrupt):
            return step()


@contextmanager
def needing(package: str, user: str) -> Iterator[None]:
    """For the import of a package that is not installed with us on every version of Python."""
    try:
        yield
    except ModuleNotFoundError:
        raise UsageError(f"{user} needs {package}. Run: pip install {package}") from None


def one_line(text: str) -> str:
    """A name from a checkpoint may hold a line break, with which it could forge a line of ours."""
    return text.replace("\n", "\\n")


def first_line(error: BaseException) -> str:
    """Another library's error, as one sentence."""
    line = next(filter(None, str(error).splitlines()), type(error).__name__)
    return f"{line.rstrip('.: ')}."


def some(names: Iterable[object], limit: int = 6) -> str:
    """The first few of `names`, so that a message stays readable when there are thousands."""
    texts = [one_line(str(name)) for name in names]
    rest = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + rest


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known words nearest to a mistyped one, or nothing."""
    from difflib import get_close_matches

    near = get_close_matches(word, sorted(known), n=3)
    return f" Did you mean {' or '.join(near)}?" if near else ""


def show(value: Any) -> str:
    """A setting's value, short enough for a message."""
    import re
    import reprlib

    import msgspec

    if isinstance(value, msgspec.Struct):
        text = msgspec.json.encode(value).decode()
        return re.sub(r"(\[(?:[^][,]+,){6})[^][]+\]", r"\1...]", text)  # six items of a list
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    shortener.maxlevel, shortener.maxdict = 3, 8
    return shortener.repr(list(value) if isinstance(value, tuple) else value)
