"""Megatron's weights as Megatron-FSDP, Megatron-DeepSpeed, verl, ms-swift and NeMo 1 save them."""

import re
import shutil
import tarfile

import pytest
import torch
import yaml
from omegaconf import OmegaConf
from support import models, native, runs, samples

import weightferry
from weightferry import DamagedError, RefusedError, UsageError

_SAMPLES = [name for name in samples.folders("trainers") if name.startswith("megatron_")]


@pytest.mark.parametrize("name", _SAMPLES)
def test_a_training_checkpoint_gives_its_model(name, out):
    weightferry.convert(native.sample(name) / "checkpoint", out)
    native.assert_same_model(out, native.sample(name) / "expected_hf")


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


def flat(state, prefix=""):
    found = {}
    for key, value in state.items():
        found |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return found


def as_megatron_deepspeed(model, run, *, pipeline, **args):
    """Rank files of the legacy model, which Megatron judges, in the files and names of the fork."""
    ranks, step = run.with_name("ranks"), run / "global_step10"
    weightferry.convert(model, ranks, "megatron-legacy", tp=2, accept=["rope_theta"])
    step.mkdir(parents=True)
    (run / "latest").write_text(step.name)
    (run / "latest_checkpointed_iteration.txt").write_text("10")
    for rank, file in enumerate(sorted(ranks.glob("release/*/model_optim_rng.pt"))):
        content = torch.load(file, weights_only=False)
        saved, module = vars(content["args"]), content.pop("model")
        saved["num_key_value_heads"] = saved.pop("num_query_groups")
        saved["rope_theta"] = saved.pop("rotary_base", 10000)
        saved["use_rotary_position_embeddings"] = saved.pop("position_embedding_type") == "rope"
        del saved["group_query_attention"]
        saved.update(num_experts=[1], **args)
        language = module["language_model"]
        encoder = {k.replace("_norm.", "_layernorm."): v for k, v in language["encoder"].items()}
        for key in [k for k in encoder if "query_key" in k and "ds_sequence_parallel_fpdt" in args]:
            by_head = encoder[key].unflatten(0, (-1, 3, saved["kv_channels"]))
            encoder[key] = by_head.transpose(0, 1).flatten(0, 2).clone()
        language |= {"encoder": encoder, "moe_state_dict": {}}
        content["module"] = None if pipeline else module
        torch.save(content, step / f"mp_rank_{rank:02}_model_states.pt")

        def part(prefix, encoder=encoder):
            return {k.removeprefix(prefix): v for k, v in encoder.items() if k.startswith(prefix)}

        layers = [part(f"layers.{number}.") for number in range(saved["num_layers"])]
        steps = [flat(language["embedding"]), *layers, part("final_layernorm.")]
        steps += [flat(language["output_layer"], "lm_head.")] if "output_layer" in language else []
        for number, state in enumerate(steps if pipeline else [], 1):
            torch.save(state, step / f"layer_{number:02}-model_{rank:02}-model_states.pt")
    return run


@pytest.mark.parametrize("pipeline", [False, True])
@pytest.mark.parametrize(
    ("recipe", "args"),
    [("llama", {}), ("gpt2", {}), ("gpt2", {"ds_sequence_parallel_fpdt": False})],
)
def test_megatron_deepspeed(recipe, args, pipeline, saved, tmp_path, out):
    run = as_megatron_deepspeed(saved(recipe), tmp_path / "run", pipeline=pipeline, **args)
    report = weightferry.convert(run, out, base=saved(recipe))
    assert report.source_format == "megatron-deepspeed"
    models.assert_same_weights(out, saved(recipe))
    native.assert_same_model(out, saved(recipe))


@pytest.mark.parametrize(
    ("pipeline", "files"),
    [
        (False, "mp_rank_01_model_states.pt"),
        (False, "mp_rank_00_model_states.pt"),
        (True, "layer_02-model_01-model_states.pt"),
        (True, "layer_03-model_0?-model_states.pt"),
    ],
)
def test_a_missing_file_of_megatron_deepspeed_is_named(pipeline, files, tmp_path, out):
    model = models.save(tmp_path / "model", "llama", num_hidden_layers=3)
    run = as_megatron_deepspeed(model, tmp_path / "run", pipeline=pipeline)
    for file in run.glob(f"*/{files}"):
        file.unlink()
    with pytest.raises(DamagedError, match=f"missing: {files.replace('?', '0')}"):
        weightferry.convert(run, out, iteration=10)


def test_deepspeeds_own_experts_are_refused(saved, tmp_path, out):
    run = as_megatron_deepspeed(saved("llama"), tmp_path / "run", pipeline=False)
    torch.save({}, run / "global_step10/layer_0_expert_0_mp_rank_00_model_states.pt")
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
