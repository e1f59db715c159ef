"""What Megatron needs, beside Adam's tensors, to go on with a run: flags, groups and schedule."""

import re
import shlex
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from weightferry.dialects.megatron import padding
from weightferry.dialects.megatron.dialect import Megatron
from weightferry.dialects.megatron.launch import bridge_run, run_arguments
from weightferry.dialects.megatron.launch.command_line import Paths, flag_of
from weightferry.dialects.megatron.parallel import Layout
from weightferry.errors import UsageError, show, some
from weightferry.findings import Findings
from weightferry.mapping.settings import Values
from weightferry.model import Model
from weightferry.model.training import Schedule, TrainingSettings, not_carried
from weightferry.state_dict import Training, cannot_keep_training
from weightferry.tensors import DType
from weightferry.units import round_up

SHARDING = "fully_reshardable"  # the one kind of optimizer state that loads at any layout

_STYLES = "constant", "linear", "cosine"  # those that all frameworks compute alike
_DROPOUTS = "hidden_dropout", "attention_dropout"
_DECAYS = "start_weight_decay", "end_weight_decay"
_IN_ITERATIONS = "train_iters", "lr_decay_iters", "lr_warmup_iters", "lr_wsd_decay_iters"
_IN_SAMPLES = "train_samples", "lr_decay_samples", "lr_warmup_samples", "lr_wsd_decay_samples"
# The keys of a Hugging Face config that act only in training.
_OF_HF_TRAINING = re.compile(r".*(dropout|pdrop|loss_coef|loss_alpha|jitter_noise)")


def _native(settings: TrainingSettings, part: str) -> Any:
    return settings.native.get("megatron", {}).get(part)


def _schedule(settings: TrainingSettings) -> Schedule:
    least = _native(settings, "min_lr") or 0.0
    # In a warm-up the rate can be below its minimum, which Megatron rejects as a peak.
    steady = Schedule(style="constant", peak_lr=max(settings.lr, least), min_lr=least)
    return settings.schedule or steady


def with_min_lr(training: Training | None, min_lr: float) -> Training:
    """Megatron finds its parameter groups by their minimum rate, so the checkpoint must have it."""
    if training is None:
        problem = "the output has no optimizer state"
    elif (settings := training.settings).schedule or _native(settings, "args"):
        problem = "the source records its own schedule"
    elif not (peak := settings.peak_lr or settings.lr) >= min_lr >= 0:
        problem = f"{min_lr:g} is not between 0 and the run's peak rate, {peak:g}"
    else:
        native = settings.native | {"megatron": {"min_lr": min_lr}}
        return training._replace(settings=structs.replace(settings, native=native))
    raise UsageError(f"The minimum learning rate cannot be set: {problem}. Leave out --min-lr.")


def arguments(settings: TrainingSettings) -> Values:
    """Megatron compares the schedule in these with the checkpoint's, and stops if they differ."""
    args = _native(settings, "args") or {}
    if not args and _schedule(settings).style not in _STYLES:
        raise cannot_keep_training(
            f"The run's learning rate follows the schedule {show(_schedule(settings).style)}, "
            "which Megatron does not have."
        )
    values = _common_arguments(settings) | run_arguments.carried(args)
    if args.get("train_iters") or args.get("train_samples"):
        # A run that counts samples has worked out its iterations too, and may be given only one.
        unit = _IN_SAMPLES if args.get("train_samples") else _IN_ITERATIONS
        for name in (*_IN_ITERATIONS, *_IN_SAMPLES):
            values[name] = (name in unit and args.get(name)) or None
    if values.get("weight_decay_incr_style", "constant") == "constant":
        # Bridge's scheduler has a decay of its own, which overrides the optimizer's.
        values["weight_decay"] = values.get("start_weight_decay", values["weight_decay"])
        values |= dict.fromkeys(_DECAYS)
    for name, value in values.items():
        if not all(map(_is_plain, value if isinstance(value, list) else [value])):
            raise cannot_keep_training(
                f"The run records {name} = {show(value)}, which is no value of that flag."
            )
    return values | {"use_distributed_optimizer": True, "no_load_rng": True}


def _common_arguments(settings: TrainingSettings) -> Values:
    """Those that a run of any framework has."""
    schedule, (beta1, beta2) = _schedule(settings), settings.betas
    return {
        "global_batch_size": settings.batch_size,
        "lr": schedule.peak_lr,
        "min_lr": schedule.min_lr,
        "lr_decay_style": schedule.style,
        "adam_beta1": beta1,
        "adam_beta2": beta2,
        "adam_eps": settings.eps,
        "weight_decay": settings.weight_decay,
        "clip_grad": settings.clip_grad,
        "train_iters": settings.total_steps or schedule.decay_steps,
        "lr_decay_iters": schedule.decay_steps,
        "lr_warmup_iters": schedule.warmup_steps or None,
    }


def _unknown(settings: TrainingSettings, values: Values) -> list[str]:
    """The arguments that the source does not record, and that the user must bring."""
    names = [name for name in ("global_batch_size", "clip_grad") if values[name] is None]
    if not (values["train_iters"] or values.get("train_samples")):
        names.append("train_iters")
    if not (settings.schedule or _native(settings, "args")):
        names += "lr_decay_style", "lr_warmup_iters"
    return names


def _overrides(settings: TrainingSettings, values: Values) -> Values:
    """With these, Megatron works out its place in the schedule from what the user brings."""
    unknown = set(_unknown(settings, values)) - {"clip_grad"}
    return {
        "override_opt_param_scheduler": bool(unknown),
        "override_ckpt_iteration": None if _counts_samples(settings) else settings.iteration,
    }


def _counts_samples(settings: TrainingSettings) -> bool:
    return bool(settings.consumed_samples or settings.batch_size)


def _is_plain(value: object) -> bool:
    """A text from the checkpoint must not become a flag of the printed command."""
    is_word = isinstance(value, str) and re.fullmatch(r"\w[\w.:, -]*", value)
    return value is None or isinstance(value, int | float) or bool(is_word)


def saved_arguments(settings: TrainingSettings) -> Values:
    progress = {"consumed_train_samples": _samples(settings), "consumed_valid_samples": 0}
    args = _native(settings, "args") or {}
    kept = *progress, "skipped_train_samples", "micro_batch_size"
    progress |= {name: args[name] for name in kept if isinstance(args.get(name), int)}
    return arguments(settings) | progress | {"no_save_optim": False, "no_save_rng": True}


def _samples(settings: TrainingSettings) -> int:
    return settings.consumed_samples or settings.iteration * (settings.batch_size or 1)


def common_state(settings: TrainingSettings, *, experts_apart: bool) -> dict[str, Any]:
    """With expert parallelism, the experts have an optimizer of their own."""

    def optimizer(*, of_experts: bool) -> dict[str, Any]:
        groups = [group | {"is_expert_parallel": of_experts} for group in _groups(settings)]
        return {"optimizer": {"param_groups": groups}, "param_state_sharding_type": SHARDING}

    dense = optimizer(of_experts=False)
    return {
        "iteration": settings.iteration,
        "optimizer": {0: dense, 1: optimizer(of_experts=True)} if experts_apart else dense,
        "opt_param_scheduler": _native(settings, "opt_param_scheduler") or _scheduler(settings),
        "content_metadata": {
            "distrib_optim_sharding_type": SHARDING,
            "chained_optim_avoid_prefix": True,
        },
    }


def for_bridge(run_config: Values, settings: TrainingSettings) -> Values:
    values = saved_arguments(settings)
    return bridge_run.config(run_config["model"], values | _overrides(settings, values))


def _groups(settings: TrainingSettings) -> list[dict[str, Any]]:
    """Megatron finds its groups by their multipliers and rates, and ignores any others."""
    schedule = _schedule(settings)
    usual = {
        "lr_mult": 1.0,
        "is_decoupled_lr": False,
        "default_config": True,
        "max_lr": schedule.peak_lr,
        "min_lr": schedule.min_lr,
        "lr": settings.lr,
        "betas": settings.betas,
        "eps": settings.eps,
        "bias_correction": True,
    }
    groups = [usual | {"wd_mult": m, "weight_decay": m * settings.weight_decay} for m in (1.0, 0.0)]
    groups += [usual | group for group in _native(settings, "param_groups") or ()]
    if settings.peak_lr and not settings.schedule:  # for the schedule that the user brings
        groups += [group | {"max_lr": settings.peak_lr} for group in groups]
    if settings.embedding_lr is not None:
        # Some releases mark the group of --decoupled-lr, and others know it only by its rates.
        rates = usual["max_lr"], usual["min_lr"]
        own = [group for group in groups if (group["max_lr"], group["min_lr"]) != rates]
        marks = [{"is_decoupled_lr": mark, "default_config": False} for mark in (False, True)]
        groups += [group | mark for group in own for mark in marks]
    keys = "wd_mult", "lr_mult", "is_decoupled_lr", "is_dsa_indexer", "max_lr", "min_lr"
    distinct = {repr([group.get(key) or 0 for key in keys]): group for group in groups}
    return [
        {key: value for key, value in group.items() if key != "params"} | {"step": settings.step}
        for group in distinct.values()
    ]


def _scheduler(settings: TrainingSettings) -> dict[str, Any]:
    """Its steps are samples."""
    schedule, batch = _schedule(settings), settings.batch_size or 1
    return {
        "max_lr": schedule.peak_lr,
        "min_lr": schedule.min_lr,
        "lr_warmup_steps": schedule.warmup_steps * batch,
        "lr_decay_steps": (schedule.decay_steps or settings.total_steps or 1) * batch,
        "lr_decay_style": schedule.style,
        "num_steps": settings.step * batch,
    }


def has_experts_apart(layout: Layout) -> bool:
    return layout.ep > 1 or layout.etp != layout.tp


@dataclass(frozen=True, kw_only=True)
class _Resuming(Megatron):
    """Prints the run's own flags along with the model's."""

    of_the_run: Values

    def _arguments(self, model: Model) -> Values:
        return super()._arguments(model) | self.of_the_run


def how_to_resume(
    dialect: Megatron, model: Model, training: Training, paths: Paths, findings: Findings
) -> str:
    """Megatron-LM's command, or Megatron-Bridge's call for a model that only it can build."""
    settings, layout = training.settings, dialect.layout
    a = model.architecture
    values = arguments(settings)
    values |= _overrides(settings, values)
    # Other padding would give another softmax, so it changes only if the ranks need that.
    values["padded_vocab_size"] = round_up(padding.true_size(model), layout.tp)
    _report_what_changes(training, model.dtype, findings)
    if a.num_experts:
        apart = has_experts_apart(layout)
        findings.warn(
            "The optimizer state loads only if the new run divides its experts "
            f"{'differently from' if apart else 'exactly like'} its other layers. Expert "
            "parallelism divides them differently, and so does a tensor-parallel size of their "
            "own. For the other kind of run, convert again with its layout."
        )
    flags = _as_flags(settings, values)
    several = {name: flags.pop(name) for name, v in list(flags.items()) if isinstance(v, list)}
    command = _Resuming(layout=layout, of_the_run=flags).how_to_load(model, paths, findings)
    in_bridge = not command.startswith("pretrain_")
    _report_what_is_unknown(settings, values, findings, in_bridge=in_bridge)
    _report_what_is_not_carried(settings, model, values, findings, in_bridge=in_bridge)
    if in_bridge:
        step = ", and `forward_step` is that of your run" if a.num_labels else ""
        findings.note(f"In the call below, `data` is Megatron-Bridge's config of your data{step}.")
        return bridge_run.call(model, layout, values, paths)
    if bridge_run.has_unused_head(a, layout):
        raise cannot_keep_training(
            "With several pipeline stages, Megatron-LM cannot load the optimizer state of a model "
            "that has both prediction layers and a tied head. Choose a layout with one stage."
        )
    words = [w for name, v in several.items() for w in (flag_of(name), *v)]
    return f"{command} {shlex.join(map(str, words))}".strip()


def _as_flags(settings: TrainingSettings, values: Values) -> Values:
    """Defaults are left out, so that releases without those flags take the same command."""
    always = {*_common_arguments(settings), *_DROPOUTS, *run_arguments.changed(values)}
    flags = {name: values[name] for name in values if name in always}
    if values.get("step_batch_size_schedule"):
        del flags["global_batch_size"]  # Megatron takes only one of the two
    return {name: v for name, v in flags.items() if name not in run_arguments.ONLY_IN_BRIDGE}


def _report_what_is_unknown(
    settings: TrainingSettings, values: Values, findings: Findings, *, in_bridge: bool
) -> None:
    if not (names := _unknown(settings, values)):
        return
    spelt = bridge_run.place_of if in_bridge else flag_of
    listed = ", ".join(map(spelt, names))
    where = "Set them before `pretrain`" if in_bridge else "Add them at the end of the command"
    text = f"The source does not record {listed}. {where}, with the values that the run had."
    if "lr_decay_style" in names:
        text += f" Without a schedule, the learning rate stays at its present {settings.lr:g}."
        if settings.peak_lr not in (None, settings.lr):
            text += f" With one, also set {spelt('lr')} to the run's peak, {settings.peak_lr!r}."
    findings.warn(text)
    if "lr_decay_style" in names and _native(settings, "min_lr") is None:
        findings.warn(
            "If the run's learning rate decays to a minimum above zero, convert again with that "
            "rate as --min-lr, because Megatron cannot change it when it resumes."
        )


def _report_what_is_not_carried(
    settings: TrainingSettings, model: Model, values: Values, findings: Findings, *, in_bridge: bool
) -> None:
    if args := _native(settings, "args"):
        foreign = run_arguments.ONLY_IN_SCRIPTS if in_bridge else run_arguments.ONLY_IN_BRIDGE
        lost = run_arguments.changed({name: values[name] for name in values if name in foreign})
        lost |= run_arguments.not_carried(args)
    else:
        lost = {k: v for k, v in model.hf_config.items() if _OF_HF_TRAINING.fullmatch(k) and v}
        lost |= settings.other_settings or {}
    if lost:
        findings.warn(not_carried(lost))
    ramp = values.get("rampup_batch_size")
    if ramp and not (str(ramp[-1]).isdecimal() and int(ramp[-1]) <= _samples(settings)):
        findings.warn(
            "The run's batch is still growing, and Megatron 0.21 ignores its rampup_batch_size. "
            "There, give Megatron-LM the remaining sizes as its step_batch_size_schedule."
        )


def _report_what_changes(training: Training, dtype: DType, findings: Findings) -> None:
    settings = training.settings
    findings.note(f"Kept the optimizer state: the run goes on from step {settings.iteration:,}.")
    if not _native(settings, "args"):
        findings.warn("The order of the data and the random state are not carried over.")
    elif dtype is DType.float16:
        findings.note("The random state and the loss scale of fp16 start afresh.")
    else:
        findings.note("The random state starts afresh.")
    if settings.decays_vectors and settings.weight_decay:
        findings.warn("The run applied weight decay to norms and biases too. Megatron will not.")
    elif settings.weight_decay and not _native(settings, "args"):
        findings.note(
            "Megatron applies weight decay to every matrix. If the run exempted some, such as the "
            "embedding, that is not carried over."
        )
    if frozen := [str(weight) for weight in training.frozen if weight.role != "router_bias"]:
        findings.warn(
            f"The run has no optimizer state for {some(frozen, 2)}, so their moments are zero. "
            "Megatron will train these weights unless your script freezes them."
        )
