"""The weights that an architecture implies. This list is the completeness check on both sides."""

from collections.abc import Iterator
from typing import NamedTuple

from weightferry.model.architecture import Architecture, Vision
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
        """Of the language model, which `zero_centered_norms` is about."""
        in_text = not self.role.startswith("vision_")
        return self.role.endswith("norm") and self.part == "weight" and in_text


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
    for layer in a.prediction_layers:
        for module in _prediction_layer(a, layer):
            yield layer, module
    if a.vision:
        yield from _vision_tower(a.vision, a.hidden_size)


def _layer(a: Architecture, layer: int) -> Iterator[_Module]:
    yield _norm(a, "attention_norm")
    yield from _latent_attention(a) if a.latent_attention else _attention(a)
    if a.post_norms:
        yield _norm(a, "attention_out_norm")
    yield _norm(a, "mlp_norm")
    yield from _experts(a) if a.has_experts(layer) else _mlp(a, "", a.intermediate_size)
    if a.post_norms:
        yield _norm(a, "mlp_out_norm")


def _prediction_layer(a: Architecture, layer: int) -> Iterator[_Module]:
    yield _norm(a, "next_embedding_norm")
    yield _norm(a, "next_hidden_norm")
    yield _Module("next_projection", (a.hidden_size, 2 * a.hidden_size))
    yield from _layer(a, layer)
    yield _norm(a, "next_final_norm")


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


def _latent_attention(a: Architecture) -> Iterator[_Module]:
    assert a.kv_lora_rank
    assert a.v_head_dim
    heads = a.num_attention_heads
    if a.q_lora_rank:
        yield _Module("q_down", (a.q_lora_rank, a.hidden_size))
        yield _norm(a, "q_latent_norm", a.q_lora_rank)
        yield _Module("q_up", (heads * a.head_dim, a.q_lora_rank))
    else:
        yield _Module("q", (heads * a.head_dim, a.hidden_size))
    yield _Module("kv_down", (a.kv_lora_rank + a.rotary_dim, a.hidden_size))
    yield _norm(a, "kv_latent_norm", a.kv_lora_rank)
    yield _Module("kv_up", (heads * (a.head_dim - a.rotary_dim + a.v_head_dim), a.kv_lora_rank))
    yield _Module("attention_out", (a.hidden_size, heads * a.v_head_dim))


def _mlp(a: Architecture, prefix: str, width: int, expert: int | None = None) -> Iterator[_Module]:
    if a.gated_mlp:
        yield _Module(prefix + "gate", (width, a.hidden_size), a.mlp_bias, expert)
    yield _Module(prefix + "up", (width, a.hidden_size), a.mlp_bias, expert)
    yield _Module(prefix + "down", (a.hidden_size, width), a.mlp_bias, expert)


def _experts(a: Architecture) -> Iterator[_Module]:
    assert a.moe_intermediate_size
    yield _Module("router", (a.num_experts, a.hidden_size))
    if a.router_bias:
        yield _Module("router_bias", (a.num_experts,))
    for expert in range(a.num_experts):
        yield from _mlp(a, "expert_", a.moe_intermediate_size, expert)
    if a.shared_expert_intermediate_size:
        yield from _mlp(a, "shared_", a.shared_expert_intermediate_size)
        if a.shared_expert_gate:
            yield _Module("shared_router", (1, a.hidden_size))


def _vision_tower(v: Vision, text_size: int) -> Iterator[tuple[int | None, _Module]]:
    width, output = v.hidden_size, v.vision_output_dim
    yield None, _Module("vision_patches", (width, v.num_channels * v.patch_size**2))
    yield None, _Module("vision_class", (width,))
    yield None, _Module("vision_positions", ((v.image_size // v.patch_size) ** 2 + 1, width))
    yield None, _Module("vision_first_norm", (width,), bias=True)
    in_each_layer = {
        "attention_norm": (width,),
        **dict.fromkeys(("q", "k", "v", "attention_out"), (width, width)),
        "mlp_norm": (width,),
        "up": (v.intermediate_size, width),
        "down": (width, v.intermediate_size),
    }
    for layer in range(v.num_hidden_layers):
        for role, shape in in_each_layer.items():
            yield layer, _Module(f"vision_{role}", shape, bias=True)
    yield None, _Module("vision_final_norm", (width,), bias=True)
    yield None, _Module("vision_adapter_in", (output, round(width / v.pixel_shuffle_ratio**2)))
    yield None, _Module("vision_adapter_out", (output, output))
    yield None, _Module("vision_projector", (text_size, output))
