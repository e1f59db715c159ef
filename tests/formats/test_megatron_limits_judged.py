"""Settings that Megatron or NeMo records and then ignores or rejects."""

import json
import shutil

import pytest
import torch
import yaml
from support import family_samples, models
from support.runs import as_trained, edit_args
from support.sizes import LLAMA3, YARN
from support.training import BRIDGE_LOADER, TOLERANCE, error_in, flags_of

import weightferry
from weightferry import RefusedError

LINEAR = {"rope_type": "linear", "factor": 4.0}
LONG_LLAMA3 = LLAMA3 | {"rope_theta": 5e6}  # so that it acts on a short text


def edited_sample(name, folder, rope=(), **changes):
    shutil.copytree(family_samples.by_name()[name] / "expected_hf", folder)
    config = models.config(folder)
    text = config.get("text_config", config)
    text.update(changes)
    if rope:
        text.setdefault("rope_parameters", text.pop("rope_scaling", None) or {}).update(rope)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def error_in_bridge(judge, output, name, reference):
    inputs = family_samples.by_name()[name] / "logits.safetensors"
    found = judge("logits_for", call=f"{BRIDGE_LOADER}('{output}/release')", inputs=inputs)
    return models.error(found, models.logits_for(reference, inputs))


@pytest.mark.parametrize(
    ("name", "rope"),
    [
        *((name, YARN) for name in ("glm4_moe", "qwen3_next", "qwen3_5_text", "minimax_m2_tp2")),
        *(("qwen4_exp_text", rope) for rope in (YARN, LLAMA3)),
        *((name, LINEAR) for name in ("qwen3_vl", "qwen3_5")),
    ],
)
def test_a_scaling_that_the_class_would_not_apply_stops_and_comes_back(name, rope, tmp_path, out):
    source = edited_sample(name, tmp_path / "hf", rope)
    with pytest.raises(RefusedError, match="--accept rope_scaling"):
        weightferry.convert(source, out, "megatron")
    weightferry.convert(source, out, "megatron", accept=["rope_scaling"])
    expected = weightferry.open(source).architecture.rope_scaling
    assert weightferry.open(out).architecture.rope_scaling == expected
    (out / "release/weightferry.json").unlink()
    assert weightferry.open(out).architecture.rope_scaling is None
    assert weightferry.open(out, base=source).architecture.rope_scaling == expected


@pytest.mark.parametrize(("name", "rope"), [("ernie4_5_moe", YARN), ("qwen3_5_text", LONG_LLAMA3)])
def test_another_layout_or_class_applies_the_scaling(name, rope, tmp_path, out, bridge_engine):
    source = edited_sample(name, tmp_path / "hf", rope)
    weightferry.convert(source, out, "megatron", dtype="float32")
    assert error_in_bridge(bridge_engine, out, name, source) < TOLERANCE


def test_experts_get_the_approximate_gelu_without_a_kernel(tmp_path, out, bridge_engine):
    source = edited_sample("olmoe", tmp_path / "hf", hidden_act="gelu_pytorch_tanh")
    weightferry.convert(source, out, "megatron", dtype="float32")
    assert error_in_bridge(bridge_engine, out, "olmoe", source) < TOLERANCE


def test_yarn_with_prediction_layers_is_loaded_by_bridge(tmp_path, out, bridge_engine):
    settings = {"rope_scaling": YARN, "partial_rotary_factor": 1.0}
    source = models.save(tmp_path / "hf", "glm4_moe", dtype=torch.float32, **settings)
    models.add_prediction_layer(source)
    report = weightferry.convert(source, out, "megatron")
    found = bridge_engine("logits", call=report.how_to_load, ids=models.IDS)
    assert models.error(found, models.logits(source)) < TOLERANCE


def test_a_run_with_yarn_is_exported_with_whole_heads_rotated(tmp_path, out, megatron):
    base = models.save(tmp_path / "base", "glm4_moe", dtype=torch.float32, rope_scaling=YARN)
    whole = {"partial_rotary_factor": 1.0}
    report = weightferry.convert(base, run := tmp_path / "run", "megatron-torch", set=whole)
    flags = f"{flags_of(report)} --rotary-percent 0.5"
    computed = megatron("logits", flags=flags, ids=models.IDS)
    edit_args(run, rotary_percent=0.5)
    # An import of an earlier release is still the original model.
    assert weightferry.open(run).architecture.partial_rotary_factor == 0.5
    weightferry.convert(as_trained(run), out, base=base)
    assert models.error(computed, models.logits(out)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("qwen3_vl", {"seq_len_interpolation_factor": 4.0}),
        ("qwen3_5_text", {"rope_scaling": True}),
        ("qwen4_exp_text", {"rope_scaling": True}),
    ],
)
def test_a_scaling_that_the_run_ignored_is_not_exported(name, fields, tmp_path):
    run = shutil.copytree(family_samples.by_name()[name] / "checkpoint", tmp_path / "run")
    (file,) = run.rglob("run_config.yaml")
    document = yaml.safe_load(file.read_text())
    file.write_text(yaml.safe_dump(document | {"model": document["model"] | fields}))
    assert weightferry.open(run).architecture.rope_scaling is None


@pytest.mark.parametrize("to", ["megatron", "nemo"])
def test_a_softmax_over_one_expert_stops_the_run(to, tmp_path, out, request):
    source = models.save(tmp_path / "hf", "qwen3_moe", dtype=torch.float32, num_experts_per_tok=1)
    with pytest.raises(RefusedError, match="--accept norm_topk_prob"):
        weightferry.convert(source, out, to)
    report = weightferry.convert(source, out, to, accept=["norm_topk_prob"])
    if to == "megatron":
        models.edit_config(source, norm_topk_prob=False)
        assert error_in(request.getfixturevalue("megatron"), report, source) < TOLERANCE


def test_nemos_experts_take_biases_only_on_qkv(tmp_path, out, nemo):
    source = models.save(tmp_path / "hf", "qwen3_moe", dtype=torch.float32, attention_bias=True)
    with pytest.raises(RefusedError, match="--accept attention_out_bias"):
        weightferry.convert(source, out, "nemo")
    weightferry.convert(source, out, "nemo", accept=["attention_out_bias"])
    lost = {k: torch.zeros_like(v) for k, v in models.weights(source).items() if "o_proj.bias" in k}
    models.edit_weights(source, lost)
    found = nemo("run", folder=out, ids=models.IDS)["logits"]
    assert models.error(found, models.logits(source)) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("glm5_next", "hidden_act", "gelu"),
        ("gemma3", "sliding_window", 3),
        ("deepseek_v4", "rms_norm_eps", 0.01),
    ],
)
def test_what_only_transformers_computes_stops_the_run(name, setting, value, tmp_path, out):
    source = edited_sample(name, tmp_path / "hf", **{setting: value})
    with pytest.raises(RefusedError, match=f"--accept {setting.removeprefix('rms_')}"):
        weightferry.convert(source, out, "megatron")


def test_a_window_of_one_image_is_enough(tmp_path, out, bridge_engine):
    source = edited_sample("gemma3", tmp_path / "hf", sliding_window=4)
    assert models.config(source)["mm_tokens_per_image"] == 4
    report = weightferry.convert(source, out, "megatron", dtype="float32")
    inputs = family_samples.by_name()["gemma3"] / "logits.safetensors"
    found = bridge_engine("logits_for", call=report.how_to_load, inputs=inputs)
    assert models.error(found, models.logits_for(source, inputs)) < TOLERANCE
