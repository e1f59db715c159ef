"""That a model is stored in FP8, or is to be. Its weights always hold the values, not the codes."""

from dataclasses import dataclass, field
from typing import Any

from weightferry.model.weights import Weight
from weightferry.tensors import Tensor

# The language model's matrix products. Embeddings, the head and routers are too sensitive, and
# loaders keep vision towers and the projection of a prediction layer as they are.
QUANTISED_ROLES = frozenset(
    {"q", "k", "v", "attention_out", "q_down", "q_up", "kv_down", "kv_up"}
    | {kind + part for kind in ("", "expert_", "shared_") for part in ("gate", "up", "down")}
)


@dataclass(frozen=True)
class Fp8:
    """A release as it was stored. An empty one asks for the weights to be quantised."""

    config: dict[str, Any] = field(default_factory=dict)  # its `quantization_config`
    tensors: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[Weight, Tensor] = field(default_factory=dict)  # what those stand for
    activation_scales: list[str] = field(default_factory=list)


def is_quantised(weight: Weight) -> bool:
    return weight.role in QUANTISED_ROLES and weight.part == "weight"
