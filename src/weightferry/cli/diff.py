"""`weightferry diff`."""

from itertools import groupby
from math import inf
from typing import TYPE_CHECKING, Any

import click

from weightferry import diff
from weightferry.cli.options import Sectioned, json_option, source_options, threads_option
from weightferry.cli.output import say_heading, say_json, say_list, say_table
from weightferry.cli.progress import showing_progress
from weightferry.errors import show

if TYPE_CHECKING:
    from weightferry.proof.results import Comparison, WeightDifference

_MOST_LISTED = 8


@click.command("diff", cls=Sectioned)
@click.argument("a", metavar="A")
@click.argument("b", metavar="B")
@click.option("--atol", default=0.0, metavar="X", help="Allow each value to differ by X.")
@click.option(
    "--rtol", default=0.0, metavar="X", help="Also allow it to differ by X times its size in A."
)
@click.option(
    "--training-state", "with_state", is_flag=True, help="Compare the optimizer state too."
)
@source_options
@threads_option
@json_option
def command(a: str, b: str, with_state: bool, as_json: bool, **options: Any) -> None:
    """Tell whether A and B, in any formats, are the same model. Exit 1 if they are not.

    The settings, the weights, the tokenizer and the stop tokens are compared. Tensor names,
    sharding and padding may differ. The options for reading the source apply to A only, except
    that --drop and --accept apply to both.
    """
    with showing_progress() as progress:
        comparison = diff(a, b, training_state=with_state, progress=progress, **options)
    if as_json:
        say_json(comparison)
    else:
        _print(comparison)
    click.get_current_context().exit(0 if comparison.same else 1)


def _print(found: "Comparison") -> None:
    say_heading(_verdict(found), "good" if found.same else "bad")
    say_table([("A", found.a), ("B", found.b)], "  ")
    say_list(
        "Known conversion mistakes in B",
        (
            f"{slip.name}: {slip.meaning}. That explains {slip.weights:,} of the weights."
            + (f" To mend it, convert B with --undo {slip.undo}" if slip.undo else "")
            for slip in found.slips
        ),
        "warning",
    )
    say_list(
        "Settings", (f"{s.name} is {show(s.a)} in A and {show(s.b)} in B" for s in found.settings)
    )
    say_list("Tokens", found.tokenizer)
    if found.weights and found.layers:
        say_heading("The largest error in each layer, for the weights that differ:")
        say_table(_map(found), "  ")
    if found.weights:
        worst = sorted(found.weights, key=_error, reverse=True)[:_MOST_LISTED]
        say_heading("The weights with the largest errors:")
        say_table(map(_describe, worst), "  ")
    say_list("Notes", found.notes)


def _verdict(found: "Comparison") -> str:
    compared = f"{found.weights_compared:,} weights ({found.parameters_compared:,} parameters)"
    if not found.same:
        counts = len(found.settings), len(found.tokenizer), len(found.weights)
        parts = zip(("settings", "tokens", "weights"), counts, strict=True)
        names = ", ".join(f"{name} ({count:,})" for name, count in parts if count)
        return f"Different models. Differences: {names}. Compared {compared}."
    if error := found.largest_tolerated_error:
        return f"The same model within the tolerance: {compared}, largest error {error:.3g}."
    return f"The same model: all {compared} are equal."


def _error(weight: "WeightDifference") -> float:
    return inf if weight.largest_error is None else weight.largest_error


def _map(found: "Comparison") -> list[tuple[str, ...]]:
    """A column for each role that differs, and a row for each run of layers that look alike."""
    worst = {(w.layer, _column(w)): w for w in sorted(found.weights, key=_error)}
    roles = list(dict.fromkeys(map(_column, found.weights)))

    def cells(layer: int | None) -> tuple[str, ...]:
        return tuple(_cell(worst.get((layer, role))) for role in roles)

    rows = [("layer", *roles)]
    if any(weight.layer is None for weight in found.weights):
        rows.append(("no layer", *cells(None)))
    layers = range(max(found.layers, *(1 + (weight.layer or 0) for weight in found.weights)))
    for row, run in groupby(layers, cells):
        first, *rest = run
        rows.append((f"{first}-{rest[-1]}" if rest else str(first), *row))
    return rows


def _column(weight: "WeightDifference") -> str:
    return "vision" if weight.role.startswith("vision_") else weight.role


def _cell(weight: "WeightDifference | None") -> str:
    if weight is None:
        return "."
    if weight.problem:
        return "absent" if weight.problem.startswith("only") else "shape"
    return "nan/inf" if weight.largest_error is None else f"{weight.largest_error:.1g}"


def _describe(weight: "WeightDifference") -> tuple[str, ...]:
    if weight.problem:
        return weight.name, weight.problem, ""
    error = "NaN or infinity" if weight.largest_error is None else f"{weight.largest_error:.3g}"
    share = f"{weight.differing:,} of {weight.values:,} values differ"
    return weight.name, f"{error} at {list(weight.at)}", share
