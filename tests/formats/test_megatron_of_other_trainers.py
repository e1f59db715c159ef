"""Megatron's weights as Megatron-FSDP, Megatron-DeepSpeed, verl, ms-swift and NeMo 1 save them."""

import re
import shutil
import tarfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from omegaconf import OmegaConf
from safetensors.torch import load_file
from support import models, native, runs, samples

import weightferry
from weightferry import DamagedError, RefusedError, UsageError

EMBEDDING = "embedding.word_embeddings.weight"
_SAMPLES = [name for name in samples.folders("trainers") if name.startswith("megatron_")]


@pytest.mark.parametrize("name", _SAMPLES)
def test_a_training_checkpoint_gives_its_model(name, out):
    weightferry.convert(native.sample(name) / "checkpoint", out)
    native.assert_same_model(out, native.sample(name) / "expected_hf")


@pytest.mark.parametrize("name", [name for name in _SAMPLES if "fsdp" not in name])
def test_float32_takes_the_masters_of_megatrons_optimizer(name, out):
    source = native.sample(name) / "checkpoint"
    report = weightferry.convert(source, out, dtype="float32", verify=True)
    assert any("float32 master weights" in note for note in report.notes)
    found, masters = models.weights(out), weightferry.open(source).training_state.slots["master"]
    assert all((found[key].numpy() == masters[key].numpy()).all() for key in masters)
    assert any(not torch.equal(weight, weight.bfloat16().float()) for weight in found.values())


def test_fsdp_dtensor_says_that_it_has_only_masters_and_names_a_missing_rank(tmp_path, out):
    step = native.copy("megatron_fsdp_dtensor", tmp_path / "run") / "iter_0000002"
    (step / "run_config.yaml").unlink()
    assert any("masters" in note for note in weightferry.open(step).notes)
    (step / "__1_0.distcp").unlink()
    with pytest.raises(weightferry.WeightferryError, match=r"__1_0\.distcp"):
        weightferry.convert(step.parent, out, iteration=2)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("verl_megatron_actor", "global_step_{}/actor"),
        ("ms_swift_args_without_sizes", "checkpoint-{}"),
    ],
)
def test_the_steps_of_verl_and_ms_swift(name, step, tmp_path, out):
    run, expected = tmp_path / "run", samples.folders("forks")[name] / "expected_hf"
    for number in (9, 250):
        runs.copy_sample(name, run / step.format(number))
    options = {} if name.startswith("verl") else {"base": expected}
    weightferry.convert(run, out, iteration="all", **options)
    for number in (9, 250):
        models.assert_same_weights(out / step.format(number).partition("/")[0], expected)
    next((run / step.format(9)).rglob("__0_0.distcp")).unlink()
    weightferry.open(run, **options)
    weightferry.open(run, iteration=250, **options)
    with pytest.raises(weightferry.WeightferryError, match=re.escape(step.format(9))):
        weightferry.open(run, iteration=9, **options)


@pytest.mark.parametrize("inner", ["", "model"])
@pytest.mark.parametrize("exported", [False, True])
def test_verls_weights_are_found_in_either_folder(inner, exported, tmp_path, out):
    expected = samples.folders("forks")["verl_megatron_actor"] / "expected_hf"
    root = runs.copy_sample("verl_megatron_actor", tmp_path / "run/global_step_5/actor" / inner)
    if exported:
        shutil.rmtree(root / "dist_ckpt")
        state = {f"optimizer.state.exp_avg.{EMBEDDING}": torch.ones(2)}
        with pytest.warns(UserWarning, match="single process"):
            dcp.save(state, checkpoint_id=root / "dist_ckpt")
        shutil.copy(expected / "model.safetensors", root / "huggingface")
    weightferry.convert(tmp_path / "run", out)
    models.assert_same_weights(out, expected)


def flat(state, prefix=""):
    found = {}
    for key, value in state.items():
        found |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return found


_DEEPSPEED = dict(samples.folders("megatron_deepspeed"))
_WRONG_ROPE = _DEEPSPEED.pop("new_llama_wrong_rope")


@pytest.mark.parametrize("name", [name for name in _DEEPSPEED if not name.endswith("pp2")])
def test_megatron_deepspeed_gives_a_model_with_the_forks_logits(name, out):
    report = weightferry.convert(_DEEPSPEED[name] / "checkpoint", out)
    assert report.source_format == "megatron-deepspeed"
    assert {tensor.dtype for tensor in models.weights(out).values()} == {torch.bfloat16}
    theirs = load_file(_DEEPSPEED[name] / "logits.safetensors")
    ours = models.logits(out, theirs["input_ids"][0])
    assert models.error(ours, theirs["logits"][0].numpy()) < 0.03  # it computed in bfloat16


def test_the_rope_that_only_the_fork_computes_stops_the_run(out):
    with pytest.raises(RefusedError, match="cosines of RoPE"):
        weightferry.convert(_WRONG_ROPE / "checkpoint", out)
    weightferry.convert(_WRONG_ROPE / "checkpoint", out, accept=["use_rotary_position_embeddings"])
    theirs = load_file(_WRONG_ROPE / "logits.safetensors")
    ours, logits = models.logits(out, theirs["input_ids"][0]), theirs["logits"][0].numpy()
    assert models.error(ours[:1], logits[:1]) < 0.03  # one token alone has no position
    assert models.error(ours, logits) > 0.2


def test_the_other_order_of_the_fused_rows_is_another_model(out):
    sample = _DEEPSPEED["new_gpt_tp2_zero1"]
    weightferry.convert(sample / "checkpoint", out, set={"qkv_by_head": True})
    theirs = load_file(sample / "logits.safetensors")
    assert (
        models.error(models.logits(out, theirs["input_ids"][0]), theirs["logits"][0].numpy()) > 0.2
    )


@pytest.mark.parametrize("name", _DEEPSPEED)
def test_float32_takes_zeros_masters(name, tmp_path, out):
    weightferry.convert(_DEEPSPEED[name] / "checkpoint", tmp_path / "ran")
    report = weightferry.convert(_DEEPSPEED[name] / "checkpoint", out, dtype="float32")
    has_masters = name != "old_llama_pipeline_tp2"  # which ran without ZeRO
    assert any("float32 master weights" in note for note in report.notes) == has_masters
    masters, factor = models.weights(out), 1 + 2**-12 * has_masters
    for key, weight in models.weights(tmp_path / "ran").items():
        assert torch.equal(masters[key], weight.float() * factor)


def test_float32_does_not_take_the_zero_masters_of_another_rank(tmp_path, out):
    run = shutil.copytree(_DEEPSPEED["new_gpt_tp2_zero1"] / "checkpoint", tmp_path / "run")
    shutil.copy(*sorted(run.rglob("*_optim_states.pt"))[:2])
    with pytest.raises(RefusedError, match=r"does not round.*leave out --dtype"):
        weightferry.convert(run, out, dtype="float32")


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("new_gpt_tp2_zero1", "mp_rank_01_model_states.pt"),
        ("new_gpt_tp2_zero1", "mp_rank_00_model_states.pt"),
        ("old_llama_zero3", "bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        ("old_llama_pipeline_tp2_pp2", "layer_02-model_01-model_states.pt"),
        ("old_llama_pipeline_tp2_pp2", "layer_03-model_0?-model_states.pt"),
        ("old_llama_pipeline_tp2_pp2", "layer_05-model_0?-model_states.pt"),
        ("new_gpt_pipeline_tp2", "layer_01-model_0?-model_states.pt"),
    ],
)
def test_a_missing_file_of_megatron_deepspeed_is_named(name, files, tmp_path, out):
    run = runs.copy_sample(name, tmp_path / "run", "megatron_deepspeed")
    for file in run.glob(f"*/{files}"):
        file.unlink()
    with pytest.raises(DamagedError, match=files.replace("?", "0")):
        weightferry.convert(run, out, iteration=0)


def test_deepspeeds_own_experts_are_refused(tmp_path, out):
    run = runs.copy_sample("old_llama_zero2", tmp_path / "run", "megatron_deepspeed")
    torch.save({}, run / "global_step0/layer_0_expert_0_mp_rank_00_model_states.pt")
    with pytest.raises(RefusedError, match="mixture of experts"):
        weightferry.convert(run, out)


def _unpacked(name, folder):
    """A `.nemo` sample as a folder, its settings as Lightning saves them, and its model."""
    sample = samples.folders("nemo")[name]
    with tarfile.open(next(sample.glob("checkpoint/*.nemo"))) as archive:
        archive.extractall(folder, filter="data")
    cfg = OmegaConf.create(yaml.safe_load((folder / "model_config.yaml").read_text()))
    return folder, cfg, sample / "expected_hf"


def _named(step):
    return f"megatron_gpt--val_loss=2.50-step={step}-consumed_samples={step * 8}.0"


def test_the_steps_of_a_nemo_1_run(tmp_path, out):
    folder, cfg, expected = _unpacked("nemo1_llama_single_ckpt", tmp_path / "unpacked")
    (steps := tmp_path / "experiment/checkpoints").mkdir(parents=True)
    state = torch.load(folder / "model_weights.ckpt", weights_only=False)
    content = {"state_dict": state, "hyper_parameters": {"cfg": cfg}, "optimizer_states": [{}]}
    for name in (_named(9), _named(10), f"{_named(10)}-last", f"{_named(11)}-last"):
        torch.save(content, steps / f"{name}.ckpt")
    (steps / f"{_named(11)}-last-unfinished").touch()

    assert any(f"Took {_named(10)}" in note for note in weightferry.open(steps.parent).notes)
    assert weightferry.open(steps / f"{_named(9)}.ckpt").format == "nemo-training"
    with pytest.raises(UsageError, match="Saved steps: 10, 9"):
        weightferry.open(steps, iteration=11)
    weightferry.convert(steps.parent, out, iteration="all")
    assert {path.name for path in out.iterdir()} == {_named(9), _named(10)}
    models.assert_same_weights(out / _named(9), expected)

    shutil.copy(expected.with_name("checkpoint") / "model.nemo", steps)
    assert weightferry.open(steps).format == "nemo"
    assert weightferry.open(steps, iteration=9).format == "nemo-training"


def test_a_nemo_1_step_with_a_file_for_each_rank(tmp_path, out):
    _, cfg, expected = _unpacked("nemo1_llama_single_ckpt", tmp_path / "unpacked")
    weightferry.convert(expected, tmp_path / "ranks", "megatron-torch", pp=2)
    cfg.pipeline_model_parallel_size, files = 2, []
    for stage, file in enumerate(sorted(tmp_path.glob("ranks/release/*/model_optim_rng.pt"))):
        state = flat(torch.load(file, weights_only=False)["model"], "model.")
        files.append(tmp_path / f"run/tp_rank_00_pp_rank_00{stage}/{_named(5)}.ckpt")
        files[-1].parent.mkdir(parents=True)
        torch.save({"state_dict": state, "hyper_parameters": cfg}, files[-1])
    weightferry.convert(
        files[1],
        out,
        base=expected,
        vocab_size=models.config(expected)["vocab_size"],
        accept=["vocab_size"],
    )
    models.assert_same_weights(out, expected)
    files[1].unlink()
    with pytest.raises(DamagedError, match="tp_rank_00_pp_rank_001"):
        weightferry.open(tmp_path / "run")


def test_a_distributed_nemo_1_step(tmp_path, out):
    name = next(n for n in samples.folders("nemo") if n.startswith("nemo1") and "single" not in n)
    folder, cfg, expected = _unpacked(name, tmp_path / "unpacked")
    step = shutil.copytree(folder / "model_weights", tmp_path / "checkpoints" / _named(5))
    torch.save({"hyper_parameters": {"cfg": cfg}, "global_step": 5}, step / "common.pt")
    for number, source in enumerate([step, step.parent]):
        weightferry.convert(source, out / str(number), base=expected)
        models.assert_same_weights(out / str(number), expected)
