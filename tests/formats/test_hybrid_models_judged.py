"""Megatron-Bridge's adapters on delta nets and Mamba layers."""

import pytest
from judges import Judge
from support import adapters, models, samples
from support.training import TOLERANCE

import weightferry

IDS = [token % 90 for token in models.IDS]  # the samples have no more


@pytest.fixture(scope="module")
def bridge_adapting():
    with Judge("bridge_hybrid_adapters") as judge:
        yield judge


@pytest.mark.parametrize("name", ["qwen3_5_text", "nemotron_h"])
def test_an_adapter_of_bridge_merges_to_its_logits(name, tmp_path, out, bridge_adapting):
    source = samples.folders("families")[name] / "expected_hf"
    weightferry.convert(source, tmp_path / "base", "megatron", dtype="float32")
    expected = bridge_adapting(
        "adapt",
        weights=tmp_path / "base/release",
        destination=tmp_path / "adapter",
        ids=IDS,
        ranks=2,
        dim=4,
        target_modules=["in_proj", "out_proj", "linear_qkv", "linear_fc1"],
    )
    weightferry.convert(source, out, "hf", lora=tmp_path / "adapter", dtype="float32")
    assert models.error(expected, models.logits(source, IDS)) > 0.01
    assert models.error(expected, models.logits(out, IDS)) < TOLERANCE


@pytest.mark.parametrize("name", ["ernie4_5_moe", "minimax_m2_tp2", "qwen3_5_moe_text_ep2"])
def test_an_adapter_is_named_for_its_own_family(name, tmp_path, out, bridge_adapting, monkeypatch):
    monkeypatch.setattr(models, "IDS", IDS)
    source = samples.folders("families")[name] / "expected_hf"
    weightferry.convert(source, tmp_path / "base", "megatron", dtype="float32")
    places = {"weights": tmp_path / "base/release", "destination": tmp_path / "adapter"}
    expected = bridge_adapting("adapt", ids=IDS, dim=4, **places)
    weightferry.convert(tmp_path / "adapter", out)
    assert models.error(expected, adapters.logits(source, out)) < TOLERANCE
