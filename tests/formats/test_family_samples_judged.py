"""Megatron-Bridge and transformers run what we make of each family's samples."""

import pytest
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
