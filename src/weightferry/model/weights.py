"""The weights that an architecture implies. This list is the completeness check on both sides."""

from collections.abc import Iterator
from typing import NamedTuple

from weightferry.model.architecture import Architecture
from weightferry.tensors import Shape


class Weight(NamedTuple):
    role: str
    part: str = "weight"  # or "bias"
    layer: int | None = None
    expert: int | None = None

    def __str__(self) -> str:
        layer = "" if self.layer is None else f"layers.{self.layer}."
        expert = "" if self.expert is None else f"experts.{self.expert}."
        return f"{layer}{expert}{self.role}.{self.part}"

    @property
    def is_norm_gain(self) -> bool:
        return self.role.endswith("norm") and self.part == "weight"


class _Module(NamedTuple):
    role: str
    shape: Shape
    bias: bool = False
    expert: int | None = None


def shapes(architecture: Architecture) -> dict[Weight, Shape]:
    """In the order of the forward pass."""
    found = {}
    for layer, (role, shape, bias, expert) in _modules(architecture):
        found[Weight(role, "weight", layer, expert)] = shape
        if bias:
            found[Weight(role, "bias", layer, expert)] = shape[:1]
    return found


def _modules(a: Architecture) -> Iterator[tuple[int | None, _Module]]:
    yield None, _Module("embedding", (a.vocab_size, a.hidden_size))
    if a.positions == "learned":
        yield None, _Module("positions", (a.max_position_embeddings, a.hidden_size))
    for layer in range(a.num_hidden_layers):
        for module in _layer(a, layer):
            yield layer, module
    yield None, _norm(a, "final_norm")
    if a.has_head and not a.tie_word_embeddings:
        yield None, _Module("head", (a.vocab_size, a.hidden_size))


def _layer(a: Architecture, layer: int) -> Iterator[_Module]:
    yield _norm(a, "attention_norm")
    yield from _attention(a)
    if a.post_norms:
        yield _norm(a, "attention_out_norm")
    yield _norm(a, "mlp_norm")
    yield from _experts(a) if a.has_experts(layer) else _mlp(a, "", a.intermediate_size)
    if a.post_norms:
        yield _norm(a, "mlp_out_norm")


def _norm(a: Architecture, role: str, size: int | None = None) -> _Module:
    return _Module(role, (size or a.hidden_size,), bias=a.norm == "layer")


def _attention(a: Architecture) -> Iterator[_Module]:
    queries, keys = a.num_attention_heads * a.head_dim, a.num_key_value_heads * a.head_dim
    yield _Module("q", (queries, a.hidden_size), a.qkv_bias)
    yield _Module("k", (keys, a.hidden_size), a.qkv_bias)
    yield _Module("v", (keys, a.hidden_size), a.qkv_bias)
    if a.qk_norm:
        yield _norm(a, "q_norm", a.head_dim)
        yield _norm(a, "k_norm", a.head_dim)
    yield _Module("attention_out", (a.hidden_size, queries), a.attention_out_bias)


def _mlp(a: Architecture, prefix: str, width: int, expert: int | None = None) -> Iterator[_Module]:
    if a.gated_mlp:
        yield _Module(prefix + "gate", (width, a.hidden_size), a.mlp_bias, expert)
    yield _Module(prefix + "up", (width, a.hidden_size), a.mlp_bias, expert)
    yield _Module(prefix + "down", (a.hidden_size, width), a.mlp_bias, expert)


def _experts(a: Architecture) -> Iterator[_Module]:
    assert a.moe_intermediate_size
    yield _Module("router", (a.num_experts, a.hidden_size))
    for expert in range(a.num_experts):
        yield from _mlp(a, "expert_", a.moe_intermediate_size, expert)
    if a.shared_expert_intermediate_size:
        yield from _mlp(a, "shared_", a.shared_expert_intermediate_size)
        if a.shared_expert_gate:
            yield _Module("shared_router", (1, a.hidden_size))
