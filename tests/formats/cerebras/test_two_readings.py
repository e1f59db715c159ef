"""Params as the Model Zoo publishes them, and those that its releases read differently."""

import json

import pytest
import yaml
from support import cerebras

import weightferry
from weightferry import RefusedError

MISTRAL = {
    "hidden_size": 64,
    "num_heads": 4,
    "num_hidden_layers": 2,
    "position_embedding_type": "rotary",
    "rotary_dim": 16,
    "norm_type": "rmsnorm",
    "nonlinearity": "swiglu",
    "use_projection_bias_in_attention": False,
    "use_ffn_bias_in_attention": False,
    "use_ffn_bias": False,
    "attention_sliding_window_length": 8,
}
GEMMA_2 = MISTRAL | {
    "name": "gemma2",
    "hidden_size": 3584,
    "num_heads": 16,
    "rotary_dim": 224,
    "norm_first_sandwich": True,
    "nonlinearity": "geglu",
}


@pytest.fixture
def config_of(tmp_path):
    def convert(section, **options):
        (file := tmp_path / "params.yaml").write_text(yaml.safe_dump({"model": section}))
        return json.loads(weightferry.convert_config(file, **options).text)

    return convert


def test_square_roots_that_are_typed_to_a_few_digits(config_of):
    alpha = round((224 / 144) ** 0.5, 7)
    config = config_of(GEMMA_2 | {"embeddings_scale": 59.8665181, "attention_logits_alpha": alpha})
    assert (config["model_type"], config["query_pre_attn_scalar"]) == ("gemma2", 144)
    with pytest.raises(RefusedError, match="embedding_scale"):
        config_of(GEMMA_2 | {"embeddings_scale": 59.9})


@pytest.mark.parametrize("field", ["tf_summary", "allow_multireplica", "end_token"])
def test_fields_of_old_releases_that_no_model_reads(config_of, field):
    assert config_of(MISTRAL | {field: 1}, source_format="cs-2.3")["model_type"] == "mistral"


def test_a_window_needs_its_release(config_of):
    with pytest.raises(RefusedError, match=r"--from cs-2\.2 or --from cs-2\.3"):
        config_of(MISTRAL)
    assert config_of(MISTRAL, source_format="cs-2.2")["sliding_window"] == 9
    assert config_of(MISTRAL, source_format="cs-2.3")["sliding_window"] == 8
    assert config_of(MISTRAL | {"name": "mistral"})["sliding_window"] == 8


def test_a_cap_that_release_2_3_ignores_is_not_applied_unasked(config_of):
    with pytest.raises(RefusedError, match="--set final_logit_softcapping=null"):
        config_of(MISTRAL | {"final_logit_softcapping": 30.0}, source_format="cs-2.3")


def test_the_gemma_2_of_release_2_3_needs_no_flag(config_of):
    section = GEMMA_2 | {"embeddings_scale": 59.8665181, "final_logit_softcapping": 30.0}
    assert config_of(section, source_format="cs-2.3")["final_logit_softcapping"] == 30


def test_the_release_that_a_checkpoint_records_says_which_fields_were_ignored(saved, tmp_path):
    weightferry.convert(saved("llama_square"), source := tmp_path / "source", "cs-2.3")
    cerebras.save_with_torch(source, cerebras.stored(source), __metadata__=[{"version": "2.1.1"}])
    cerebras.edit_params(source, attention_sliding_window_length=4)
    with pytest.raises(RefusedError, match=r"sliding_window by fields that cs-2\.1 ignores"):
        weightferry.open(source)
