"""Stops at a source file that has its full size but not all of its data."""

from collections.abc import Iterable

from weightferry.errors import DamagedError, some
from weightferry.findings import Findings
from weightferry.storage import LocalPath, Location

ZEROS = "zeros"  # the name for --accept


def refuse(sources: Iterable[Location], findings: Findings, *, dry_run: bool = False) -> None:
    """A dry run only says so, because people plan on files that have nothing but headers."""
    found = [run for place in sources if isinstance(place, LocalPath) for run in place.unwritten()]
    if not found:
        return
    path, offset, size = found[0]
    others = f" (so too in {some(run.path.name for run in found[1:])})" if found[1:] else ""
    problem = (
        f"the {size:,} bytes from offset {offset:,} are all zero{others}, as a download or copy "
        "leaves them when it is cut short"
    )
    way_out = f"Download it again. If these weights really are zero, pass --accept {ZEROS}."
    error = DamagedError(path, problem, way_out)
    if ZEROS in findings.accept:
        findings.object_to(ZEROS, f"{path}: {problem}.")
    elif dry_run:
        findings.warn(f"A real run would stop. {error}")
    else:
        raise error
