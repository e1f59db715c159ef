"""Stops at a source file that has its full size but not all of its data."""

import os
from collections.abc import Iterable

from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.storage import LocalPath, Location
from weightferry.storage.unwritten import Unwritten

ZEROS = "zeros"  # the name for --accept


def refuse(sources: Iterable[Location], findings: Findings, *, dry_run: bool = False) -> None:
    """Stops now for what a quick look shows, and later for what only the data does.

    A dry run only says so, because people plan on files that have nothing but headers.
    """
    local = [place for place in sources if isinstance(place, LocalPath)]
    for place in local:
        place.watch_reads(None if ZEROS in findings.accept else _refusal)
    if not (found := [run for place in local for run in place.unwritten()]):
        return
    if ZEROS in findings.accept:
        findings.object_to(ZEROS, f"{found[0].path}: {_problem(*found)}.")
    elif dry_run:
        findings.warn(f"A real run would stop. {_refusal(*found)}")
    else:
        raise _refusal(*found)


def _refusal(first: Unwritten, *others: Unwritten) -> DamagedError:
    way_out = f"Download it again. If these weights really are zero, pass --accept {ZEROS}."
    return DamagedError(first.path, _problem(first, *others), way_out)


def _problem(first: Unwritten, *others: Unwritten) -> str:
    # With their folders, since zarr has the same names in each.
    names = (os.path.relpath(run.path, first.path.parent) for run in others)
    elsewhere = f" (so too in {some(names, 3)})" if others else ""
    return (
        f"the {first.size:,} bytes from offset {first.offset:,} are all zero{elsewhere}, as a "
        "download or copy leaves them when it is cut short"
    )
