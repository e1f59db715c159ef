"""The last stage: runs a plan to a folder or a bucket, here or on Ray, afresh or resumed."""

import hashlib
import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

from weightferry import engine
from weightferry.engine import sharing
from weightferry.engine.budget import BACKLOG, DEFAULT_MEMORY, INTERPRETER, Budget
from weightferry.errors import StorageError, UsageError
from weightferry.formats import old_files
from weightferry.options import ConvertOptions, RunOptions
from weightferry.pipeline.deliver import up_to_date
from weightferry.pipeline.input import Input
from weightferry.plan import Plan
from weightferry.proof import passes
from weightferry.storage import Address, Location, destination_named, open_target
from weightferry.storage.memory import resident
from weightferry.storage.target import OccupiedError, Target
from weightferry.units import MIB, format_size, parse_size
from weightferry.version import __version__

# What a run adds to the plan as it goes: CRCs, the places of source chunks, and receipts.
_BYTES_PER_EXTENT = 500
_BYTES_PER_RECEIPT = 200
_BYTES_TO_VERIFY_AN_EXTENT = 800  # the output is read as a second model


class Outcome(NamedTuple):
    """The fields of the report that only the run can fill."""

    threads: int
    max_memory: int
    missing_disk_bytes: int
    resumed_bytes: int
    shared_bytes: int
    replaced: list[str]
    removed: list[str]


class Delivery:
    """One run of a plan to one destination.

    Make it before the source is read, so that the memory which reading takes is counted. With
    `unless_done`, a destination that already holds this very output raises `UpToDateError`.
    """

    def __init__(
        self, destination: Address, to: str, options: ConvertOptions, *, unless_done: bool = False
    ) -> None:
        self._to, self._given, self._unless_done = to, options, unless_done
        self._resident_before = resident()  # a caller's own memory is not ours to count
        asked = options.get("max_memory")
        self._memory = None if asked is None else parse_size(asked, "--max-memory")
        self.address = destination_named(destination)

    def run(
        self,
        plan: Plan,
        found: Input,
        verify: Callable[[Location], None] | None = None,
    ) -> Outcome:
        """`verify` is given the finished output before it is put in place, and may raise."""
        given, dry_run = self._given, self._given.get("dry_run", False)
        sources = found.locations
        if found.source.folder is None and given.get("ray"):
            raise UsageError("Ray's workers cannot read a source in memory. Leave `ray` out.")
        stamps = {file: stamp for place in sources for file, stamp in place.stamps().items()}
        target = open_target(
            self.address,
            overwrite=given.get("overwrite", False),
            sources=stamps,
            old_files=old_files.find,
        )
        if verify and target.remote:
            raise UsageError(
                "--verify needs a folder: a bucket lets no upload be read before it is in place. "
                f"Convert without it, then run `weightferry diff` on the source and {self.address}."
            )
        remote = target.remote or any(place.remote for place in sources)
        memory, budget = self._budget(plan, target, remote, verifies=verify is not None)
        # The fingerprint is computed on demand, because a dry run rarely needs it.
        fingerprint = cache(lambda: self._fingerprint(plan, found, stamps))
        names, resumed = {file.name for file in plan.files}, 0
        try:
            old = target.preview(names)
            shared = sharing.shared_bytes(plan, target)
            missing = self._missing_disk_bytes(plan.size - shared, target, dry_run=dry_run)
            if not dry_run:
                resumed = engine.execute(
                    plan,
                    target,
                    budget,
                    given.get("progress"),
                    (lambda: verify(target.staged())) if verify else None,
                    fingerprint=fingerprint(),
                    ray=given.get("ray"),
                )
        except OccupiedError:
            if self._unless_done and up_to_date.holds(self.address, plan, fingerprint(), budget):
                raise up_to_date.UpToDateError from None
            raise
        if self._unless_done and not dry_run:
            up_to_date.remember(self.address, plan, fingerprint())
        replaced, removed = sorted(names.intersection(old)), sorted(set(old) - names)
        return Outcome(budget.threads, memory, missing, resumed, shared, replaced, removed)

    def _missing_disk_bytes(self, size: int, target: Target, *, dry_run: bool) -> int:
        free = target.free_space()
        missing = 0 if free is None else max(0, size - free)
        if missing and not dry_run:
            raise StorageError(
                f"{self.address} needs {format_size(size)}, which is {format_size(missing)} "
                "more than its disk has free. Free some space, or name another destination."
            )
        return missing

    def _budget(
        self, plan: Plan, target: Target, remote: bool, *, verifies: bool
    ) -> tuple[int, Budget]:
        """The ceiling on memory, and how it is divided."""
        slab_size = max(target.slab_size(file.size) for file in plan.files)
        before, after = self._resident_before, resident()
        extents = sum(len(file.extents) for file in plan.files)
        held = max(0, after.now - before.now) + _BYTES_PER_EXTENT * extents
        if target.remote:
            held += _BYTES_PER_RECEIPT * sum(f.size // target.slab_size(f.size) for f in plan.files)
        # Reading may have taken more for a moment, as it does for a large tokenizer.
        peak = after.peak - max(0, before.now - INTERPRETER) if after.peak > before.peak else 0
        if verifies and (second_model := _BYTES_TO_VERIFY_AN_EXTENT * extents) > 16 * MIB:
            # The comparison divides its own memory, and leaves room for a small plan only.
            peak = max(peak, passes.MEMORY + held + second_model)
        # A plan of a million tensors is itself larger than the default.
        memory = self._memory or max(DEFAULT_MEMORY, Budget.least(4 * slab_size, held), peak)
        budget = Budget.divide(
            memory,
            self._given.get("threads"),
            slab_size,
            held=held,
            peak=peak,
            remote=remote,
            backlog=0 if target.remote else BACKLOG,  # a bucket has no flush to wait for
        )
        return memory, budget

    def _fingerprint(self, plan: Plan, found: Input, stamps: Mapping[str, object]) -> str:
        """Identifies the job, so that a run resumes only the very same one.

        It changes with our version, an option, a source file or the layout of the output.
        """
        if found.source.folder is None:  # nothing shows whether memory has changed, so never resume
            return os.urandom(16).hex()
        options = [
            (name, value)
            for name, value in _plain({"to": self._to, **self._given, **found.request.options})
            if name not in RunOptions.__annotations__ and value is not None and value is not False
        ]
        facts = __version__, options, sorted(stamps.items()), len(plan.checks)
        digest = hashlib.sha256(ascii(facts).encode())
        for file in plan.files:
            layout = [(extent.offset, extent.size, extent.label) for extent in file.extents]
            digest.update(ascii((file.name, file.size, file.group, layout)).encode())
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
