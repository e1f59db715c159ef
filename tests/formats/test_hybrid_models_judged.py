"""Megatron-LM loads rank files of delta nets and Mamba layers, and trains for a step."""

import numpy as np
import pytest
from judges import Judge
from support import models, samples
from support.training import TOLERANCE

import weightferry

IDS = [token % 90 for token in models.IDS]  # the samples have no more


@pytest.mark.parametrize(
    ("name", "script", "ranks", "layout"),
    [
        ("qwen3_5_text_tp2", "pretrain_gpt.py", 4, {"tp": 2, "pp": 2}),
        ("qwen3_next_ep2", "pretrain_gpt.py", 2, {"ep": 2}),
        ("nemotron_h_latent_moe", "pretrain_hybrid.py", 2, {"tp": 2}),
        ("nemotron_h_mixed", "pretrain_hybrid.py", 4, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}),
    ],
)
def test_rank_files_give_the_logits_of_transformers_and_come_back(
    name, script, ranks, layout, saved, tmp_path, out, megatron
):
    sample = samples.folders("families").get(name)
    source = sample / "expected_hf" if sample else saved(name)
    report = weightferry.convert(source, out, "megatron-torch", dtype="float32", **layout)
    printed, _, flags = report.how_to_load.partition(" ")
    assert printed == script
    megatron("validate", flags=flags, world_size=ranks)
    expected = np.array(models.logits(source, IDS))
    found = np.array(megatron("train", flags=flags, ids=IDS, ranks=ranks)["logits"])
    assert models.error(found[:, : expected.shape[-1]], expected) < TOLERANCE

    megatron("resave", flags=f"{flags} --save {tmp_path / 'run'} --save-interval 1", ranks=ranks)
    weightferry.convert(tmp_path / "run", tmp_path / "back", base=source, dtype="bfloat16")
    compared = weightferry.diff(source, tmp_path / "back")
    assert (compared.settings, compared.weights) == ([], [])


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
