"""`--dtype float32` takes the masters in an optimizer's state as the weights."""

from collections.abc import Iterable
from dataclasses import replace

from weightferry.dialects.interface import ReadOptions
from weightferry.errors import DamagedError, RefusedError
from weightferry.findings import OPTIMIZER_STATE, Findings
from weightferry.plan import Check
from weightferry.state_dict import StateDict
from weightferry.tensors import Tensor
from weightferry.tensors.arithmetic import cast

NOT_TAKEN = "Took the weights that the model ran with."


def check_of(master: Tensor, weight: Tensor, name: str, where: object) -> Check:
    """The only proof that a master is that of this weight."""
    return Check(
        cast(master, weight.dtype),
        weight,
        f"{where}: the optimizer's master of {name} does not round to that weight, so the state "
        "belongs to other weights, or is laid out in a way that weightferry does not know.",
    )


def report_taken(checks: Iterable[Check], findings: Findings) -> None:
    way_out = "For the weights that the model ran with, leave out --dtype."
    findings.checks += (check.advising(way_out) for check in checks)
    findings.note(
        "Took the optimizer's float32 master weights, not the model's rounded copies of them."
    )


def report_absent(findings: Findings, *, wanted: bool) -> None:
    """For a step of DeepSpeed that has only the weights that the model ran with."""
    if wanted:
        findings.warn(f"{NOT_TAKEN} The step has no master weights that can be read.")
    else:
        findings.note(NOT_TAKEN)


def if_wanted(state: StateDict, options: ReadOptions, findings: Findings) -> StateDict:
    """Call this once the reader has listed what it leaves behind."""
    if not options.wants_masters:
        return state
    if state.saved_training is None:
        if findings.about(OPTIMIZER_STATE.about):
            findings.warn(
                f"{NOT_TAKEN} weightferry cannot read the float32 master weights in this kind of "
                "optimizer state."
            )
        return state
    of_masters = Findings()
    try:
        masters = state.saved_training.slots(None, of_masters).get("master")
    except (DamagedError, RefusedError) as error:  # the weights are whole without that state
        findings.warn(f"{NOT_TAKEN} Their float32 master weights could not be read. {error}")
        return state
    if masters is None or not (masters.tensors or masters.shards):  # the weights are their own
        return state
    report_taken(of_masters.checks, findings)
    return replace(
        state, tensors=state.tensors | masters.tensors, shards=state.shards | masters.shards
    )
