"""The ways in which several families state and store their experts."""

from collections.abc import Callable
from typing import Literal

from weightferry.mapping.rules import Transpose
from weightferry.mapping.settings import Derived, Features, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Count


class DeclaredTranspose(Transpose):
    """The class tells peft that its experts are [in, out], so an adapter's are not transposed."""


def shared_experts(key: str, least: int = 1) -> Derived:
    """One MLP as wide as `key` routed experts. The class needs at least `least` of them."""

    def read(cfg: TypedConfig, features: Features) -> Values:
        width = cfg.get(key, Count, 0) * (features["moe_intermediate_size"] or 0)
        return {"shared_expert_intermediate_size": width or None}

    def write(a: Architecture) -> Values:
        count = (a.shared_expert_intermediate_size or 0) // (a.moe_intermediate_size or 1)
        return {key: max(least, count)}

    return Derived(read, write)


def first_dense(cfg: TypedConfig) -> int:
    return int(cfg.get("first_k_dense_replace", Count, 0))


def mlp_layer_types(leading: Callable[[TypedConfig], int]) -> Derived:
    """`leading` says how many layers are dense in a config without the list."""

    def read(cfg: TypedConfig, features: Features) -> Values:
        types = features.per_layer("mlp_layer_types", Literal["dense", "sparse"])
        dense = features.layers(lambda i: types[i] == "dense" if types else i < leading(cfg))
        return {"dense_layers": dense}

    def write(a: Architecture) -> Values:
        types = ["sparse" if a.has_experts(i) else "dense" for i in range(a.num_hidden_layers)]
        # vLLM and SGLang read only the count.
        return {"mlp_layer_types": types, "first_k_dense_replace": len(a.dense_layers)}

    return Derived(read, write)
