"""What is refused, kept or left out when a model has a tower."""

import json
import shutil

import pytest
from support import samples

import weightferry
from weightferry import DamagedError, RefusedError


@pytest.fixture
def edited(tmp_path):
    """A sample's Hugging Face folder, with a change to one part of its config."""

    def copy(name, part=None, **changes):
        folder = shutil.copytree(samples.folders("families")[name] / "expected_hf", tmp_path / name)
        config = json.loads((folder / "config.json").read_text())
        (config[part] if part else config).update(changes)
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return copy


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_scaling_that_bridge_would_ignore_stops(edited, out):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    source = edited("qwen3_vl", "text_config", rope_parameters=rope | {"mrope_section": [4, 2, 2]})
    with pytest.raises(RefusedError, match="--accept rope_scaling"):
        weightferry.convert(source, out, "megatron")


def test_an_activation_that_bridge_would_ignore_stops(edited, out):
    with pytest.raises(RefusedError, match="--text-only"):
        weightferry.convert(edited("qwen3_vl", "vision_config", hidden_act="relu"), out, "megatron")


@pytest.mark.parametrize(
    ("name", "part", "change", "setting"),
    [
        ("qwen2_5_vl", "vision_config", {"window_size": 4}, "window_size"),
        (
            "qwen2_5_vl",
            None,
            {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 0]}},
            "mrope_section",
        ),
        ("gemma4", "text_config", {"use_bidirectional_attention": "vision"}, "bidirectional"),
        ("qwen3_5", None, {"image_token_id": 7}, "image_token_id"),
    ],
)
def test_diff_sees_a_setting_that_only_an_image_shows(name, part, change, setting, edited):
    checkpoint = samples.folders("families")[name] / "checkpoint"
    (found,) = weightferry.diff(checkpoint, edited(name, part, **change)).settings
    assert setting in found.name


def test_nothing_in_a_config_becomes_code_for_bridge(edited, out):
    source = edited("qwen2_5_vl", "vision_config", extra={"_target_": "builtins.print"})
    weightferry.convert(source, out, "megatron")
    assert "builtins" not in (out / "release/run_config.yaml").read_text()

    source = edited("mistral3", "vision_config", hidden_act="${oc.env:HOME}")
    with pytest.raises(DamagedError, match="hidden_act"):
        weightferry.convert(source, out / "other", "megatron")


def test_a_tie_that_is_stated_only_outside_the_text_config_is_kept(edited, out):
    source = edited("qwen3_5", "text_config", tie_word_embeddings=None)
    weightferry.convert(source, out)
    assert config_of(out)["tie_word_embeddings"] is True


def test_a_folder_without_the_tensors_of_its_tower_is_a_language_model(edited, tmp_path, out):
    source = edited("qwen2_5_vl")
    weightferry.convert(source, tmp_path / "text", text_only=True)
    shutil.copy(tmp_path / "text/model.safetensors", source)
    report = weightferry.convert(source, out)
    assert any("no tensor of one" in note for note in report.notes)
    assert config_of(out)["model_type"] == "qwen2"


def test_another_class_of_a_multimodal_model_keeps_its_class(edited, out):
    weightferry.convert(edited("qwen3_vl", architectures=["Qwen3VLModel"]), out)
    assert config_of(out)["architectures"] == ["Qwen3VLModel"]


def test_an_export_says_how_to_get_its_processor(edited, tmp_path, out):
    checkpoint, base = samples.folders("families")["gemma3"] / "checkpoint", edited("gemma3")
    assert any("no processor" in note for note in weightferry.convert(checkpoint, out).notes)
    (base / "preprocessor_config.json").write_text("{}")
    report = weightferry.convert(checkpoint, tmp_path / "whole", base=base)
    assert "preprocessor_config.json" in report.side_files
    assert not any("no processor" in note for note in report.notes)
