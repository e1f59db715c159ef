"""An edit must make up for a difference exactly, or else the difference must count as a loss."""

import numpy as np
import pytest

from weightferry.findings import Findings
from weightferry.model import Architecture, Model, Weight
from weightferry.model.adapter import Adapter, Update
from weightferry.model.edits import losses, with_architecture
from weightferry.tensors import DType, Zeros

LLAMA = Architecture(
    vocab_size=96,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=4,
    head_dim=8,
    norm_eps=1e-6,
    max_position_embeddings=64,
)
COMPRESSED = {"compressed_attention": True, "q_lora_rank": 8, "qk_rope_head_dim": 4}
COMPRESSED |= {"o_groups": 2, "o_lora_rank": 8}
COMPRESSED |= {"index_topk": 4, "index_n_heads": 2, "index_head_dim": 8}
HYBRID = LLAMA.replace(
    linear_attention_layers=(0,),
    linear_num_key_heads=2,
    linear_num_value_heads=2,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
)


def test_each_norm_is_shifted_once_when_two_kinds_change_their_centring():
    plain, centred = HYBRID, HYBRID.replace(zero_centered_norms=True, zero_centered_gated_norm=True)
    zeros = {weight: Zeros(shape, DType.float32) for weight, shape in centred.shapes().items()}
    weights = with_architecture(Model(centred, zeros), plain, Findings()).weights
    gains = [tensor.read() for weight, tensor in weights.items() if plain.param(weight).gain]
    assert set(np.concatenate(gains).view(np.float32).tolist()) == {1.0}


def test_a_gated_norm_that_an_adapter_replaces_takes_the_centring_of_the_model():
    update = Update(Zeros((48, 2), DType.float32), Zeros((2, 32), DType.float32), alpha=2)
    norm, centred = Weight("delta_norm", layer=0), HYBRID.replace(zero_centered_gated_norm=True)
    adapter = Adapter(
        "a", centred, {Weight("up", layer=0): update}, {norm: Zeros((8,), DType.float32)}
    )
    moved = adapter.in_layout_of(HYBRID, Findings()).replaced[norm]
    assert moved.read().view(np.float32).tolist() == [1.0] * 8


@pytest.mark.parametrize("features", [{"attention_k_eq_v": True}, COMPRESSED])
def test_the_rope_layout_cannot_change_where_the_keys_are_the_values(features):
    halves = LLAMA.replace(**features)
    assert losses(halves, halves.replace(rope_interleaved=True)) == ["rope_interleaved"]
