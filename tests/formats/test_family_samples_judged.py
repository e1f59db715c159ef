"""Megatron-Bridge and transformers run what we make of each family's samples."""

import pytest
from safetensors.numpy import load_file
from support import family_samples, models
from support.recipes import BRIDGE_RECIPES
from support.training import BRIDGE_LOADER, TOLERANCE

import weightferry

SAMPLES = family_samples.by_name()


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
    assert models.error(models.logits_for(out, inputs), load_file(inputs)["logits"][0]) < TOLERANCE


@pytest.mark.parametrize("name", family_samples.of_the_current_bridge())
def test_bridge_gives_the_logits_of_transformers(name, out, bridge_engine):
    source, inputs = SAMPLES[name] / "expected_hf", SAMPLES[name] / "logits.safetensors"
    found = bridge_engine("logits_for", call=bridge_call(source, out), inputs=inputs)
    assert models.error(found, models.logits_for(source, inputs)) < TOLERANCE


@pytest.mark.parametrize("recipe", BRIDGE_RECIPES)
def test_bridge_builds_the_model_of_a_recipe(recipe, saved, out, bridge_engine):
    found = bridge_engine("logits", call=bridge_call(saved(recipe), out), ids=models.IDS)
    assert models.error(found, models.logits(saved(recipe))) < TOLERANCE
