"""Runs a plan to a destination: a folder or a bucket, here or on Ray, afresh or resumed."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from weightferry import engine
from weightferry.engine.budget import DEFAULT_MEMORY
from weightferry.errors import StorageError, UsageError
from weightferry.plan import Plan
from weightferry.storage import LocalPath, Location
from weightferry.storage.folder import FolderTarget
from weightferry.units import format_size, parse_size


class Outcome(NamedTuple):
    threads: int
    max_memory: int
    missing_disk_bytes: int
    resumed_bytes: int


class Delivery:
    """Made before the source is read, from all the arguments of `convert`."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments
        text = os.fspath(arguments["destination"])
        if "://" in text or not text:
            raise UsageError(f"Cannot write to {text!r}. Name a local folder as the destination.")
        self.address = str(Path(os.path.expanduser(text)))

    def run(
        self,
        plan: Plan,
        sources: Sequence[Location],
        verify: Callable[[Location], None] | None = None,
    ) -> Outcome:
        """`verify` is given the whole output, still out of sight, and raises to reject it."""
        given = self._arguments
        asked = given["max_memory"]
        memory = DEFAULT_MEMORY if asked is None else parse_size(asked, "--max-memory")
        files = [f for place in sources if isinstance(place, LocalPath) for f in place.files_used]
        target = FolderTarget(Path(self.address), overwrite=given["overwrite"], sources=files)
        budget = engine.Budget.divide(memory, given["threads"], target.slab_size(plan.size))
        free = target.free_space()
        missing = 0 if free is None else max(0, plan.size - free)
        if not given["dry_run"]:
            if missing:
                raise StorageError(
                    f"{self.address} needs {format_size(plan.size)}, which is "
                    f"{format_size(missing)} more than its disk has free. Free some space, or "
                    "name another destination."
                )
            check = (lambda: verify(target.staged())) if verify else None
            engine.execute(plan, target, budget, given["progress"], check)
        return Outcome(budget.threads, memory, missing, 0)
