"""The optimizer state of an open checkpoint."""

from collections.abc import Callable, Mapping
from functools import cached_property

from weightferry.api.lazy_weight import LazyWeight
from weightferry.model.training import Slot, TrainingSettings
from weightferry.state_dict import Training
from weightferry.tensors import Tensor


class TrainingState:
    """Where a run stands. `settings` has its hyperparameters, and `slots` Adam's tensors."""

    def __init__(
        self,
        settings: TrainingSettings,
        as_hf: Callable[[], Training],
        lazy: Callable[[Tensor], LazyWeight],
    ) -> None:
        self.settings = settings
        self.step: int = settings.step
        self._as_hf, self._lazy = as_hf, lazy

    def __repr__(self) -> str:
        return f"<TrainingState at step {self.step:,}>"

    @cached_property
    def slots(self) -> Mapping[Slot, Mapping[str, LazyWeight]]:
        """`master`, `exp_avg` and `exp_avg_sq` of each trained weight, by its Hugging Face name."""
        training = self._as_hf()
        slots, untrained = training.slots, training.untrained
        return {
            slot: {name: self._lazy(t) for name, t in tensors.items() if name not in untrained}
            for slot, tensors in slots.items()
        }
