"""The call with which Trainer resumes a run that we wrote."""

from typing import Any

from weightferry.errors import some
from weightferry.findings import Findings
from weightferry.formats.trainers.optimizer import progress, writer
from weightferry.model.training import Schedule, TrainingSettings, not_carried
from weightferry.state_dict import StateDict
from weightferry.tensors import DType
from weightferry.tensors.dtypes import FLOATS

FSDP = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
# For a decay that ends above zero: Trainer's scheduler, and its argument for the last rate.
_WITH_FLOOR = {"linear": ("polynomial", "lr_end"), "cosine": ("cosine_with_min_lr", "min_lr")}


def call(
    model: str, state: StateDict, destination: str, more: dict[str, Any], findings: Findings
) -> str:
    """`model` is the call that builds the model, and `more` has further TrainingArguments."""
    assert state.training
    settings = state.training.settings
    values = {
        **_schedule(settings, findings),
        "adam_beta1": settings.betas[0],
        "adam_beta2": settings.betas[1],
        "adam_epsilon": settings.eps,
        "weight_decay": settings.weight_decay,
        "max_grad_norm": settings.clip_grad,
        **more,
    }
    arguments = [f"{name}={value!r}" for name, value in values.items() if value is not None]
    if settings.batch_size:
        arguments.append(f"per_device_train_batch_size={settings.batch_size} // ranks")
    _report_differences(state, findings)
    return (
        f"transformers.Trainer({model}, transformers.TrainingArguments({', '.join(arguments)}), "
        f"train_dataset=data).train(resume_from_checkpoint={destination!r})"
    )


def _schedule(settings: TrainingSettings, findings: Findings) -> dict[str, Any]:
    schedule = settings.schedule
    recorded = settings.native.get(progress.NATIVE, {}).get("scheduler")
    kind = recorded or (_kind(schedule) if schedule else None)
    if not schedule or not kind:
        why = f"Trainer lacks the schedule {schedule.style!r}" if schedule else "none is recorded"
        rate = writer.peak_lr(settings)
        findings.warn(
            f"The learning-rate schedule could not be carried over, as {why}. Set "
            "lr_scheduler_type, warmup_steps and max_steps as the run had them. Without them, "
            f"the learning rate stays at its peak of {rate:g}."
        )
        return {"learning_rate": rate, "lr_scheduler_type": "constant"} | _length(settings)
    if schedule.decay_steps and settings.total_steps not in (None, schedule.decay_steps):
        findings.warn(
            f"The run was to take {settings.total_steps:,} steps, but its learning rate decays "
            f"over {schedule.decay_steps:,}. Trainer has only max_steps for both, so it will stop "
            f"at step {schedule.decay_steps:,}."
        )
    given = {name: value for name, value in kind.items() if value}
    rise = {"learning_rate": schedule.peak_lr, "warmup_steps": schedule.warmup_steps}
    return rise | given | _length(settings)


def _length(settings: TrainingSettings) -> dict[str, Any]:
    schedule = settings.schedule
    decay = schedule.decay_steps if schedule and schedule.style != "constant" else None
    return {"max_steps": decay or settings.total_steps}


def _kind(schedule: Schedule) -> dict[str, Any] | None:
    """The arguments that choose the schedule's kind, or None if Trainer has no such kind."""
    if schedule.style == "constant":
        return {"lr_scheduler_type": "constant_with_warmup"}
    if schedule.style not in _WITH_FLOOR:
        return None
    if not schedule.min_lr:
        return {"lr_scheduler_type": schedule.style}
    if schedule.min_lr >= schedule.peak_lr:
        return {"lr_scheduler_type": "constant_with_warmup"}
    kind, key = _WITH_FLOOR[schedule.style]
    return {"lr_scheduler_type": kind, "lr_scheduler_kwargs": {key: schedule.min_lr}}


def _report_differences(state: StateDict, findings: Findings) -> None:
    """Say where the resumed run will not go on as the source's would have."""
    assert state.training
    settings = state.training.settings
    findings.note(
        f"Trainer resumes at step {settings.iteration:,}, and skips that many batches of `data`."
    )
    findings.warn("The order of the data and the random state are not carried over.")
    if all(t.dtype is DType.float32 for t in state.tensors.values() if t.dtype in FLOATS):
        findings.note(
            "Trainer keeps no separate float32 master weights, so the output's weights are the "
            "run's master weights."
        )
    if progress.NATIVE not in settings.native:
        intervals = ", ".join(f"{name} {steps}" for name, steps in writer.INTERVALS.items())
        findings.warn(
            f"Trainer takes its intervals ({intervals}) from the output's {progress.STATE} and "
            "not from its arguments, so change them there."
        )
    needed = {"batch size": settings.batch_size, "gradient clipping": settings.clip_grad}
    if lost := [name for name, value in needed.items() if value is None]:
        findings.warn(
            f"The source does not record its {' or '.join(lost)}. Add the run's values to the "
            "call below."
        )
    if settings.other_settings:
        findings.warn(not_carried(settings.other_settings))
    if names := writer.frozen(state):
        findings.warn(f"These were not trained, so freeze them before you resume: {some(names)}.")
