"""What Megatron needs, beside Adam's tensors, to go on with a run: flags, groups and schedule."""

import re
import shlex
from dataclasses import dataclass
from typing import Any

from weightferry.dialects.megatron import padding
from weightferry.dialects.megatron.command_line import Paths
from weightferry.dialects.megatron.dialect import Megatron
from weightferry.dialects.megatron.parallel import Layout
from weightferry.errors import show, some
from weightferry.findings import Findings
from weightferry.mapping.settings import Values
from weightferry.model import Model
from weightferry.model.training import Schedule, TrainingSettings
from weightferry.state_dict import Training, cannot_keep_training
from weightferry.units import round_up

SHARDING = "fully_reshardable"  # the one kind of optimizer state that loads at any layout

_STYLES = "constant", "linear", "cosine"  # those that all frameworks compute alike
# The arguments of a Megatron run that shape its updates and are no part of the architecture.
_OF_THE_RUN = """
    lr min_lr lr_decay_style lr_warmup_init lr_warmup_fraction lr_wsd_decay_style decoupled_lr
    decoupled_min_lr weight_decay weight_decay_incr_style apply_wd_to_qk_layernorm clip_grad
    adam_beta1 adam_beta2 adam_eps global_batch_size rampup_batch_size seq_length seed
    hidden_dropout attention_dropout calculate_per_token_loss moe_router_load_balancing_type
    moe_aux_loss_coeff moe_z_loss_coeff moe_input_jitter_eps moe_router_bias_update_rate
    mtp_loss_scaling_factor
""".split()  # noqa: SIM905
_IN_ITERATIONS = "train_iters", "lr_decay_iters", "lr_warmup_iters", "lr_wsd_decay_iters"
_IN_SAMPLES = "train_samples", "lr_decay_samples", "lr_warmup_samples", "lr_wsd_decay_samples"


def _native(settings: TrainingSettings, part: str) -> Any:
    return settings.native.get("megatron", {}).get(part)


def _schedule(settings: TrainingSettings) -> Schedule:
    return settings.schedule or Schedule(style="constant", peak_lr=settings.lr)


def arguments(settings: TrainingSettings) -> Values:
    """Megatron compares the schedule in these with the checkpoint's, and stops if they differ."""
    schedule, (beta1, beta2) = _schedule(settings), settings.betas
    values: Values = {
        "global_batch_size": settings.batch_size,
        "lr": schedule.peak_lr,
        "min_lr": schedule.min_lr,
        "lr_decay_style": schedule.style,
        "adam_beta1": beta1,
        "adam_beta2": beta2,
        "adam_eps": settings.eps,
        "weight_decay": settings.weight_decay,
        "clip_grad": settings.clip_grad,
    }
    length: Values = {
        "train_iters": settings.total_steps or schedule.decay_steps,
        "lr_decay_iters": schedule.decay_steps,
        "lr_warmup_iters": schedule.warmup_steps or None,
    }
    args = _native(settings, "args") or {}
    if args.get("train_iters") or args.get("train_samples"):
        # A run that counts samples has worked out its iterations too, and may be given only one.
        unit = _IN_SAMPLES if args.get("train_samples") else _IN_ITERATIONS
        length = {name: args.get(name) or None for name in unit}
    values |= {name: args[name] for name in _OF_THE_RUN if args.get(name) is not None}
    if values.get("weight_decay_incr_style", "constant") != "constant":
        values |= {name: args.get(name) for name in ("start_weight_decay", "end_weight_decay")}
    if not args and schedule.style not in _STYLES:
        raise cannot_keep_training(
            f"The run's learning rate follows the schedule {show(schedule.style)}, which Megatron "
            "does not have."
        )
    values |= length
    for name, value in values.items():
        if not all(map(_is_plain, value if isinstance(value, list) else [value])):
            raise cannot_keep_training(
                f"The run records {name} = {show(value)}, which is no value of that flag."
            )
    return values | {"use_distributed_optimizer": True, "no_load_rng": True}


def _is_plain(value: object) -> bool:
    """A text from the checkpoint must not become a flag of the printed command."""
    is_word = isinstance(value, str) and re.fullmatch(r"\w[\w.-]*", value)
    return value is None or isinstance(value, int | float) or bool(is_word)


def saved_arguments(settings: TrainingSettings) -> Values:
    progress = {"consumed_train_samples": _samples(settings), "consumed_valid_samples": 0}
    args = _native(settings, "args") or {}
    progress |= {name: args[name] for name in (*progress, "skipped_train_samples") if name in args}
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


def for_bridge(run_config: Values, settings: TrainingSettings | None = None) -> Values:
    """With the keys by which Megatron-Bridge decides to load the optimizer, at any layout."""
    model = dict(run_config["model"])
    sizes = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
    model |= {"transformer": model["transformer"] | sizes} if "transformer" in model else sizes
    saved = {"save_optim": True, "save_rng": False, "fully_parallel_save": True}
    return run_config | {"model": model, "checkpoint": saved}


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
    keys = "wd_mult", "lr_mult", "is_decoupled_lr", "max_lr", "min_lr"
    distinct = {repr([group.get(key) for key in keys]): group for group in groups}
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
        # Other padding would give another softmax, so it changes only if the ranks need that.
        rows = round_up(padding.true_size(model), self.layout.tp)
        return super()._arguments(model) | {"padded_vocab_size": rows} | self.of_the_run


def how_to_resume(
    dialect: Megatron, model: Model, training: Training, paths: Paths, findings: Findings
) -> str:
    settings = training.settings
    values = arguments(settings)
    _note_what_changes(training, findings)
    values["override_opt_param_scheduler"] = _note_what_is_unknown(settings, values, findings)
    if model.architecture.num_experts:
        apart = has_experts_apart(dialect.layout)
        findings.note(
            f"The optimizer state loads only in a run whose experts are {'not ' * (not apart)}"
            "divided in a way of their own, by expert parallelism or by another tensor-parallel "
            "size. For another run, convert again with its layout."
        )
    several = {name: values.pop(name) for name, v in list(values.items()) if isinstance(v, list)}
    resuming = _Resuming(layout=dialect.layout, of_the_run=values)
    command = resuming.how_to_load(model, paths, findings)
    if not command.startswith("pretrain_"):
        given = (f"{name}={value}" for name, value in (values | several).items() if value)
        findings.note(
            "The call below loads only the weights. To go on with the run, give Megatron-Bridge "
            f"{paths.run} as checkpoint.load, with these settings: {', '.join(given)}."
        )
        return command
    words = [w for name, v in several.items() for w in ("--" + name.replace("_", "-"), *v)]
    return f"{command} {shlex.join(map(str, words))}".strip()


def _note_what_is_unknown(settings: TrainingSettings, values: Values, findings: Findings) -> bool:
    """Whether the user must bring flags that decide the schedule."""
    known = {
        "its batch size": values["global_batch_size"],
        "its length": values.get("train_iters") or values.get("train_samples"),
        "its schedule": settings.schedule or _native(settings, "args"),
    }
    if lacking := [what for what, value in known.items() if not value]:
        findings.note(
            f"The source does not record {' or '.join(lacking)}. Add Megatron's flags for that to "
            "the command, which takes the schedule from its flags."
            + ("" if settings.batch_size else " Each step so far counts as one sample.")
        )
    return bool(lacking)


def _note_what_changes(training: Training, findings: Findings) -> None:
    settings = training.settings
    lost = "The order of the data, the random state and dropout are not carried over."
    if _native(settings, "args"):
        lost = "The random state and the loss scale of fp16 start afresh."
    findings.note(
        f"Kept the optimizer state: the run goes on from step {settings.iteration:,}. {lost}"
    )
    if settings.decays_vectors and settings.weight_decay:
        findings.note("The run applied weight decay to norms and biases too. Megatron will not.")
    if frozen := sorted(name for name in training.untrained if not name.endswith("expert_bias")):
        findings.note(
            f"{some(frozen, 2)} had no optimizer state, and got moments of zero. Megatron will "
            "train what your script does not freeze."
        )
