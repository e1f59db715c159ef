"""`convert --verify`: reads the output back, before it is put in place."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from weightferry import codecs
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import StorageError, WeightferryError, some
from weightferry.findings import Findings
from weightferry.formats.interface import Format
from weightferry.model import Model
from weightferry.model.compare import real_differences
from weightferry.model.edits import with_architecture
from weightferry.pipeline.write import Planned
from weightferry.pipeline.written import Written
from weightferry.plan import Plan
from weightferry.proof.passes import MEMORY, Pass
from weightferry.proof.values import Tolerance, gaps, paired
from weightferry.state_dict import StateDict, Training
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
    """Of the files that hold no weights: configs, indexes, side files and weightferry.json."""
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
    # If the source has code of its own, the user has accepted that, and the code travels.
    options, findings = ReadOptions(), Findings(accept=["auto_map"])
    source = writer.read_adapter(output, options, findings) or writer.read(
        output, options, findings
    )
    if training := written.state.training:
        yield from _wrong_slots(training, source.state, written.model, reading)
    if (model := written.model) is None:
        yield from _unequal(written.state.tensors, source.state.tensors, reading)
        return
    state, quantisation = codecs.decode(source.state, options.corrections, findings)
    found = source.dialect.read(state, options, findings)
    findings.stop_if_refused()
    reading.enforce(findings.checks)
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


def _wrong_slots(
    training: Training, stored: StateDict, model: Model | None, reading: Pass
) -> Iterator[object]:
    """The format gives them back under the names that they were written with."""
    assert stored.saved_training
    if stored.saved_training.settings().step != training.settings.step:
        yield "the optimizer's step"
    if not training.slots:
        copied = dict(_tensors_in(stored.saved_training.settings().native))
        yield from _unequal(dict(_tensors_in(training.settings.native)), copied, reading)
        return
    found = stored.saved_training.slots(model, Findings())
    for slot, state in found.items():
        names = training.slots[slot].keys() - training.untrained
        # A master that is the weight itself is not among them, and is compared as a weight.
        names &= state.tensors.keys() if slot == "master" else names
        both = training.slots[slot], state.tensors
        ours, theirs = ({name: each[name] for name in names if name in each} for each in both)
        yield from (f"{slot} of {name}" for name in _unequal(ours, theirs, reading))


def _tensors_in(node: object, path: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(node, Tensor):
        yield path[1:], node
    elif isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _tensors_in(child, f"{path}.{key}")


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
