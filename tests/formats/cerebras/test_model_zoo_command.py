"""The Model Zoo's command lines, and converting a config alone."""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from support import cerebras, models
from support.command import run

import weightferry
from weightferry import RefusedError

PUBLIC_PARAMS = sorted((Path(__file__).parents[4] / "shared/configs/cerebras").glob("*.yaml"))


def test_there_and_back_with_their_names(llama, saved, out):
    before = models.contents(llama)
    there = (
        *("convert", llama / "model.safetensors", "--config", llama / "config.json"),
        *("--model", "llamaV2", "--src-fmt", "hf", "--tgt-fmt", "cs-2.3", "--no-progress-bar"),
    )
    run(*there)
    after = models.contents(llama)
    assert after.keys() - before.keys() == {"model_to_cs-2.3.mdl", "config_to_cs-2.3.yaml"}
    assert before.items() <= after.items()
    assert "--overwrite" in run(*there, status=2).stderr
    assert weightferry.open(llama).format == "hf"

    run(
        *("convert", llama / "model_to_cs-2.3.mdl", "--config", llama / "config_to_cs-2.3.yaml"),
        *("--model", "llama", "--src-fmt", "cs-auto", "--tgt-fmt", "hf", "--output-dir", out),
        *("--hf-shard-size", "50KB", "--export-safetensors"),
    )
    assert (out / "model_to_cs-2.3_to_hf/model.safetensors.index.json").exists()
    models.assert_same_weights(out / "model_to_cs-2.3_to_hf", saved("llama"))


def test_unmatched_keys_and_a_config_that_lies_elsewhere(llama, out, tmp_path):
    models.edit_weights(llama, {"value_head.weight": torch.ones(3)})
    config = (llama / "config.json").rename(tmp_path / "mine.json")
    command = (
        *("convert", llama / "model.safetensors", "--config", config, "--output-dir", out),
        *("--model", "llama", "--src-fmt", "hf", "--tgt-fmt", "cs-current"),
    )
    assert "value_head.weight" in run(*command, status=2).stderr
    assert not out.exists()
    run(*command, "--drop-unmatched-keys")
    assert sorted(os.listdir(out)) == ["mine_to_cs-2.10.yaml", "model_to_cs-2.10.mdl"]


def test_convert_config_writes_what_convert_would(llama, out):
    command = "convert-config", llama / "config.json", "--model", "llama", "--src-fmt", "hf"
    run(*command, "--tgt-fmt", "cs-2.5")
    weightferry.convert(llama, out, "cs-2.5")
    written = llama / "config_to_cs-2.5.yaml"
    assert written.read_text() == (out / "params.yaml").read_text()
    written.write_text("# mine")
    assert "exists" in run(*command, "--tgt-fmt", "cs-2.5", status=2).stderr
    assert written.read_text() == "# mine"


def test_list_and_their_spellings_stay_out_of_the_help():
    assert "mixtral-headless" in run("list", "Mixtral", "--hide-notes").stdout
    assert "convert-config" not in run("--help").stdout
    assert "-fmt" not in run("convert", "--help").stdout


@pytest.mark.parametrize("route", [*itertools.permutations(["cs-2.3", "megatron", "nemo"], 2)])
def test_a_config_passes_between_any_two_formats(route, saved, tmp_path):
    file = saved("mixtral") / "config.json"
    for target in (*route, "hf"):
        config = weightferry.convert_config(file, target)
        (file := tmp_path / config.name).write_text(config.text)
    original, result = models.settings(saved("mixtral")), models.settings(tmp_path)
    for key in ("model_type", "vocab_size", "head_dim", "num_local_experts", "rope_parameters"):
        assert result[key] == original[key]


def test_a_config_alone_says_that_mup_needs_other_weights():
    config = weightferry.convert_config(cerebras.sample("cs21_mup_old") / "checkpoint/params.yaml")
    assert json.loads(config.text)["tie_word_embeddings"] is False
    assert any("embedding_scale" in note for note in config.notes)


@pytest.mark.parametrize("file", PUBLIC_PARAMS, ids=lambda file: file.stem)
def test_the_model_zoos_own_params(file, tmp_path):
    release = "cs-" + ".".join(file.name.split(".")[:2])
    if "sink" in file.name:
        with pytest.raises(RefusedError, match="attention_sink_tokens"):
            weightferry.convert_config(file, source_format=release)
        return
    direct = weightferry.convert_config(file, source_format=release)
    (newest := tmp_path / "params.yaml").write_text(
        weightferry.convert_config(file, "cs-2.10").text
    )
    assert weightferry.convert_config(newest).text == direct.text
