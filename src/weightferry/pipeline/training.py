"""Decides whether a conversion keeps the optimizer state, and adds it to the output."""

from collections.abc import Callable
from dataclasses import replace

from weightferry import formats
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import DamagedError, RefusedError, UsageError, some
from weightferry.findings import OPTIMIZER_STATE, Findings
from weightferry.pipeline.input import Input
from weightferry.pipeline.target import Target
from weightferry.pipeline.written import Written
from weightferry.side_files import sidecar
from weightferry.state_dict import WITHOUT_TRAINING, cannot_keep_training
from weightferry.tensors import DType


def with_training_state(
    found: Input, target: Target, write: Callable[[Input, Target, Findings], Written]
) -> Written:
    """What `write` gives, with the source's optimizer state if the output is to keep it."""
    findings = found.findings
    if not _is_kept(found, target):
        return write(found, target, findings)
    if target.scheme:
        raise cannot_keep_training(
            "The optimizer state would not fit the output, whose weights are quantised."
        )
    from weightferry.pipeline.slots import for_output

    trained = _with_trained_padding(found, target)
    written = write(trained, target, findings)
    findings.stop_if_refused()
    of_weights = len(findings.checks)
    try:
        training = for_output(trained, written.model, target.format.dialect, findings)
    except (DamagedError, RefusedError) as error:
        raise cannot_keep_training(error) from None
    of_state = findings.checks[of_weights:]
    findings.checks[of_weights:] = (check.advising(WITHOUT_TRAINING) for check in of_state)
    findings.withdraw(OPTIMIZER_STATE.about)
    if original := written.original:  # weightferry.json records the size without the padding
        size = found.model.architecture.vocab_size
        original = replace(original, architecture=original.architecture.replace(vocab_size=size))
    state, model = replace(written.state, training=training), written.model
    if (with_masters := target.format.with_masters(state)) is state:
        return Written(state, model, original)
    if target.dtype and target.dtype is not DType.float32:
        findings.warn(
            f"{target.name} keeps no separate float32 master weights, so the run goes on from "
            f"weights that are rounded to {target.dtype}."
        )
        return Written(state, model, original)
    if model:  # so that --verify expects the masters
        stored = target.format.dialect.read(
            with_masters, ReadOptions(), Findings.for_reading_back()
        )
        model = replace(model, weights=stored.weights)
    return Written(with_masters, model, original)


def _is_kept(found: Input, target: Target) -> bool:
    wanted, dialect = target.training_state, found.source.dialect.name
    if wanted:
        found.require_training()
    elif found.source.state.saved_training is None:
        return False
    can_keep = target.format.takes_state_of(dialect)
    if wanted and not can_keep:
        holders = (entry.name for entry in formats.ENTRIES if entry.load().takes_state_of(dialect))
        raise UsageError(
            f"{target.name} has no place for this optimizer state, but {some(holders, 9)} have. "
            "Choose one of those, or leave out --training-state."
        )
    if wanted or (wanted is None and dialect in (target.format.resumes or ())):
        return True
    found.findings.add(OPTIMIZER_STATE)
    flags = "--training-state" if can_keep else "--to megatron --training-state"
    tell = found.findings.warn if wanted is None else found.findings.note
    tell(
        "The optimizer state stays behind, so training on the output would start again from "
        f"step 0. To keep it, pass {flags}."
    )
    return False


def _with_trained_padding(found: Input, target: Target) -> Input:
    """Padding rows take part in the softmax, so a run that goes on needs those that it trained."""
    if not (found.as_read and target.format.dialect.pads_vocabulary):
        return found
    model, stored = found.model, found.as_read
    rows = stored.architecture.vocab_size
    if stored.run.padding and found.source.folder and sidecar.read(found.source.folder):
        # We wrote the source, and added the rows beyond these for other layouts.
        rows = min(rows, max(stored.run.padding.at_least, model.architecture.vocab_size))
    if found.request.vocab_size is not None:
        if found.request.vocab_size < rows:
            found.findings.warn(
                f"Cut the vocabulary from {rows:,} rows to {found.request.vocab_size:,}, in the "
                "optimizer state too. The other rows took part in the softmax, so the loss will "
                "differ from the run's."
            )
        return found
    found.findings.withdraw("vocab_size")  # it is not cut
    padded = {w: t.narrow(0, 0, rows) for w, t in stored.weights_used_as("vocabulary").items()}
    weights = {weight: padded.get(weight, tensor) for weight, tensor in model.weights.items()}
    architecture = model.architecture.replace(vocab_size=rows)
    return found.with_model(replace(model, architecture=architecture, weights=weights))
