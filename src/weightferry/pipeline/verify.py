"""`convert --verify`: reads the output back, before it is put in place."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from weightferry import codecs
from weightferry.containers import trees
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import StorageError, WeightferryError, some
from weightferry.findings import Findings
from weightferry.formats.interface import Format, Source
from weightferry.model import Model
from weightferry.model.compare import real_differences
from weightferry.model.edits import with_architecture
from weightferry.pipeline.input import Input, Request
from weightferry.pipeline.slots import for_output
from weightferry.pipeline.write import Planned
from weightferry.pipeline.written import Written
from weightferry.plan import Plan
from weightferry.proof.passes import MEMORY, Pass
from weightferry.proof.values import Tolerance, gaps, paired
from weightferry.storage import Location
from weightferry.tensors import Stored, Tensor
from weightferry.units import parse_size

Name = TypeVar("Name")


def verify(
    planned: Planned,
    writer: Format,
    output: Location,
    *,
    sources: Iterable[Location] = (),
    threads: int | None = None,
    max_memory: int | str | None = None,
) -> None:
    """The output is compared with what was laid out, so every value must be equal."""
    memory = min(MEMORY, parse_size(max_memory or MEMORY, "--max-memory"))
    reading = Pass(sources, threads, memory)
    try:
        wrong = list(_wrong_files(planned.plan, output, reading))
        wrong = wrong or list(_wrong_contents(planned.written, writer, output, reading))
        reading.finish()
    except WeightferryError as error:
        raise _failed(f"cannot be read back ({error})") from error
    if wrong:
        raise _failed(f"differs from the source in {some(wrong)}")


def _wrong_files(plan: Plan, output: Location, reading: Pass) -> Iterator[object]:
    """Checks the files that hold no weights, such as configs, indexes and the tokenizer."""
    for file in (file for file in plan.files if [e.size for e in file.extents] == [file.size]):
        content, written = file.extents[0].content, output / file.name
        if isinstance(content, bytes):
            if written.read(0, file.size) != content:
                yield file.name
        else:
            yield from _unequal(
                {file.name: content}, {file.name: Stored.bytes_of(written)}, reading
            )


def _wrong_contents(
    written: Written, writer: Format, output: Location, reading: Pass
) -> Iterator[object]:
    options, findings = ReadOptions(), Findings.for_reading_back()
    source = writer.read_adapter(output, options, findings) or writer.read(
        output, options, findings
    )
    if (model := written.model) is None:
        yield from _unequal(written.state.tensors, source.state.tensors, reading)
        yield from _wrong_training(written, writer, source, None, reading)
        return
    state, quantisation = codecs.decode(source.state, options.corrections, findings)
    found = source.dialect.read(state, options, findings)
    findings.stop_if_refused()
    reading.enforce(findings.checks)
    yield from _wrong_training(written, writer, source, found, reading)
    # A dialect may put the rows of RoPE in their usual order as it reads.
    ours = model.architecture
    found = with_architecture(
        found, found.architecture.replace(rope_interleaved=ours.rope_interleaved), findings
    )
    yield from real_differences(ours, found.architecture)
    if quantisation:  # comparing codes and scales spares working out their values
        yield from _unequal(written.state.tensors, source.state.tensors, reading)
    else:
        yield from _unequal(model.weights, found.weights, reading)


def _wrong_training(
    written: Written, writer: Format, source: Source, model: Model | None, reading: Pass
) -> Iterator[object]:
    """Takes the output's optimizer state through the same stages as the source's went."""
    if (ours := written.state.training) is None:
        return
    findings = Findings.for_reading_back()
    output = Input(source=source, request=Request(), findings=findings, locations=[], as_read=model)
    theirs = for_output(output, written.model, writer.dialect, findings)
    if ours.settings.step != theirs.settings.step:
        yield "the optimizer's step"
    # Masters that a format stores as its weights are compared as weights.
    has_masters = writer.with_masters(written.state) is written.state
    for slot in (slot for slot in ours.slots if has_masters or slot != "master"):
        names = _unequal(ours.slots[slot], theirs.slots[slot], reading)
        yield from (f"{slot} of {name}" for name in names)
    if not ours.slots:
        copied = _tensors_in(theirs.settings.native)
        yield from _unequal(_tensors_in(ours.settings.native), copied, reading)


def _tensors_in(tree: object) -> dict[str, Tensor]:
    return {path: leaf for path, leaf in trees.leaves(tree) if isinstance(leaf, Tensor)}


def _unequal(
    ours: Mapping[Name, Tensor], theirs: Mapping[Name, Tensor], reading: Pass
) -> Iterator[Name]:
    pairs = paired(ours, theirs)
    yield from (name for name in {**ours, **theirs} if name not in pairs)
    yield from gaps(pairs, Tolerance(), reading)


def _failed(problem: str) -> StorageError:
    return StorageError(
        f"--verify: the output {problem}, so it was not put in place. Run again. If it fails on "
        "another disk too, please report it."
    )
