"""Uneven pipeline stages in the call that resumes a run, where Bridge doubles the layers."""

import json
import re

import pytest
from support import family_samples

from weightferry.dialects.hf import config
from weightferry.dialects.megatron.launch import bridge_run
from weightferry.dialects.megatron.launch.command_line import Paths
from weightferry.dialects.megatron.parallel import Layout
from weightferry.model import Model


@pytest.mark.parametrize("name", ["qwen3_5_text", "glm_moe_dsa", "deepseek_v4"])
def test_the_pattern_has_the_stages_since_some_classes_reject_their_sizes(name):
    stated = json.loads((family_samples.by_name()[name] / "expected_hf/config.json").read_text())
    family, a = config.read(stated, name)
    model = Model(a, {}, family=family.model_type, hf_config=stated)
    run = {"padded_vocab_size": a.vocab_size, "override_ckpt_iteration": None}

    call = bridge_run.call(model, Layout(pp=2, first_stage_layers=1), run, Paths("r", "w", "t"))

    first, second = re.search(r"hybrid_layer_pattern = '([^/']*)", call)[1].split("|")
    assert (len(first), len(second)) == (2, 2 * (a.num_hidden_layers - 1))
    assert "num_layers_in_" not in call
