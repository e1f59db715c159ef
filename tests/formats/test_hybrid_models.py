"""Models with delta nets or Mamba layers: their other layouts, and what is refused."""

import json
import shutil

import pytest
import yaml
from support import samples, slime_runs

import weightferry
from weightferry import DamagedError, RefusedError, UsageError
from weightferry.containers import safetensors
from weightferry.storage import locate

QWEN = "qwen3_5_text_tp2_v06"


def original(name):
    return samples.folders("families")[name] / "expected_hf"


def assert_same_model(first, second):
    found = weightferry.diff(first, second)
    assert (found.settings, found.weights) == ([], [])
    assert found.layers, "they were compared by name only"


def names_in(folder):
    return set(safetensors.read(locate(folder / "model.safetensors")))


def with_config(name, folder, *removed, **changes):
    file = shutil.copytree(original(name), folder) / "config.json"
    config = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: config[key] for key in config if key not in removed}))
    return folder


def with_run_config(name, folder, **changes):
    shutil.copytree(samples.folders("families")[name] / "checkpoint", folder)
    (file,) = folder.rglob("run_config.yaml")
    document = yaml.safe_load(file.read_text())
    document["model"] |= changes
    file.write_text(yaml.safe_dump(document))
    return folder


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_5_text_tp2", {"tp": 2, "pp": 2, "vp": 2}),
        ("qwen3_5_moe_text_ep2", {"tp": 2, "pp": 2, "ep": 2}),
        ("qwen3_next_ep2", {"ep": 2}),
        ("nemotron_h", {"tp": 2, "pp": 2}),
        ("nemotron_h_latent_moe", {"tp": 2, "pp": 3}),
    ],
)
def test_rank_files_come_back_without_our_record(name, layout, tmp_path, out):
    weightferry.convert(original(name), tmp_path / "run", "megatron-torch", **layout)
    (tmp_path / "run/release/weightferry.json").unlink()
    weightferry.convert(tmp_path / "run", out)
    assert names_in(out) == names_in(original(name))
    assert_same_model(original(name), out)


@pytest.mark.parametrize(
    ("name", "spec", "fused_name"),
    [(QWEN, "qwen3_5", "linear_qkv"), ("qwen3_next", "qwen3_next", "linear_qgkv")],
)
def test_slime_with_the_modules_of_transformers(name, spec, fused_name, tmp_path, out):
    run = slime_runs.with_modules_of_transformers(name, spec, tmp_path / "run", fused_name)
    with pytest.raises(DamagedError, match="size of the delta nets' key heads"):
        weightferry.convert(run, out)
    weightferry.convert(run, out, base=original(name))
    assert names_in(out) == names_in(original(name))
    assert_same_model(original(name), out)


@pytest.mark.parametrize("centred", [True, False])
def test_slime_must_say_how_it_stored_the_gated_norm(centred, tmp_path, out):
    run = slime_runs.with_keys_of_megatron(QWEN, tmp_path / "run", centred=centred)
    with pytest.raises(RefusedError, match="gains or those minus one"):
        weightferry.convert(run, out)
    weightferry.convert(run, out, set={"zero_centered_gated_norm": centred})
    assert_same_model(original(QWEN), out)


def test_a_prediction_layer_that_the_config_does_not_count_is_kept(tmp_path, out):
    release = with_config("qwen3_next_ep2", tmp_path / "release", "num_nextn_predict_layers")
    weightferry.convert(release, tmp_path / "run", "megatron")
    weightferry.convert(tmp_path / "run", out)
    assert "mtp.fc.weight" in names_in(out)
    assert names_in(out) == names_in(release)


@pytest.mark.parametrize(
    ("base", "model_type"),
    [("Qwen/Qwen3.5-35B-A3B", "qwen3_5_moe_text"), ("Qwen/Qwen3-Next-80B", "qwen3_next")],
)
def test_the_recorded_base_chooses_between_two_families_of_one_model(
    base, model_type, tmp_path, out
):
    metadata = {"hf_model_id": base}
    run = with_run_config("qwen3_next", tmp_path / "run", extra_checkpoint_metadata=metadata)
    weightferry.convert(run, out)
    assert json.loads((out / "config.json").read_text())["model_type"] == model_type
    assert_same_model(original("qwen3_next"), out)


def test_a_repeated_prediction_layer_is_one_layer(tmp_path, out):
    name = "nemotron_h_latent_moe"
    run = with_run_config(
        name, tmp_path / "run", mtp_num_layers=2, hybrid_layer_pattern="M*|E/*E/*E"
    )
    weightferry.convert(run, out)
    assert_same_model(original(name), out)


def test_nemotron_as_transformers_5_saves_its_config(tmp_path):
    source = with_config(
        "nemotron_h_latent_moe",
        tmp_path / "saved",
        "hybrid_override_pattern",
        "num_hidden_layers",
        layers_block_type=["linear_attention", "full_attention", "moe"],
        time_step_limit=[0.0, {"__float__": "Infinity"}],
    )
    assert_same_model(original("nemotron_h_latent_moe"), source)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"layer_norm_epsilon": 1e-6}, "mamba_norm_eps"),
        ({"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ({"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
    ],
)
def test_what_megatrons_mamba_would_ignore_stops_the_run(changes, named, tmp_path, out):
    with pytest.raises(RefusedError, match=named):
        weightferry.convert(with_config("nemotron_h", tmp_path / "in", **changes), out, "megatron")


@pytest.mark.parametrize(("name", "kind"), [(QWEN, "delta nets"), ("nemotron_h", "Mamba")])
def test_what_cannot_hold_the_model_says_so(name, kind, out):
    for target in ("nemo", "cerebras", "megatron-legacy"):
        with pytest.raises(RefusedError, match=kind) as refusal:
            weightferry.convert(original(name), out, target)
        assert "--accept" not in str(refusal.value)
    with pytest.raises(UsageError, match=kind):
        weightferry.convert(original(name), out, "megatron-torch", tp=3)


def test_the_plain_hybrid_class_may_have_pairs_of_layers_too(tmp_path, out):
    plain = "megatron.bridge.models.hybrid.model_config.BridgeHybridModelConfig"
    run = with_run_config("qwen3_5_text", tmp_path / "run", _target_=plain, hybrid_stack_spec=None)
    weightferry.convert(run, out)
    assert_same_model(original("qwen3_5_text"), out)


def test_a_tied_nemotron_is_exported_with_a_head_since_transformers_never_ties_it(tmp_path, out):
    source = with_config("nemotron_h", tmp_path / "tied", tie_word_embeddings=True)
    weightferry.convert(source, tmp_path / "run", "megatron", drop=["lm_head.weight"])
    weightferry.convert(tmp_path / "run", out)
    assert "lm_head.weight" in names_in(out)
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is False
