"""`diff`: whether two checkpoints, of any formats, are the same model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Unpack

from msgspec import structs

from weightferry.api import accepting
from weightferry.api.checkpoint import Checkpoint, unjudged_reading
from weightferry.api.options import SourceOptions
from weightferry.api.reading import Reading
from weightferry.engine import Progress
from weightferry.errors import UsageError, WeightferryError
from weightferry.formats.interface import Source
from weightferry.proof.comparison import Comparison, compare
from weightferry.proof.passes import Pass
from weightferry.proof.values import Tolerance
from weightferry.storage import Address


def diff(
    a: Address | Checkpoint,
    b: Address | Checkpoint,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    threads: int | None = None,
    progress: Progress | None = None,
    **options: Unpack[SourceOptions],
) -> Comparison:
    """Compare settings, weights, tokenizers and stop tokens. Slips are reported as B's.

    A value of B passes if it is within `atol + rtol * abs(value of A)`. The source options say how
    to read A, except that `drop` and `accept` hold for both. To give B others, `open` it first.
    """
    for name, value in (("--atol", atol), ("--rtol", rtol)):
        if not 0 <= value < float("inf"):
            raise UsageError(f"{name} must be a finite number, zero or more, not {value}.")
    words: SourceOptions = {"drop": options.get("drop", ()), "accept": options.get("accept", ())}
    first = unjudged_reading(a, options)
    with _advising_to_swap():
        second = unjudged_reading(b, {} if isinstance(b, Checkpoint) else words)
    accepting.reject_unknown(first.findings, second.findings)  # only one side may need a name
    first.findings.stop_if_refused()
    with _advising_to_swap():
        second.findings.stop_if_refused()
    reading = Pass([*first.locations, *second.locations], threads)
    reading.enforce([*first.findings.checks, *second.findings.checks])
    accepted = {*first.findings.accept, *second.findings.accept}
    notes: list[str] = []
    sides = _side(first, "A", accepted, notes), _side(second, "B", accepted, notes)
    found = compare(*sides, Tolerance(atol, rtol), reading, progress)
    return structs.replace(found, notes=[*notes, *found.notes])


@contextmanager
def _advising_to_swap() -> Iterator[None]:
    """A refusal of B may advise an option that would be applied to A."""
    try:
        yield
    except WeightferryError as error:
        if re.search(r" --(?!accept|drop)[a-z]", str(error)):
            swap = " The options for reading are for the first checkpoint, so name this one first."
            error.args = (*error.args[:-1], error.args[-1] + swap)
        raise


def _side(reading: Reading, label: str, accepted: set[str], notes: list[str]) -> Source:
    objections = reading.findings.objected_to.items()
    notes += (f"Accepted {name} in {label}: {reason}" for name, reason in objections)
    return replace(reading.source, model=reading.as_run(label, accepted, notes))
