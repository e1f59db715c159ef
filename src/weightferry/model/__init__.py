"""The neutral model, in which all dialects meet."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from weightferry.model.architecture import Architecture
from weightferry.model.params import Use, Weight
from weightferry.model.run import Run
from weightferry.tensors import DType, Tensor
from weightferry.tensors.quantised import Quantised

__all__ = ["Architecture", "Model", "Weight", "parameters_by_dtype"]

Key = TypeVar("Key")


@dataclass(frozen=True)
class Model:
    """An architecture with its weights, and with what else must travel with them."""

    architecture: Architecture
    # Those of `architecture.shapes()`, unfused and unsharded, and those of an opaque tower.
    weights: dict[Weight, Tensor]
    # Tokenizer, chat template and the like, by relative path, as uint8 tensors.
    files: dict[str, Tensor] = field(default_factory=dict)
    # The Hugging Face `model_type` that the source named, if it named one.
    family: str | None = None
    # What is known of the Hugging Face config beyond the architecture: token ids, unknown keys.
    hf_config: dict[str, Any] = field(default_factory=dict)
    # By dialect, the source's settings as it spells them, for a target of the same dialect.
    native_settings: dict[str, dict[str, Any]] = field(default_factory=dict)
    run: Run = field(default_factory=Run)

    @property
    def has_hf_config(self) -> bool:
        """Whether `hf_config` is a whole config, so that the model began in Hugging Face's form."""
        return "model_type" in self.hf_config

    def weights_used_as(self, *uses: Use) -> dict[Weight, Tensor]:
        return {w: t for w, t in self.weights.items() if self.architecture.use_of(w) in uses}

    @property
    def is_quantised(self) -> bool:
        return any(isinstance(tensor, Quantised) for tensor in self.weights.values())

    @cached_property
    def dtype(self) -> DType:
        """The type that configs record: that of most parameters, apart from quantised matrices."""
        tensors = self.weights.values()
        if self.is_quantised:
            tensors = self.weights_used_as("vocabulary", "plain", "exact").values()
        return _by_size((tensor.dtype, tensor) for tensor in tensors).most_common(1)[0][0]


def parameters_by_dtype(tensors: Iterable[Tensor]) -> dict[str, int]:
    """By the name of the type that they are stored in. The most common type comes first."""
    named = ((t.stored_as if isinstance(t, Quantised) else str(t.dtype), t) for t in tensors)
    return dict(_by_size(named).most_common())


def _by_size(tensors: Iterable[tuple[Key, Tensor]]) -> Counter[Key]:
    counts: Counter[Key] = Counter()
    for key, tensor in tensors:
        counts[key] += tensor.size
    return counts
