"""The neutral model in which all formats meet, and the vocabulary that maps to it both ways."""

from dataclasses import dataclass, field
from typing import Any

from weightferry.model.architecture import Architecture
from weightferry.model.findings import Findings
from weightferry.model.fp8 import Fp8, is_quantised
from weightferry.model.weights import Weight
from weightferry.tensors import DType, Tensor
from weightferry.tensors.fp8 import stored_dtype

__all__ = ["Architecture", "Findings", "Model", "Weight"]


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    # Exactly those of `weights.shapes(architecture)`: unfused, unsharded, as [out, in].
    weights: dict[Weight, Tensor]
    # Tokenizer, chat template and the like, by relative path, as uint8 tensors.
    files: dict[str, Tensor] = field(default_factory=dict)
    # The family that the source named, if it did. It only settles a tie.
    family: str | None = None
    # What is known of the Hugging Face config beyond the architecture: token ids, unknown keys.
    hf_config: dict[str, Any] = field(default_factory=dict)
    fp8: Fp8 | None = None
    # By ecosystem, the source's settings as it spells them, for a target of the same ecosystem.
    native_settings: dict[str, dict[str, Any]] = field(default_factory=dict)

    def parameters_by_dtype(self) -> dict[DType, int]:
        """Most common first."""
        counts: dict[DType, int] = {}
        for tensor in self.weights.values():
            dtype = stored_dtype(tensor) if self.fp8 else tensor.dtype
            counts[dtype] = counts.get(dtype, 0) + tensor.size
        return dict(sorted(counts.items(), key=lambda item: -item[1]))

    @property
    def dtype(self) -> DType:
        """The one that configs record: that of most parameters, outside FP8."""
        if self.fp8:
            others = {w: tensor for w, tensor in self.weights.items() if not is_quantised(w)}
            return Model(self.architecture, others).dtype
        return next(iter(self.parameters_by_dtype()))
