"""torchtitan's checkpoints, which record no setting."""

import json
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from support import models, native, samples
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import weightferry
from weightferry import RefusedError, UsageError, WeightferryError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
LLAMA, MOE = "torchtitan_llama3_final", "torchtitan_qwen3_moe"


def resaved(name, folder, change, *, weights_only=True):
    """The sample's weights, as `change` gives them, in a run of their own."""
    folder.mkdir()
    dcp_to_torch_save(native.sample(name) / "checkpoint/step-2", folder / "whole.pt")
    state = torch.load(folder / "whole.pt", weights_only=False)
    if weights_only:
        state = {key: value for key, value in state.items() if re.match("tok|layers|norm|lm", key)}
    dcp.save(change(state), checkpoint_id=folder / "checkpoint/step-5", no_dist=True)
    return folder


@pytest.mark.parametrize("name", ["torchtitan_llama3", LLAMA, "torchtitan_qwen3", MOE])
@pytest.mark.parametrize(("part", "option"), [("", "base"), ("step-2", "config")])
def test_a_sample_gives_its_model(name, part, option, out):
    expected = native.sample(name) / "expected_hf"
    given = {option: expected if option == "base" else expected / "config.json"}
    report = weightferry.convert(native.sample(name) / "checkpoint" / part, out, **given)
    assert report.source_format == "torchtitan"
    native.assert_same_model(out, expected)
    assert models.config(out)["model_type"] == models.config(expected)["model_type"]
    if name != MOE:  # whose `expected_hf` has its experts fused
        models.assert_same_weights(out, expected)


def test_megatron_gets_what_it_gets_from_the_hugging_face_model(tmp_path, out):
    expected = native.sample(LLAMA) / "expected_hf"
    weightferry.convert(native.sample(LLAMA) / "checkpoint", out, "megatron", base=expected)
    weightferry.convert(expected, tmp_path / "direct", "megatron")
    weights = "release/__0_0.distcp"
    assert (out / weights).read_bytes() == (tmp_path / "direct" / weights).read_bytes()


def test_every_step_of_a_run(tmp_path, out):
    run, expected = tmp_path / "outputs", native.sample(LLAMA) / "expected_hf"
    for step in (2, 10):
        shutil.copytree(native.sample(LLAMA) / "checkpoint/step-2", run / f"checkpoint/step-{step}")
    weightferry.convert(run, out, base=expected, iteration="all")
    for step in (2, 10):
        models.assert_same_weights(out / f"step-{step}", expected)


def test_the_names_of_release_0_2(tmp_path, out):
    def renamed(key):
        key = key.replace("qkv_linear.", "").replace("routed_experts.inner_experts", "experts")
        key = key.replace("lm_head", "output").replace(".0.", ".0._checkpoint_wrapped_module.")
        return key.removesuffix("_EFD").removesuffix("_EDF").removesuffix("_E")

    counts = {"layers.0.moe.tokens_per_expert": torch.ones(4)}
    run = resaved(MOE, tmp_path / "run", lambda w: {renamed(k): v for k, v in w.items()} | counts)
    weightferry.convert(run, out, base=native.sample(MOE) / "expected_hf")
    native.assert_same_model(out, native.sample(MOE) / "expected_hf")


def test_a_trained_expert_bias_stops_the_run_until_it_is_accepted(tmp_path, out):
    bias = {"layers.1.moe.expert_bias_E": torch.tensor([0.001, -0.001, 0, 0])}
    run, base = (
        resaved(MOE, tmp_path / "run", lambda w: w | bias),
        native.sample(MOE) / "expected_hf",
    )
    with pytest.raises(WeightferryError, match=r"layers.1.moe.expert_bias_E is not zero"):
        weightferry.convert(run, out, base=base)
    assert not out.exists()
    with pytest.raises(WeightferryError, match="expert_bias"):
        weightferry.load_transformers(run, base=base)
    report = weightferry.convert(run, out, base=base, accept=["expert_bias"])
    assert any("other experts than in training" in note for note in report.notes)
    native.assert_same_model(out, base)


def test_without_a_config_the_error_says_where_to_get_one(out):
    with pytest.raises(UsageError, match=r"saves no config.*--base.*--config"):
        weightferry.convert(native.sample(LLAMA) / "checkpoint", out)


def test_the_factor_of_llama_3_2_is_not_assumed(tmp_path, out):
    rope = models.config(native.sample(LLAMA) / "expected_hf")["rope_parameters"]
    base = native.base(LLAMA, tmp_path / "base", rope_parameters=rope | {"factor": 32.0})
    run = native.sample(LLAMA) / "checkpoint"
    with pytest.raises(RefusedError, match="stock Llamas train with 8"):
        weightferry.convert(run, out, base=base)
    weightferry.convert(run, out, base=base, set={"rope_scaling_factor": 8})
    assert models.settings(out)["rope_parameters"] == rope


def test_a_config_without_the_scaling_of_the_stock_llamas_has_two_readings(tmp_path):
    scaled = models.config(native.sample(LLAMA) / "expected_hf")["rope_parameters"]
    plain = {"rope_type": "default", "rope_theta": scaled["rope_theta"]}
    base = native.base(LLAMA, tmp_path / "base", rope_parameters=plain)
    run = native.sample(LLAMA) / "checkpoint"
    with pytest.raises(RefusedError, match=r"--set rope_scaling_factor=8.*--accept rope_scaling"):
        weightferry.convert(run, tmp_path / "refused", base=base)
    weightferry.convert(run, tmp_path / "stock", base=base, set={"rope_scaling_factor": 8})
    weightferry.convert(run, tmp_path / "own", base=base, accept=["rope_scaling"])
    assert models.settings(tmp_path / "stock")["rope_parameters"] == scaled
    assert models.settings(tmp_path / "own")["rope_parameters"] == plain


def test_the_config_of_another_family_is_refused(tmp_path, out):
    base = native.base(LLAMA, tmp_path / "base", model_type="granite", logits_scaling=4.0)
    with pytest.raises(RefusedError, match="describes another model"):
        weightferry.convert(native.sample(LLAMA) / "checkpoint", out, base=base)


def test_the_config_records_the_type_of_the_weights(tmp_path, out):
    base = native.base(LLAMA, tmp_path / "base", dtype="bfloat16")
    weightferry.convert(native.sample(LLAMA) / "checkpoint", out, config=base / "config.json")
    assert json.loads((out / "config.json").read_text())["torch_dtype"] == "float32"
    assert load_file(out / "model.safetensors")["model.norm.weight"].dtype == torch.float32


def test_a_missing_rank_is_named(tmp_path, out):
    run = native.copy("torchtitan_llama3", tmp_path / "run")
    (run / "step-2/__2_0.distcp").unlink()
    with pytest.raises(WeightferryError, match=r"__2_0\.distcp"):
        weightferry.convert(run, out, base=native.sample("torchtitan_llama3") / "expected_hf")


@pytest.mark.parametrize("name", ["torchtitan_llama3", "torchtitan_qwen3", MOE])
def test_the_optimizer_state(name):
    sample = native.sample(name)
    state = weightferry.open(sample / "checkpoint", base=sample / "expected_hf").training_state
    adamw, settings = samples.about(sample)["adamw"], state.settings
    assert (state.step, settings.iteration, settings.decays_vectors) == (2, 2, True)
    assert {key: getattr(settings, key) for key in adamw} == adamw | {"betas": (0.9, 0.95)}
    if not (file := sample / "expected_optimizer.safetensors").exists():
        pytest.skip("only the full set of samples has the expected state")
    expected = load_file(file)
    for key in [key for key in expected if re.search("experts.(gate_up|down)_proj", key)]:
        prefix, _, fused = key.rpartition(".")
        for number, expert in enumerate(expected.pop(key)):
            parts = fused.removesuffix("_proj").split("_")
            for part, tensor in zip(parts, expert.chunk(len(parts)), strict=True):
                expected[f"{prefix}.{number}.{part}_proj.weight"] = tensor
    slots = {key.partition("/")[0] for key in expected}
    found = {f"{slot}/{n}": weight for slot in slots for n, weight in state.slots[slot].items()}
    assert found.keys() == expected.keys()
    assert all((found[key].numpy() == expected[key].numpy()).all() for key in found)


def test_the_last_step_has_no_optimizer_state():
    sample = native.sample(LLAMA)
    assert not weightferry.open(sample / "checkpoint", base=sample / "expected_hf").training_state


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"optimizer.state.norm.weight.momentum_buffer": torch.ones(32)}, "not plain AdamW"),
        ({"optimizer.state.another.exp_avg": torch.ones(3)}, "fits no weight"),
    ],
)
def test_state_that_cannot_be_mapped_is_refused(change, problem, tmp_path, out):
    name = "torchtitan_llama3"
    run = resaved(name, tmp_path / "run", lambda state: state | change, weights_only=False)
    base = native.sample(name) / "expected_hf"
    with pytest.raises(RefusedError, match=problem):
        weightferry.convert(run, out, "megatron", base=base, training_state=True)
    weightferry.convert(run, out, "megatron", base=base)


def test_a_qwen3_trains_without_the_configs_yarn(tmp_path):
    sample = native.sample("torchtitan_qwen3")
    base = shutil.copytree(sample / "expected_hf", tmp_path / "base")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    models.edit_config(base, rope_parameters=models.config(base)["rope_parameters"] | yarn)
    with pytest.raises(RefusedError, match=r"--set rope_scaling=null.*--accept rope_scaling"):
        weightferry.open(sample / "checkpoint", base=base)
    trained = weightferry.open(sample / "checkpoint", base=base, set={"rope_scaling": None})
    assert trained.architecture.rope_scaling is None
