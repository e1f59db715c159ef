"""`diff`: whether two checkpoints, of any formats, are the same model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Unpack

from msgspec import structs

from weightferry.api.checkpoint import AnySource, Checkpoint, loaded
from weightferry.engine import Progress
from weightferry.errors import UsageError, WeightferryError
from weightferry.model import Model
from weightferry.options import SourceOptions
from weightferry.pipeline import accepted_names
from weightferry.pipeline.dequantised import dequantised, rounded_like
from weightferry.pipeline.input import Input
from weightferry.proof import by_name
from weightferry.proof.comparison import compare
from weightferry.proof.passes import Pass
from weightferry.proof.results import Comparison
from weightferry.proof.values import Tolerance


def diff(
    a: AnySource,
    b: AnySource,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    training_state: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **options: Unpack[SourceOptions],
) -> Comparison:
    """Compare settings, weights, tokenizers and stop tokens. Slips are reported as B's.

    A value of B passes if it is within `atol + rtol * abs(value of A)`. The source options say how
    to read A, except that `drop` and `accept` hold for both. To give B others, `open` it first.
    `training_state` compares the optimizer state too.
    """
    for name, value in (("--atol", atol), ("--rtol", rtol)):
        if not 0 <= value < float("inf"):
            raise UsageError(f"{name} must be a finite number, zero or more, not {value}.")
    shared: SourceOptions = {"drop": options.get("drop", ()), "accept": options.get("accept", ())}
    first = loaded(a, options)
    with _advising_to_swap():
        second = loaded(b, {} if isinstance(b, Checkpoint) else shared)
    accepted_names.reject_unknown(first.findings, second.findings)  # only one side may need a name
    first.findings.stop_if_refused()
    with _advising_to_swap():
        second.findings.stop_if_refused()
    if not (first.known_model and second.known_model):
        first, second = dequantised(first), dequantised(second)
    reading = Pass([*first.locations, *second.locations], threads)
    reading.enforce([*first.findings.checks, *second.findings.checks])
    tolerance = Tolerance(atol, rtol)
    if not training_state:
        return _compared(first, second, tolerance, reading, progress)
    from weightferry.pipeline.compare_training import with_rounded_masters, with_state_compared

    rounded = with_rounded_masters(first, second), with_rounded_masters(second, first)
    found = _compared(*rounded, tolerance, reading, progress)
    reading = Pass([*first.locations, *second.locations], threads)
    return with_state_compared(found, first, second, tolerance, reading)


def _compared(
    first: Input, second: Input, tolerance: Tolerance, reading: Pass, progress: Progress | None
) -> Comparison:
    if not (first.known_model and second.known_model):
        if first.source.dialect.name != second.source.dialect.name:
            for side in (first, second):
                side.require_family("A comparison with another format")
        ours, theirs = first.source.state, second.source.state
        return by_name.compare(
            rounded_like(ours, theirs), rounded_like(theirs, ours), tolerance, reading, progress
        )

    accepted = {*first.findings.accept, *second.findings.accept}
    notes: list[str] = []
    models = _as_run(first, "A", accepted, notes), _as_run(second, "B", accepted, notes)
    found = compare(
        *models, (first.source.where, second.source.where), tolerance, reading, progress
    )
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


def _as_run(found: Input, label: str, accepted: set[str], notes: list[str]) -> Model:
    objections = found.findings.objected_to.items()
    notes += (f"Accepted {name} in {label}: {reason}" for name, reason in objections)
    return found.as_run(label, accepted, notes)
