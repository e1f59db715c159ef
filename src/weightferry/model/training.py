"""Where a training run stands, in terms that every framework has. Steps are optimizer steps."""

from typing import Any, Literal

from msgspec import Struct

Slot = Literal["master", "exp_avg", "exp_avg_sq"]
# What Adam keeps for each parameter: its value in float32, and the two moments.
SLOTS: tuple[Slot, ...] = "master", "exp_avg", "exp_avg_sq"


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
    # By dialect, all that the source records of its run, for a target of the same dialect.
    native: dict[str, dict[str, Any]] = {}
