"""Tells whether a destination already holds exactly the output of a plan.

The output carries no mark of its origin, since the same input must give the same bytes. So the
bytes are compared. The answer is kept in the user's cache until a file on either side changes.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from weightferry import engine
from weightferry.formats import old_files
from weightferry.plan import Plan
from weightferry.storage import Location, locate
from weightferry.storage.comparing_target import ComparingTarget, DiffersError


class UpToDateError(Exception):
    """There is nothing to write: the destination holds this very output."""


def holds(address: str, plan: Plan, fingerprint: str, budget: engine.Budget) -> bool:
    folder = locate(address)
    if (mark := _mark(folder, plan, fingerprint)) is None:
        return False
    names = {file.name for file in plan.files}
    if not names.issuperset(old_files.find(folder, names)):  # such as a tokenizer too many
        return False
    if not os.path.exists(mark):
        try:
            engine.execute(plan, ComparingTarget(folder), budget)
        except DiffersError:
            return False
        _leave(mark)
    return True


def remember(address: str, plan: Plan, fingerprint: str) -> None:
    """Call this when the plan has just been written there."""
    if mark := _mark(locate(address), plan, fingerprint):
        _leave(mark)


def _mark(folder: Location, plan: Plan, fingerprint: str) -> Path | None:
    """The empty file that stands for this source, these options and the folder as it is now.

    There is none if a file of the output is absent or has another size.
    """
    for file in plan.files:
        if not (folder / file.name).is_file() or (folder / file.name).size != file.size:
            return None
    state = ascii((fingerprint, sorted(folder.stamps().items())))
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "weightferry", "exports", hashlib.sha256(state.encode()).hexdigest())


def _leave(mark: Path) -> None:
    with suppress(OSError):  # without it, the next call only takes longer
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
