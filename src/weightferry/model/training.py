"""Where a training run stands, in terms that every framework has. Steps are optimizer steps."""

from typing import Any, Literal

from msgspec import Struct

from weightferry.errors import show, some

Slot = Literal["master", "exp_avg", "exp_avg_sq"]
# What Adam keeps for each parameter: the two moments, and its value in float32.
MOMENTS: tuple[Slot, ...] = "exp_avg", "exp_avg_sq"
SLOTS: tuple[Slot, ...] = "master", *MOMENTS


class Schedule(Struct, frozen=True, kw_only=True):
    """The learning rate rises in a line from zero to `peak_lr`, and then decays to `min_lr`."""

    style: str  # "constant", "linear", "cosine", or the framework's own word for another
    peak_lr: float
    min_lr: float = 0.0
    warmup_steps: int = 0
    decay_steps: int | None = None  # the step at which the decay ends, the warm-up included


class TrainingSettings(Struct, frozen=True, kw_only=True):
    """The progress and hyperparameters of a run with AdamW. None is for what is not recorded."""

    step: int  # as Adam counts for its bias correction
    iteration: int  # as the run counts, with the steps that were skipped for an overflow
    lr: float  # at present
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    decays_vectors: bool | None = None  # whether weight decay acts on norms and biases too
    clip_grad: float | None = None  # the largest norm of the gradient; 0 for no limit
    batch_size: int | None = None  # samples in a step, on all ranks together
    consumed_samples: int | None = None
    total_steps: int | None = None
    schedule: Schedule | None = None
    peak_lr: float | None = None  # if the source records that, but not the rest of its schedule
    embedding_lr: float | None = None  # at present, if the embedding and the head have their own
    # What else changes how training goes on, such as dropout, under the framework's own names.
    other_settings: dict[str, Any] | None = None
    # By dialect, all that the source records of its run, for a target of the same dialect.
    native: dict[str, dict[str, Any]] = {}


def not_carried(values: dict[str, Any]) -> str:
    """The report's words for settings of the source that the run that continues is not given."""
    listed = some((f"{name} = {show(value)}" for name, value in values.items()), 50)
    return (
        f"These settings of the run are not carried, and may change how it goes on: {listed}. "
        "Set those that you need as the run had them."
    )
