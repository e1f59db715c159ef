"""What Trainer records of a run beside the optimizer: its step, its batch and its schedule."""

import math
from typing import Any

from msgspec import structs

from weightferry.containers.documents import Document, parsing, read_json
from weightferry.containers.torch_file import TorchFile
from weightferry.containers.unpickling import Record
from weightferry.formats import runs
from weightferry.formats.trainers.optimizer import schedules
from weightferry.model.training import Schedule, TrainingSettings
from weightferry.storage import Location

STATE, ARGUMENTS, SCHEDULER = "trainer_state.json", "training_args.bin", "scheduler.pt"
NATIVE = "hf"  # the key in `TrainingSettings.native`
# Further arguments that change how training goes on, with their defaults.
_OTHER_ARGUMENTS = {
    "seed": 42,
    "data_seed": None,
    "label_smoothing_factor": 0.0,
    "neftune_noise_alpha": None,
    "optim_args": None,
}


def read(folder: Location) -> dict[str, Any]:
    """Fields of `TrainingSettings`. `folder` is a step of Trainer, or the weights' folder in it."""
    is_in_step = folder.name.startswith("pytorch_model_fsdp") or runs.is_step(folder.parent)
    step = folder.parent if is_in_step and not (folder / STATE).is_file() else folder
    if not (step / STATE).is_file():
        return {}
    state = read_json(step / STATE)
    with parsing(step / STATE, "state of Trainer"):
        total = int(state.get("max_steps") or 0) or None
        fields = {"iteration": int(state["global_step"]), "total_steps": total}
    native: Document = {"state": state}
    if (step / ARGUMENTS).is_file():
        with parsing(step / ARGUMENTS, "TrainingArguments"):
            arguments = TorchFile.open(step / ARGUMENTS).content.state
            schedule, native["scheduler"] = _schedule(arguments, total)
            batch = _batch_size(arguments, state)
            return fields | {
                "schedule": schedule,
                "clip_grad": float(arguments.get("max_grad_norm") or 0),
                "batch_size": batch,
                "consumed_samples": batch and batch * int(state["global_step"]),
                "other_settings": _other_settings(arguments) or None,
                "native": {NATIVE: native},
            }
    if (step / SCHEDULER).is_file():
        with parsing(step / SCHEDULER, "state of a scheduler"):
            fields = schedules.in_state(TorchFile.open(step / SCHEDULER).content) | fields
    return fields | {"native": {NATIVE: native}}


def with_checked_schedule(settings: TrainingSettings) -> TrainingSettings:
    """A schedule must give the present rate, since a script may have replaced Trainer's own.

    Where none is recorded, the rates in Trainer's log may show it.
    """
    schedule, steps = settings.schedule, {settings.step, settings.iteration}
    if schedule and not any(schedules.gives(schedule, step, settings.lr) for step in steps):
        schedule = None
    state = settings.native.get(NATIVE, {}).get("state")
    if not schedule and state and settings.peak_lr and settings.total_steps:
        entries = (entry for entry in state.get("log_history") or () if "learning_rate" in entry)
        log = {int(entry["step"]): float(entry["learning_rate"]) for entry in entries}
        peak, end = settings.peak_lr, settings.total_steps
        schedule = schedules.fitted(peak, end, settings.iteration, settings.lr, log)
    if schedule != settings.schedule and state:  # the arguments chose another kind
        settings = structs.replace(settings, native={NATIVE: {"state": state}})
    peak_lr = None if schedule else settings.peak_lr
    return structs.replace(settings, schedule=schedule, peak_lr=peak_lr)


def _other_settings(arguments: Document) -> Document:
    given = {name: arguments.get(name, usual) for name, usual in _OTHER_ARGUMENTS.items()}
    plain = {name: v for name, v in given.items() if isinstance(v, int | float | str)}
    return {name: value for name, value in plain.items() if value != _OTHER_ARGUMENTS[name]}


def _batch_size(arguments: Document, state: Document) -> int | None:
    ranks = getattr(arguments.get("distributed_state"), "state", None) or {}
    if "num_processes" not in ranks or arguments.get("parallelism_config"):
        return None  # some of the ranks may share their samples
    accumulated = int(arguments["gradient_accumulation_steps"])
    return int(state["train_batch_size"]) * accumulated * int(ranks["num_processes"])


def _schedule(arguments: Document, total: int | None) -> tuple[Schedule, Document]:
    """The schedule, and the arguments that choose its kind."""
    kind = arguments["lr_scheduler_type"]
    kind = str(kind.arguments[0] if isinstance(kind, Record) else kind)
    given = arguments.get("lr_scheduler_kwargs")
    options = dict(given) if isinstance(given, dict) else {}
    peak = float(arguments["learning_rate"])
    warmup = float(arguments.get("warmup_steps") or arguments.get("warmup_ratio") or 0)
    warmup = math.ceil(warmup * (total or 0)) if warmup < 1 else warmup

    style, min_lr = kind + (" with options" if options else ""), 0.0
    if kind in ("constant", "constant_with_warmup"):
        style, total, warmup = "constant", None, 0 if kind == "constant" else warmup
    elif kind == "cosine_with_min_lr" and options.keys() <= {"min_lr", "min_lr_rate"}:
        style = "cosine"
        min_lr = float(options.get("min_lr") or peak * (options.get("min_lr_rate") or 0))
    elif kind == "polynomial" and options.get("power", 1) == 1:
        style, min_lr = "linear", float(options.get("lr_end", 1e-7))
    schedule = Schedule(
        style=style, peak_lr=peak, min_lr=min_lr, warmup_steps=int(warmup), decay_steps=total
    )
    plain = {str(k): v for k, v in options.items() if isinstance(v, int | float | str)}
    return schedule, {"lr_scheduler_type": kind, "lr_scheduler_kwargs": plain}
