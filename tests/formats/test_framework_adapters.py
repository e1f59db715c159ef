"""NeMo 2 and Megatron-Bridge write each adapter and run it. peft and our merge must agree."""

import shutil

import pytest
import torch
import yaml
from judges import NEMO_PYTHON, Judge
from safetensors.torch import load_file
from support import adapters, models, samples
from support.sizes import LLAMA3

import weightferry
from weightferry import RefusedError

TOLERANCE = 1e-5
CANONICAL = "canonical_lora.CanonicalLoRA"
FUSED = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
LATENT = [f"linear_{name}_proj" for name in ("q_down", "q_up", "kv_down", "kv_up")]


@pytest.fixture(scope="module")
def judges():
    with Judge("nemo_adapters", python=NEMO_PYTHON) as nemo, Judge("bridge_adapters") as bridge:
        yield {"nemo": nemo, "bridge": bridge}


@pytest.fixture
def train(judges, tmp_path):
    def train(framework, recipe, **settings):
        base = start = models.save(tmp_path / "base", recipe, dtype=torch.float32, vocab_size=104)
        if framework == "nemo":
            weightferry.convert(base, start := tmp_path / "start", "nemo")
        lora = tmp_path / "lora"
        found = judges[framework](
            "adapt", base=start, destination=lora, ids=models.IDS, dim=6, alpha=9, **settings
        )
        assert models.error(found, models.logits(base)) > 0.01
        return base, lora, found

    return train


@pytest.mark.parametrize(
    ("framework", "recipe", "settings"),
    [
        ("nemo", "qwen3", {}),
        ("nemo", "qwen3_moe", {}),
        ("nemo", "scout_text", {}),
        ("bridge", "llama", {"ranks": 2, "target_modules": [*FUSED, "output_layer"]}),
        ("bridge", "llama", {"ranks": 2, "kind": CANONICAL}),
        ("bridge", "qwen3_moe", {"normalize_moe_lora": True}),
        ("bridge", "deepseek_v3", {"target_modules": [*LATENT, "linear_proj"]}),
    ],
)
def test_both_routes_compute_what_the_framework_did(framework, recipe, settings, train, tmp_path):
    base, lora, theirs = train(framework, recipe, **settings)
    weightferry.convert(base, tmp_path / "merged", lora=lora)
    assert models.error(theirs, models.logits(tmp_path / "merged")) < TOLERANCE
    summary = weightferry.open(lora).adapter
    assert (summary.rank, summary.alpha) == (6, 9)
    assert "linear_proj" in summary.targets

    weightferry.convert(lora, tmp_path / "peft", verify=True)
    assert models.error(theirs, adapters.logits(base, tmp_path / "peft")) < TOLERANCE
    weightferry.convert(base, tmp_path / "again", lora=tmp_path / "peft")
    assert models.error(theirs, models.logits(tmp_path / "again")) < TOLERANCE


def test_an_adapter_trained_with_scales_in_the_weights_fits_the_original(train, tmp_path):
    base, lora, theirs = train("nemo", "granite")
    weightferry.convert(base, tmp_path / "merged", lora=lora)
    assert models.error(theirs, models.logits(tmp_path / "merged")) < TOLERANCE
    with pytest.raises(RefusedError, match="--base"):
        weightferry.convert(lora, tmp_path / "peft")
    weightferry.convert(lora, tmp_path / "peft", base=base)
    assert models.error(theirs, adapters.logits(base, tmp_path / "peft")) < TOLERANCE


def test_nemo_canonical_attention_is_refused(train, out):
    base, lora, _ = train("nemo", "llama_square", kind="CanonicalLoRA")
    with pytest.raises(RefusedError, match="end to end"):
        weightferry.convert(base, out, lora=lora)


def test_what_does_not_belong_to_the_model_is_refused(train, tmp_path, out):
    base, lora, _ = train("bridge", "llama")
    for name, value in (("num_hidden_layers", 5), ("hidden_size", 64)):
        with pytest.raises(RefusedError, match="Name the model that the adapter was trained on"):
            weightferry.convert(models.save(tmp_path / name, **{name: value}), out, lora=lora)
    with pytest.raises(RefusedError, match="--accept rope_theta"):
        weightferry.convert(base, out, lora=lora, set={"rope_theta": 1e6})

    dora = shutil.copytree(lora, tmp_path / "dora")
    (file,) = dora.rglob("run_config.yaml")
    config = yaml.safe_load(file.read_text())
    config["peft"]["_target_"] = "megatron.bridge.peft.dora.DoRA"
    file.write_text(yaml.safe_dump(config))
    with pytest.raises(RefusedError, match="DoRA"):
        weightferry.convert(dora, out)


def test_an_adapter_with_a_prediction_layer_fits_a_base_without_one(judges, tmp_path, out):
    base = models.save(tmp_path / "base", "deepseek_v3", dtype=torch.float32, vocab_size=104)
    models.add_prediction_layer(whole := shutil.copytree(base, tmp_path / "whole"))
    weightferry.convert(whole, start := tmp_path / "start", "nemo")
    lora = tmp_path / "lora"
    theirs = judges["nemo"]("adapt", base=start, destination=lora, ids=models.IDS, dim=6, alpha=9)
    report = weightferry.convert(base, out, lora=lora)
    assert any("prediction layers" in part for part in report.left_behind)
    assert models.error(theirs, models.logits(out)) < TOLERANCE


def test_bridges_adapter_under_expert_tensor_parallelism_gives_bridges_logits(tmp_path):
    sample = samples.folders("forks")["bridge_expert_lora_etp2"]
    theirs = load_file(sample / "logits.safetensors")
    weightferry.convert(sample / "checkpoint", tmp_path / "peft", base=sample / "base")
    for name, lora in (("direct", sample / "checkpoint"), ("by_peft", tmp_path / "peft")):
        weightferry.convert(sample / "base", tmp_path / name, lora=lora, dtype="float32")
        found = models.logits(tmp_path / name, theirs["input_ids"][0])
        assert models.error(found, theirs["logits"][0].numpy()) < 1e-5


def test_expert_tensor_parallelism_of_another_release_stops_the_merge(tmp_path):
    sample = samples.folders("forks")["bridge_expert_lora_etp2"]
    adapter = shutil.copytree(sample / "checkpoint", tmp_path / "adapter")
    file = next(adapter.rglob("run_config.yaml"))
    file.write_text(file.read_text().replace("  sequence_parallel_input_regather: false\n", ""))
    name = "expert_tensor_parallel_size"
    with pytest.raises(RefusedError, match=f"--accept {name}"):
        weightferry.open(sample / "base", lora=adapter)
    assert not weightferry.open(sample / "base", lora=adapter, accept=[name]).refusals


def test_nemo_trains_an_adapter_on_llama_4_without_its_scaling(judges, tmp_path, out):
    base = models.save(tmp_path / "base", "scout_text", dtype=torch.float32, rope_scaling=LLAMA3)
    weightferry.convert(base, start := tmp_path / "start", "nemo", accept=["rope_scaling"])
    lora = tmp_path / "lora"
    theirs = judges["nemo"]("adapt", base=start, destination=lora, ids=models.IDS, dim=6, alpha=9)
    with pytest.raises(RefusedError, match="--set rope_scaling=null"):
        weightferry.convert(base, out, lora=lora)
    weightferry.convert(base, out, lora=lora, set={"rope_scaling": None})
    assert models.error(theirs, models.logits(out)) < TOLERANCE
