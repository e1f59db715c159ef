"""The step, hyperparameters and schedule of a run, from its parameter groups and its `args`."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from weightferry.containers.torch_file import TorchFile
from weightferry.dialects.megatron.launch import run_arguments
from weightferry.errors import RefusedError, show, some
from weightferry.formats import scalars
from weightferry.formats.megatron.optimizer.run import Recorded, has_growing_batches, plain
from weightferry.mapping.settings import Values
from weightferry.model.training import Schedule, TrainingSettings

_NEMO_NAMES = {"pre_wd_mult": "wd_mult", "pre_lr_mult": "lr_mult"}
# The arguments that fields of `TrainingSettings` stand for.
_IN_FIELDS = re.compile(
    r"lr|min_lr|lr_.*|adam_.*|(start_|end_)?weight_decay|clip_grad|global_batch_size|train_.*"
)
_OTHER_UPDATES = {"amsgrad": True, "maximize": True, "bias_correction": False}


def chained(saved: Any) -> Iterator[Values]:
    """The state of each optimizer. Megatron has one for experts, and NeMo wraps all in a list."""
    if isinstance(saved, dict) and not all(isinstance(key, int) for key in saved):
        yield saved
    elif saved:
        for inner in saved.values() if isinstance(saved, dict) else saved:
            if isinstance(inner, list) or (inner and isinstance(inner, dict)):
                yield from chained(inner)


def groups_in(saved: Any, file: TorchFile) -> list[Values]:
    """Each gets the `step`, which fused Adam keeps in the group and torch's with the moments."""
    groups = []
    for optimizer in chained(saved):
        adam = optimizer.get("optimizer", optimizer)
        state = adam.get("state") or {}
        steps = (each.get("step") for each in state.values() if isinstance(each, dict))
        step = state.get("common_step", next(steps, None))
        for group in adam.get("param_groups", ()):
            values = {_NEMO_NAMES.get(k, k): v for k, v in plain(group).items() if k != "params"}
            groups.append(values | {"step": scalars.count(file, group.get("step", step))})
    return groups


def settings(groups: list[Values], run: Recorded, where: object) -> TrainingSettings:
    args = run.args
    _require_adamw(groups, args, where)

    def only(key: str, among: list[Values]) -> Any:
        values = [group[key] for group in among]
        if others := [value for value in values if value != values[0]]:
            raise RefusedError(
                f"{where}: the optimizer's parameter groups differ in {key} ({show(values[0])} and "
                f"{show(others[0])}), and weightferry can carry only one value of it."
            )
        return values[0]

    # A group that is empty on the rank that saved it has not counted.
    if not (counting := [group for group in groups if group.get("step") is not None]):
        raise RefusedError(f"{where}: the optimizer's state lacks the number of Adam's steps.")
    step = only("step", [group for group in counting if group["step"]] or counting)
    decaying = [group for group in groups if group["weight_decay"]]
    embeddings = [group for group in groups if _has_decoupled_lr(group, args)]
    values = {
        "step": step,
        "iteration": run.iteration if isinstance(run.iteration, int) else step,
        **{key: only(key, groups) for key in ("betas", "eps")},
        "lr": only("lr", [group for group in groups if group not in embeddings] or groups),
        "embedding_lr": only("lr", embeddings) if embeddings else None,
        "weight_decay": only("weight_decay", decaying) if decaying else 0.0,
        "decays_vectors": len(decaying) == len(groups) if decaying else None,
        "clip_grad": args.get("clip_grad"),
        "batch_size": args.get("global_batch_size"),
        "consumed_samples": args.get("consumed_train_samples"),
        "total_steps": args.get("train_iters"),
        "schedule": _schedule(run),
        "other_settings": _other_settings(args) or None,
    }
    typed = msgspec.convert(values, TrainingSettings, strict=False)
    groups = [group | {"step": typed.step} for group in groups]
    native = {"args": args, "param_groups": groups, "opt_param_scheduler": run.scheduler}
    return msgspec.structs.replace(typed, native={"megatron": native})


def _has_decoupled_lr(group: Values, args: Values) -> bool:
    """Whether it is the group of the embedding and the head, in a run with --decoupled-lr."""
    rates = group.get("max_lr"), group.get("min_lr")
    if args.get("decoupled_lr") is None or rates == (args.get("lr"), args.get("min_lr")):
        return False
    return bool(rates[0] == args["decoupled_lr"])


def _other_settings(args: Values) -> Values:
    carried = run_arguments.carried(args)
    others = run_arguments.changed(
        {k: v for k, v in carried.items() if not _IN_FIELDS.fullmatch(k)}
    )
    for name in carried.keys() & {"hidden_dropout", "attention_dropout"}:
        others[name] = carried[name]  # Megatron's default is not that of other frameworks
    return {name: others[name] for name in sorted(others) if others[name]} | (
        run_arguments.not_carried(args)
    )


def _require_adamw(groups: list[Values], args: Values, where: object) -> None:
    kind = str(args.get("optimizer") or "adam")
    if kind.lower() != "adam" or not groups or not all("betas" in group for group in groups):
        named = f"is {show(kind)}" if kind.lower() != "adam" else "has no settings of Adam"
        raise RefusedError(
            f"{where}: the optimizer {named}, and weightferry can carry only the state of Adam."
        )
    changed = {k for group in groups for k, v in _OTHER_UPDATES.items() if group.get(k) is v}
    if any(group["weight_decay"] for group in groups):
        changed |= {
            "weight decay that is added to the gradient"
            for values in (args, *groups)
            if values.get("decoupled_weight_decay") is False
        }
    if changed:
        raise RefusedError(
            f"{where}: the optimizer differs from AdamW in {some(sorted(changed))}, which "
            "weightferry cannot carry."
        )


def _schedule(run: Recorded) -> Schedule | None:
    """Megatron's counts samples, so it has steps only where all batches are of one size."""
    saved, args = run.scheduler, run.args
    if "max_lr" not in saved:
        return None
    style, batch = saved["lr_decay_style"], args.get("global_batch_size")
    warmup, end = args.get("lr_warmup_iters") or 0, args.get("lr_decay_iters")
    if "lr_decay_steps" in saved:  # else it is NeMo's, which counts steps
        if batch:
            warmup, end = (round(saved[f"lr_{part}_steps"] / batch) for part in ("warmup", "decay"))
        if not batch or has_growing_batches(args):
            style += " by samples, in batches of no fixed size"
    if warmup and args.get("lr_warmup_init"):
        style += f" after a warm-up from {args['lr_warmup_init']}"
    values = {"style": style, "peak_lr": saved["max_lr"], "min_lr": saved["min_lr"] or 0.0}
    values |= {"warmup_steps": warmup, "decay_steps": end}
    return msgspec.convert(values, Schedule, strict=False)
