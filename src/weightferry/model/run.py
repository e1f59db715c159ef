"""What a checkpoint records of the training run that saved it, beyond the model itself."""

from dataclasses import dataclass, field
from typing import NamedTuple

from weightferry.units import round_up


class Padding(NamedTuple):
    """What a framework that pads its vocabulary records of the true size."""

    multiples: tuple[int, ...]  # the true size was rounded up to one of these
    at_least: int = 0
    exact: bool = False  # whether `at_least` is the true size
    extra_ids: int = 0  # real rows after the tokenizer's own
    loaded_rows: int = 0  # of the run's model; its loader fills those not stored with zeros

    def explains(self, size: int, stored: int) -> bool:
        return any(round_up(size, multiple) == stored for multiple in (1, *self.multiples))


class UncertainLength(NamedTuple):
    """Says that the recorded `max_position_embeddings` may not be the original model's."""

    origin: str  # of the value that the architecture has
    trained: int  # the run's own length, or 0


@dataclass(frozen=True, kw_only=True)
class Run:
    """Every field has its default for a checkpoint that records nothing of the kind."""

    parallelism: dict[str, int] = field(default_factory=dict)
    padding: Padding | None = None
    trained_length: int = 0  # of the sequences on which it computed exactly this architecture
    uncertain_length: UncertainLength | None = None
    changed_features: tuple[str, ...] = ()  # in which it is known to depart from its base
    added_tokens: tuple[str, ...] = ()  # those that it added to its base's tokenizer
