"""Granite's multipliers go into the weights for other formats, and never apply twice."""

import pytest
import torch
from support import adapters, models

import weightferry

RELEASED = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.0078125,
    "logits_scaling": 6.0,
}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    return models.save(folder, "granite", dtype=torch.float32, mlp_bias=True, **RELEASED)


@pytest.mark.parametrize("to", ["megatron", "nemo", "cerebras"])
@pytest.mark.parametrize("restored_by", ["weightferry.json", "base"])
def test_it_comes_back_as_a_granite_with_the_same_logits(to, restored_by, granite, tmp_path, out):
    report = weightferry.convert(granite, there := tmp_path / "there", to)
    assert any("residual_scale is multiplied in" in note for note in report.notes)
    if restored_by == "base":
        next(there.rglob("weightferry.json")).unlink()
    weightferry.convert(there, out, base=granite if restored_by == "base" else None)
    assert models.config(out)["model_type"] == "granite"
    assert models.error(models.logits(out), models.logits(granite)) < 1e-5


def test_it_can_be_written_as_a_llama(granite, out):
    weightferry.convert(granite, out, model="llama")
    assert models.config(out)["model_type"] == "llama"
    assert models.error(models.logits(out), models.logits(granite)) < 1e-5


def test_absent_multipliers_mean_what_they_do_to_transformers(copy_of, out):
    models.edit_config(source := copy_of("granite"), *RELEASED)
    weightferry.convert(source, out, model="llama")
    assert models.error(models.logits(out), models.logits(source)) < 1e-5


@pytest.mark.parametrize("known_by", ["weightferry.json", "base"])
def test_an_adapter_of_the_original_is_not_merged_into_scaled_weights(
    known_by, granite, tmp_path, out
):
    weightferry.convert(granite, run := tmp_path / "run", "megatron")
    if base := granite if known_by == "base" else None:
        next(run.rglob("weightferry.json")).unlink()
    adapters.train(granite, lora := tmp_path / "lora", target_modules=["down_proj"])
    with pytest.raises(weightferry.RefusedError, match=r"residual_scale multiplied.*lora_base"):
        weightferry.convert(run, out, lora=lora, base=base)

    expected = adapters.train(granite, lora, target_modules=["q_proj", "v_proj"])  # not scaled
    weightferry.convert(run, out, lora=lora, base=base)
    assert models.error(models.logits(out), expected) < 1e-5


def test_the_ways_out_compute_what_peft_does(granite, tmp_path, out):
    expected = adapters.train(granite, lora := tmp_path / "lora")
    weightferry.convert(granite, out, lora=lora)
    assert models.error(models.logits(out), expected) < 1e-5

    weightferry.convert(granite, run := tmp_path / "run", "megatron")
    weightferry.convert(run, export := tmp_path / "export")
    expected = adapters.train(export, lora)
    weightferry.convert(run, out, lora=lora, accept=["lora_base"], overwrite=True)
    assert models.error(models.logits(out), expected) < 1e-5
