"""Runs a plan to a destination: a folder or a bucket, here or on Ray, afresh or resumed."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import weightferry
from weightferry import engine
from weightferry.api.options import ConvertOptions, RunOptions
from weightferry.engine.budget import BACKLOG, DEFAULT_MEMORY, Budget
from weightferry.errors import StorageError, UsageError
from weightferry.formats import old_files
from weightferry.plan import Plan
from weightferry.storage import Address, Location, destination_named, open_target
from weightferry.storage.memory import resident
from weightferry.storage.target import Target
from weightferry.units import format_size, parse_size

# What a run adds to the plan as it goes: CRCs, the places of source chunks, and receipts.
_BYTES_PER_EXTENT = 500
_BYTES_PER_RECEIPT = 200


class Outcome(NamedTuple):
    threads: int
    max_memory: int
    missing_disk_bytes: int
    resumed_bytes: int
    replaced: list[str]
    removed: list[str]


class Delivery:
    """Made before the source is read, so that the memory which reading takes is counted."""

    def __init__(self, destination: Address, to: str, options: ConvertOptions) -> None:
        self._to, self._given = to, options
        self._resident_before = resident()  # a caller's own memory is not ours to count
        asked = options.get("max_memory")
        self._memory = None if asked is None else parse_size(asked, "--max-memory")
        self.address = destination_named(destination)

    def run(
        self,
        plan: Plan,
        sources: Sequence[Location],
        verify: Callable[[Location], None] | None = None,
    ) -> Outcome:
        """`verify` is given the whole output, still out of sight, and raises to reject it."""
        given = self._given
        stamps = {file: stamp for place in sources for file, stamp in place.stamps().items()}
        target = open_target(
            self.address,
            overwrite=given.get("overwrite", False),
            sources=stamps,
            old_files=old_files.find,
        )
        names = {file.name for file in plan.files}
        old = target.preview(names)
        going = [name for name in old if name in names], [n for n in old if n not in names]
        if verify and target.remote:
            raise UsageError(
                "--verify needs a folder: a bucket lets no upload be read before it is in place. "
                f"Convert without it, then run `weightferry diff` on the source and {self.address}."
            )
        remote = target.remote or any(place.remote for place in sources)
        memory, budget = self._budget(plan, target, remote)
        free = target.free_space()
        missing = 0 if free is None else max(0, plan.size - free)
        if given.get("dry_run", False):
            return Outcome(budget.threads, memory, missing, 0, *going)
        if missing:
            raise StorageError(
                f"{self.address} needs {format_size(plan.size)}, which is {format_size(missing)} "
                "more than its disk has free. Free some space, or name another destination."
            )
        resumed = engine.execute(
            plan,
            target,
            budget,
            given.get("progress"),
            (lambda: verify(target.staged())) if verify else None,
            fingerprint=self._fingerprint(plan, stamps),
            ray=given.get("ray"),
        )
        return Outcome(budget.threads, memory, 0, resumed, *going)

    def _budget(self, plan: Plan, target: Target, remote: bool) -> tuple[int, Budget]:
        slab_size = max(target.slab_size(file.size) for file in plan.files)
        held = max(0, resident().now - self._resident_before.now)
        held += _BYTES_PER_EXTENT * sum(len(file.extents) for file in plan.files)
        if target.remote:
            held += _BYTES_PER_RECEIPT * sum(f.size // target.slab_size(f.size) for f in plan.files)
        # A plan of a million tensors is itself larger than the default.
        memory = self._memory or max(DEFAULT_MEMORY, Budget.least(4 * slab_size, held))
        threads = self._given.get("threads")
        backlog = 0 if target.remote else BACKLOG  # a bucket has no flush to wait for
        budget = Budget.divide(
            memory, threads, slab_size, held=held, remote=remote, backlog=backlog
        )
        return memory, budget

    def _fingerprint(self, plan: Plan, stamps: Mapping[str, object]) -> str:
        """Changes with the program, an option, a source file or the layout of the output."""
        options = [
            (name, value)
            for name, value in _plain({"to": self._to, **self._given})
            if name not in RunOptions.__annotations__ and value is not None and value is not False
        ]
        facts = weightferry.__version__, options, sorted(stamps.items()), len(plan.checks)
        digest = hashlib.sha256(ascii(facts).encode())
        for file in plan.files:
            layout = [(extent.offset, extent.size, extent.label) for extent in file.extents]
            digest.update(ascii((file.name, file.size, file.team, layout)).encode())
            for extent in file.extents:
                if isinstance(extent.content, bytes):
                    digest.update(extent.content)
        return digest.hexdigest()[:32]


def _plain(value: Any) -> Any:
    """`value` in a form that prints the same in every process, from the command or the API."""
    if isinstance(value, Mapping):
        return sorted((str(key), _plain(item)) for key, item in value.items()) or None
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [*map(_plain, value)] or None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
