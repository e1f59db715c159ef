"""Decides whether a conversion keeps the optimizer state, and adds it to the output."""

from collections.abc import Callable
from dataclasses import replace

from weightferry import formats
from weightferry.dialects.interface import ReadOptions
from weightferry.errors import DamagedError, RefusedError, UsageError, some
from weightferry.findings import Findings
from weightferry.pipeline.input import Input
from weightferry.pipeline.target import Target
from weightferry.pipeline.written import Written
from weightferry.state_dict import cannot_keep_training
from weightferry.tensors import DType

_STATE = "optimizer state"


def with_training_state(
    found: Input, target: Target, write: Callable[[Input, Target, Findings], Written]
) -> Written:
    """What `write` gives, with the source's optimizer state if the output is to keep it."""
    findings = found.findings
    if not _is_kept(found, target):
        return write(found, target, findings)
    from weightferry.pipeline.slots import for_output

    written = write(_with_trained_padding(found, target), target, findings)
    findings.stop_if_refused()
    try:
        training = for_output(found, written.model, target.format.dialect, findings)
    except (DamagedError, RefusedError) as error:
        raise cannot_keep_training(error) from None
    findings.left_behind[:] = [what for what in findings.left_behind if what != _STATE]
    if original := written.original:  # weightferry.json records the size without the padding
        size = found.model.architecture.vocab_size
        original = replace(original, architecture=original.architecture.replace(vocab_size=size))
    state, model = replace(written.state, training=training), written.model
    if (with_masters := target.format.with_masters(state)) is state:
        return Written(state, model, original)
    if target.dtype and target.dtype is not DType.float32:
        findings.note(
            f"In {target.name} the weights are the masters, so the run goes on from their values "
            f"in {target.dtype}."
        )
        return Written(state, model, original)
    if model:  # so that --verify expects the masters
        stored = target.format.dialect.read(
            with_masters, ReadOptions(), Findings(accept=["auto_map"])
        )
        model = replace(model, weights=stored.weights)
    return Written(with_masters, model, original)


def _is_kept(found: Input, target: Target) -> bool:
    wanted, resumes = target.training_state, target.format.resumes
    if wanted:
        found.require_training()
    elif found.source.state.saved_training is None:
        return False
    if wanted and resumes is None:
        holders = (entry.name for entry in formats.ENTRIES if entry.load().resumes is not None)
        raise UsageError(
            f"{target.name} has no place for optimizer state, but {some(holders, 9)} have. "
            "Choose one of those, or leave out --training-state."
        )
    if wanted or (wanted is None and found.source.dialect.name in (resumes or ())):
        return True
    found.findings.leave_behind(_STATE)
    if wanted is None:
        flags = "--training-state" if resumes is not None else "--to megatron --training-state"
        found.findings.note(
            "The optimizer state stays behind, so training on the output would start again from "
            f"step 0. To keep it, pass {flags}."
        )
    return False


def _with_trained_padding(found: Input, target: Target) -> Input:
    """Padding rows take part in the softmax, so a run that goes on needs those that it trained."""
    if not (found.as_read and target.format.dialect.pads_vocabulary):
        return found
    model, stored = found.model, found.as_read
    found.findings.notes[:] = found.findings.notes_not_about(["vocab_size"])  # it is not cut
    rows = stored.architecture.vocab_size
    padded = stored.weights_used_as("vocabulary")
    weights = {weight: padded.get(weight, tensor) for weight, tensor in model.weights.items()}
    architecture = model.architecture.replace(vocab_size=rows)
    return found.with_model(replace(model, architecture=architecture, weights=weights))
