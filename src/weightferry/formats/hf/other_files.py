"""Sorts the files of a Hugging Face folder that are no part of the model, for the report."""

import re

from weightferry.errors import some
from weightferry.findings import OPTIMIZER_STATE, Findings

_NOT_NEEDED = re.compile(r"README\.md|rng_state.*\.pth|training_args\.bin|latest|zero_to_fp32\.py")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler)\.(pt|bin)|trainer_state\.json|optimizer_0|global_step\d+"
)


def report(names: list[str], findings: Findings) -> None:
    if not_needed := list(filter(_NOT_NEEDED.fullmatch, names)):
        findings.skip(some(not_needed))
    if state := list(filter(_TRAINING_STATE.fullmatch, names)):
        findings.leave_behind(f"the trainer's state: {some(state)}", about=OPTIMIZER_STATE.about)
    if others := sorted({*names} - {*not_needed, *state}):
        findings.leave_behind(f"other files: {some(others)}")
