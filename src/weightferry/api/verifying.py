"""`convert --verify`: reads the output back, before it is put in place."""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec.structs import replace

from weightferry import formats
from weightferry.containers import safetensors
from weightferry.errors import StorageError, WeightferryError, some
from weightferry.formats.interface import ReadOptions
from weightferry.model import Findings, Model
from weightferry.model.comparing import real_differences
from weightferry.model.restating import restate
from weightferry.plan import Plan
from weightferry.proof.comparison import paired
from weightferry.proof.passes import MEMORY, Pass
from weightferry.proof.values import Tolerance, gaps
from weightferry.storage import Location
from weightferry.tensors import Tensor
from weightferry.units import parse_size


def verify(
    model: Model,
    plan: Plan,
    entry: formats.Entry,
    output: Location,
    *,
    sources: Iterable[Location] = (),
    threads: int | None = None,
    max_memory: int | str | None = None,
) -> None:
    """`model` is the one that was laid out, so every value must be equal."""
    memory = min(MEMORY, parse_size(max_memory or MEMORY, "--max-memory"))
    reading = Pass(sources, threads, memory)
    try:
        wrong = _files_unlike(plan, output) or _parts_unlike(model, plan, entry, output, reading)
    except WeightferryError as error:
        raise _failed(f"cannot be read back ({error})") from error
    if wrong:
        raise _failed(f"differs from the source in {some(wrong)}")


def verify_as_planned(plan: Plan, output: Location) -> None:
    """For an adapter, which is no model: its first file has all the tensors."""
    file = plan.files[0]
    planned = {e.label: e.content for e in file.extents if isinstance(e.content, Tensor)}
    stored = safetensors.read(output / file.name)
    pairs = {
        name: (ours, theirs)
        for name, ours in planned.items()
        if (theirs := stored.get(name)) and theirs.shape == ours.shape
    }
    if wrong := [
        *_files_unlike(plan, output),
        *(name for name in planned if name not in pairs),
        *gaps(pairs, Tolerance(), Pass([output])),
    ]:
        raise _failed(f"differs from the source in {some(wrong)}")


def _files_unlike(plan: Plan, output: Location) -> list[str]:
    """Of the files that hold no tensor: configs, indexes and weightferry.json."""
    return [
        file.name
        for file in plan.files
        for extent in file.extents[:1]
        if isinstance(extent.content, bytes)
        and extent.size == file.size
        and (output / file.name).read(0, file.size) != extent.content
    ]


def _parts_unlike(
    model: Model, plan: Plan, entry: formats.Entry, output: Location, reading: Pass
) -> list[object]:
    findings = Findings(
        accept=["auto_map"]
    )  # the user accepted the source's own code, which travels
    found = entry.load().read(output, ReadOptions(), findings).model
    findings.stop_if_refused()
    reading.enforce(findings.checks)
    # A reader may put the rows of RoPE in their usual order.
    layout = replace(found.architecture, rope_interleaved=model.architecture.rope_interleaved)
    found = restate(found, layout, findings)
    pairs = paired(model, found)
    compared: Mapping[Any, tuple[Tensor, Tensor]] = pairs
    if found.fp8:  # quantising rounds, so it is the codes and scales that must be equal
        planned = {extent.label: extent.content for file in plan.files for extent in file.extents}
        compared = {
            name: (ours, theirs)
            for name, theirs in found.fp8.tensors.items()
            if isinstance(ours := planned.get(name), Tensor)
        }
    wrong: list[object] = [
        *real_differences(model.architecture, found.architecture),
        *(weight for weight in model.weights | found.weights if weight not in pairs),
        *gaps(compared, Tolerance(), reading),
    ]
    for name, file in model.files.items():
        other = found.files.get(name)
        if not other or reading.read(file).data != reading.read(other).data:
            wrong.append(name)
    reading.finish()
    return wrong


def _failed(problem: str) -> StorageError:
    return StorageError(
        f"--verify: the output {problem}, so it was not put in place. Run again. If it fails on "
        "another disk too, please report it."
    )
