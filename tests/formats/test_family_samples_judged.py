"""Megatron-Bridge and transformers run what we make of each family's samples."""

import copy
import functools

import pytest
import transformers
from safetensors.numpy import load_file
from support import family_samples, models, samples
from support.recipes import BRIDGE_RECIPES
from support.training import BRIDGE_LOADER, TOLERANCE

import weightferry

SAMPLES = family_samples.by_name()


def tolerance(sample):
    """In a few samples float32 itself rounds more, as Bridge's own import of them shows."""
    about = samples.about(sample)
    return max(TOLERANCE, 3 * about["max_abs_logit_diff"] / about["max_abs_logit"])


def bridge_call(source, out):
    """The call in the report. Where that names Megatron-LM's script, Bridge must load it too."""
    report = weightferry.convert(source, out, "megatron", dtype="float32")
    if report.how_to_load.startswith("pretrain_"):
        return f"{BRIDGE_LOADER}('{out}/release')"
    return report.how_to_load


@pytest.mark.parametrize("name", SAMPLES)
def test_transformers_gives_the_logits_of_megatron(name, out):
    inputs = SAMPLES[name] / "logits.safetensors"
    weightferry.convert(SAMPLES[name] / "checkpoint", out)
    assert models.error(models.logits_for(out, inputs), load_file(inputs)["logits"][0]) < tolerance(
        SAMPLES[name]
    )


@pytest.mark.parametrize("name", family_samples.of_the_current_bridge())
def test_bridge_gives_the_logits_of_transformers(name, out, bridge_engine):
    source, inputs = SAMPLES[name] / "expected_hf", SAMPLES[name] / "logits.safetensors"
    found = bridge_engine("logits_for", call=bridge_call(source, out), inputs=inputs)
    assert models.error(found, models.logits_for(source, inputs)) < tolerance(SAMPLES[name])


@pytest.mark.parametrize("recipe", BRIDGE_RECIPES)
def test_bridge_builds_the_model_of_a_recipe(recipe, saved, out, bridge_engine):
    found = bridge_engine("logits", call=bridge_call(saved(recipe), out), ids=models.IDS)
    assert models.error(found, models.logits(saved(recipe))) < TOLERANCE


def _config_of(name):
    return models.config(SAMPLES[name] / "expected_hf")


_LINEAR = {"rope_type": "linear", "factor": 4.0}
_OTHER_BASE = {"vision_config.rope_theta": 30.0}
_SEES_BOTH_WAYS = {"text_config.use_bidirectional_attention": "vision"}
_AUDIO = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "output_proj_dims": 12,
}
# What the releases have and the samples lack: the sample to start from, and changes to its config.
TOWER_CASES = {
    "queries that grow": (
        "mistral3",
        {"text_config.rope_parameters.original_max_position_embeddings": 8}
        | {"text_config.max_position_embeddings": 128},
    ),
    "Mistral Small": (
        "mistral3",
        {"text_config.model_type": "mistral", "text_config.rope_parameters": None}
        | {"multimodal_projector_bias": True, "projector_hidden_act": "silu", **_OTHER_BASE},
    ),
    "Qwen2.5-VL, tied and scaled": (
        "qwen2_5_vl",
        {"tie_word_embeddings": True, "rope_scaling": _LINEAR | {"mrope_section": [1, 1, 1]}},
    ),
    "square experts": ("qwen3_vl_moe_tp2", {"text_config.moe_intermediate_size": 18}),
    "GLM with other settings": ("glm4v_moe", {"vision_config.rms_norm_eps": 0.1, **_OTHER_BASE}),
    "Gemma 3 with another epsilon": ("gemma3", {"vision_config.layer_norm_eps": 0.1}),
    "Gemma 4 31B": ("gemma4", _SEES_BOTH_WAYS | _OTHER_BASE),
    "Gemma 4 with another epsilon": ("gemma4", {"text_config.rms_norm_eps": 0.1}),
    "Gemma 4 26B": ("gemma4", {"text_config": _config_of("gemma4_text_moe"), **_SEES_BOTH_WAYS}),
    "Gemma 4 E2B": (
        "gemma4",
        {"text_config": _config_of("gemma4_text_per_layer"), "audio_config": _AUDIO}
        | {"text_config.pad_token_id": 9, "text_config.vocab_size": 128},
    ),
}


def saved_by_transformers(name, changes, folder):
    config = _config_of(name)
    for path, value in copy.deepcopy(changes).items():
        *parents, key = path.split(".")
        functools.reduce(dict.get, parents, config)[key] = value
    config = transformers.AutoConfig.for_model(**config)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    models.randomised(model).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("case", TOWER_CASES)
def test_other_models_with_a_tower_go_both_ways(case, tmp_path, out, bridge_engine):
    name, changes = TOWER_CASES[case]
    source, inputs = (
        saved_by_transformers(name, changes, tmp_path / "hf"),
        SAMPLES[name] / "logits.safetensors",
    )
    expected = models.logits_for(source, inputs)
    found = bridge_engine("logits_for", call=bridge_call(source, out), inputs=inputs)
    # Gemma 4 does not scale its attention down. On these random weights, a change in the last
    # bit of each moves transformers' own logits by up to 1e-4.
    assert models.error(found, expected) < (1e-4 if name == "gemma4" else TOLERANCE)

    (out / "release/weightferry.json").unlink()
    weightferry.convert(out, tmp_path / "back")
    assert models.error(models.logits_for(tmp_path / "back", inputs), expected) < TOLERANCE
    assert weightferry.diff(source, tmp_path / "back").settings == []
