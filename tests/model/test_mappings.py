"""Every table of rules and settings is its own inverse, on architectures of any size."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.arrays import numbered, stored

from weightferry.dialects.hf import config
from weightferry.dialects.megatron import names
from weightferry.dialects.megatron.settings import arguments, model_config
from weightferry.findings import Findings
from weightferry.mapping.inventory import Inventory
from weightferry.mapping.rules import read_weights, write_weights
from weightferry.model import Architecture, Model
from weightferry.model.compare import real_differences
from weightferry.model.edits import losses, with_architecture
from weightferry.model.rope import LinearScaling, Llama3Scaling, YarnScaling
from weightferry.tensors import DType

small = st.integers(1, 4)
scalings = st.sampled_from(
    [
        None,
        LinearScaling(2.5),
        Llama3Scaling(8.0, 1.0, 4.0, 8192),
        YarnScaling(4.0, 64),
        YarnScaling(4.0, 64, beta_fast=16.0, truncate=False, attention_factor=0.9),
        YarnScaling(40.0, 64, mscale=0.7, mscale_all_dim=1.1),
    ]
)


@st.composite
def architectures(draw):
    """Those that megatron-core can express."""
    groups, layers, biases = draw(small), draw(small), draw(st.booleans())
    some_layers = st.sets(st.integers(0, layers - 1)).map(sorted).map(tuple)
    experts = draw(st.sampled_from([0, 2, 11]))
    return Architecture(
        vocab_size=draw(small) + 5,
        hidden_size=draw(small) * 2,
        intermediate_size=draw(small),
        num_hidden_layers=layers,
        max_position_embeddings=128,
        num_attention_heads=groups * draw(small),
        num_key_value_heads=groups,
        head_dim=draw(small) * 4,
        partial_rotary_factor=draw(st.sampled_from([1.0, 0.5])),
        norm_eps=draw(st.sampled_from([1e-5, 3e-7])),
        norm=draw(st.sampled_from(["rms", "layer"])),
        tie_word_embeddings=draw(st.booleans()),
        qkv_bias=biases or draw(st.booleans()),
        attention_out_bias=biases,
        mlp_bias=biases,
        router_logit_bias=biases and experts > 0,
        qk_norm=draw(st.booleans()),
        rope_scaling=draw(scalings),
        rope_interleaved=draw(st.booleans()),
        layers_without_rope=draw(some_layers),
        sliding_window=draw(st.sampled_from([None, 7])),
        full_attention_layers=draw(some_layers),
        num_experts=experts,
        num_experts_per_tok=2 if experts else 0,
        moe_intermediate_size=draw(small) if experts else None,
        dense_layers=draw(some_layers) if experts else (),
        norm_topk_prob=draw(st.booleans()) or not experts,
    )


def model_of(architecture):
    weights = {
        weight: stored(numbered(shape, 1000 * place), DType.float32)
        for place, (weight, shape) in enumerate(architecture.shapes().items())
    }
    return Model(architecture, weights)


def assert_equal_weights(first, second):
    assert list(first) == list(second)
    assert all(np.array_equal(first[weight].read(), second[weight].read()) for weight in first)


@settings(max_examples=40)
@given(architectures())
def test_reading_undoes_writing(architecture):
    weights, findings = model_of(architecture).weights, Findings()
    inventory = Inventory("here", write_weights(names.RULES, weights, architecture), findings)
    assert_equal_weights(read_weights(names.RULES, inventory, architecture), weights)
    inventory.close()
    assert not findings.refusals


@pytest.mark.parametrize(
    "table", [arguments.TABLE, model_config.NEMO_TABLE], ids=["args", "config"]
)
@given(architectures())
def test_megatron_holds_every_feature_that_it_can_express(table, architecture):
    held = table.read_back(architecture, vocab_size=architecture.vocab_size)
    assert real_differences(architecture, held) == []


@settings(max_examples=40)
@given(architectures())
def test_what_a_family_holds_it_holds_exactly(architecture):
    family, held = config.choose_family(Model(architecture, {}), None)
    assert family.table.read_back(held) == held


@settings(max_examples=40)
@given(architectures())
def test_changing_the_rope_layout_twice_changes_nothing(architecture):
    model = model_of(architecture)
    other = replace(architecture, rope_interleaved=not architecture.rope_interleaved)
    assert losses(architecture, other) == []
    back = with_architecture(with_architecture(model, other, Findings()), architecture, Findings())
    assert_equal_weights(back.weights, model.weights)


@given(architectures())
def test_a_changed_epsilon_or_base_is_a_loss_and_a_changed_length_is_not(architecture):
    other = replace(architecture, norm_eps=1e-3, rope_theta=7.0, max_position_embeddings=64)
    assert losses(architecture, other) == ["norm_eps", "rope_theta"]
