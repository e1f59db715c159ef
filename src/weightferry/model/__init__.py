"""The neutral model, in which all dialects meet."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from weightferry.model.architecture import Architecture
from weightferry.model.params import Use, Weight
from weightferry.model.run import Run
from weightferry.tensors import DType, Tensor
from weightferry.tensors.fp8 import Dequantised, stored_dtype

__all__ = ["Architecture", "Model", "Weight", "parameters_by_dtype"]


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
        return any(isinstance(tensor, Dequantised) for tensor in self.weights.values())

    @property
    def dtype(self) -> DType:
        """The type that configs record: that of most parameters, apart from quantised matrices."""
        tensors = self.weights.values()
        if self.is_quantised:
            tensors = self.weights_used_as("vocabulary", "plain", "exact").values()
        return next(iter(parameters_by_dtype(tensors, as_stored=False)))


def parameters_by_dtype(tensors: Iterable[Tensor], *, as_stored: bool = True) -> dict[DType, int]:
    """The most common type comes first. `as_stored` counts a quantised tensor by its codes."""
    counts: dict[DType, int] = {}
    for tensor in tensors:
        dtype = stored_dtype(tensor) if as_stored else tensor.dtype
        counts[dtype] = counts.get(dtype, 0) + tensor.size
    return dict(sorted(counts.items(), key=lambda item: -item[1]))
