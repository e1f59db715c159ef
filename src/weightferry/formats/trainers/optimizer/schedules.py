"""What can be known of a learning-rate schedule when the run's arguments were not saved."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from weightferry.model.training import Schedule

_Curve = Callable[[float], float]
# For each style: the share of the fall that is left after a share of its steps, and the inverse.
_FALLS: dict[str, tuple[_Curve, _Curve]] = {
    "linear": (lambda done: 1 - done, lambda left: 1 - left),
    "cosine": (
        lambda done: (1 + math.cos(math.pi * done)) / 2,
        lambda left: math.acos(2 * left - 1) / math.pi,
    ),
}
_STYLES = "constant", *_FALLS


def in_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Fields of `TrainingSettings`, from the state dict of a scheduler.

    Most trainers use torch's LambdaLR, which saves its peak and its step but not its function.
    """
    peak = state.get("max_lr") or next(iter(state.get("base_lrs") or ()), None)
    step, schedule = state.get("num_steps") or state.get("last_epoch"), None
    if peak and "T_max" in state:  # torch's CosineAnnealingLR
        min_lr, end = float(state["eta_min"]), int(state["T_max"])
        schedule = Schedule(style="cosine", peak_lr=float(peak), min_lr=min_lr, decay_steps=end)
    elif peak and state.get("lr_decay_style") in _STYLES:  # NeMo Automodel's, which counts steps
        schedule = Schedule(
            style=state["lr_decay_style"],
            peak_lr=float(peak),
            min_lr=float(state["min_lr"]),
            warmup_steps=int(state["lr_warmup_steps"]),
            decay_steps=int(state["lr_decay_steps"]),
        )
    fields = {
        "peak_lr": peak and float(peak),
        "iteration": step and int(step),
        "schedule": schedule,
    }
    return {name: value for name, value in fields.items() if value}


def gives(schedule: Schedule, step: int, rate: float) -> bool:
    """Whether the schedule has this rate after `step` steps. One of another style may have any."""
    warmup, min_lr, expected = schedule.warmup_steps, schedule.min_lr, schedule.peak_lr
    if schedule.style not in _STYLES:
        return True
    if step < warmup:
        expected *= step / warmup
    elif schedule.style in _FALLS and schedule.decay_steps:
        done = min(1, (step - warmup) / max(1, schedule.decay_steps - warmup))
        expected = min_lr + (expected - min_lr) * _FALLS[schedule.style][0](done)
    return math.isclose(rate, expected, rel_tol=1e-6, abs_tol=1e-9 * schedule.peak_lr)


def fitted(
    peak: float, end: int, step: int, rate: float, log: Mapping[int, float]
) -> Schedule | None:
    """The schedule that falls to zero at `end`, and has `rate` now and the rates in Trainer's log.

    The present rate leaves each style one length of warm-up. To count as known, the schedule must
    also give every logged rate, and one of those must lie on its fall.
    """
    if not (0 < rate < peak and step < end):
        return None
    found = []
    for style, (_, done_at) in _FALLS.items():
        warmup = round(end - (end - step) / (1 - done_at(rate / peak)))
        schedule = Schedule(style=style, peak_lr=peak, warmup_steps=warmup, decay_steps=end)
        if warmup < 0 or not gives(schedule, step, rate):
            continue
        for lag in (0, 1):  # some releases log the rate of the step, and others that of the next
            rates = {at - lag: logged for at, logged in log.items()}
            is_logged = any(warmup < at < step for at in rates)
            if is_logged and all(gives(schedule, *each) for each in rates.items()):
                found.append(schedule)
    return found[0] if len(set(found)) == 1 else None
