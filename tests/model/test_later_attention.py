"""The megatron-core that NeMo runs on has neither attention sinks nor an output gate."""

import pytest

from weightferry.model import Architecture, Model
from weightferry.pipeline.target import Target

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "norm_eps": 1e-6,
    "max_position_embeddings": 64,
}


@pytest.mark.parametrize("feature", ["attention_sinks", "attention_output_gate"])
@pytest.mark.parametrize(("to", "holds"), [("megatron", True), ("nemo", False)])
def test_only_a_target_that_can_build_it_holds_it(feature, to, holds):
    model = Model(Architecture(**SIZES, **{feature: True}), {})
    assert getattr(Target.of(to, {}).format.dialect.nearest(model), feature) == holds
