"""Checkpoints that Trainer, FSDP, verl, DeepSpeed, NeMo Automodel and VeOmni wrote."""

import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from safetensors.numpy import save_file as save_arrays
from support import trainers
from support.trainers import FOLDERS, base_for, copy_of, edit_json, expected, weights

import weightferry
from weightferry import DamagedError, RefusedError, UsageError, engine
from weightferry.containers import dcp, safetensors
from weightferry.plan import Plan
from weightferry.storage import locate
from weightferry.storage.folder import FolderTarget
from weightferry.tensors import DType, Zeros


@pytest.mark.parametrize("name", trainers.WHOLE_MODELS)
def test_a_run_gives_its_model(name, out):
    weightferry.convert(FOLDERS[name] / "checkpoint", out, verify=True, **base_for(name))
    assert weights(out) == expected(name)
    assert weightferry.open(out).architecture == (
        weightferry.open(FOLDERS[name] / "expected_hf").architecture
    )


@pytest.mark.parametrize(
    "name", ["trainer_fsdp2_tied", "automodel_safetensors", "verl_fsdp2", "deepspeed_zero3"]
)
def test_an_unknown_architecture_converts_by_name(name, tmp_path, out):
    run = copy_of(name, tmp_path)
    base = shutil.copytree(FOLDERS[name] / "expected_hf", tmp_path / "base")
    for file in tmp_path.rglob("config.json"):
        edit_json(file, model_type="next_month", architectures=["FSDPNextForCausalLM"])
    edit_json(base / "config.json", dtype="float16")
    weightferry.convert(run, out, **({"base": base} if base_for(name) else {}))
    assert weights(out) == expected(name)
    config = json.loads((out / "config.json").read_text())
    assert config["architectures"] == ["NextForCausalLM"]
    assert config.get("dtype") != "float16"


@pytest.mark.parametrize("to", ["megatron", "nemo"])
def test_a_run_goes_to_another_framework(to, tmp_path, out):
    weightferry.convert(FOLDERS["verl_fsdp2_moe"] / "checkpoint", tmp_path / to, to)
    weightferry.convert(tmp_path / to, out)
    assert weights(out) == expected("verl_fsdp2_moe")


@pytest.mark.parametrize(
    ("name", "part", "step"),
    [
        ("trainer_fsdp2", "checkpoint-2", 2),
        ("trainer_fsdp2", "checkpoint-2/pytorch_model_fsdp_0", 2),
        ("trainer_plain", "checkpoint-2", 2),
        ("automodel_safetensors", "epoch_0_step_1", 1),
        ("automodel_safetensors", "epoch_0_step_1/model", 1),
        ("veomni", "checkpoints", 2),
        ("veomni", "checkpoints/global_step_2", 2),
        ("verl_fsdp1", "global_step_2", 2),
        ("verl_fsdp1", "global_step_2/actor", 2),
        ("deepspeed_zero3", "checkpoint-2", 2),
        ("deepspeed_zero2", "checkpoint-2/global_step2", 2),
        ("deepspeed_zero2_aligned", "checkpoint-2/global_step2", 2),
    ],
)
def test_a_step_or_the_folder_of_the_weights(name, part, step, out):
    source = FOLDERS[name] / "checkpoint" / part
    for options in ({}, {"iteration": step}):
        report = weightferry.convert(source, out, overwrite=True, **base_for(name), **options)
        assert weights(out) == expected(name)
        assert base_for(name) or "tokenizer.json" in report.side_files
    with pytest.raises(UsageError):
        weightferry.open(source, iteration=7, **base_for(name))


@pytest.fixture
def run(tmp_path):
    """Two different models as steps 9 and 10, and a step that is still being saved."""
    for step, name in {9: "trainer_plain", 10: "deepspeed_zero3", 11: "trainer_plain"}.items():
        source = FOLDERS[name] / "checkpoint/checkpoint-2"
        shutil.copytree(source, tmp_path / f"run/checkpoint-{step}")
    (tmp_path / "run/checkpoint-11/trainer_state.json").unlink()
    return tmp_path / "run"


def test_the_last_whole_step_is_the_default(run, out):
    report = weightferry.convert(run, out)
    assert weights(out) == expected("deepspeed_zero3")
    assert any("checkpoint-10" in note for note in report.notes)


def test_a_step_is_chosen_by_its_number(run, out):
    weightferry.convert(run, out, iteration=9)
    assert weights(out) == expected("trainer_plain")
    with pytest.raises(UsageError, match="Saved steps: 11, 10, 9"):
        weightferry.open(run, iteration=8)


def test_every_step(run, out):
    report = weightferry.convert(run, out, iteration="all")
    assert sorted(path.name for path in out.iterdir()) == ["checkpoint-10", "checkpoint-9"]
    assert weights(out / "checkpoint-9") == expected("trainer_plain")
    assert weights(out / "checkpoint-10") == expected("deepspeed_zero3")
    assert "Still being saved: checkpoint-11." in report.notes


def test_the_model_that_a_run_ended_with_comes_before_its_steps(run, out):
    shutil.copytree(FOLDERS["verl_fsdp1"] / "expected_hf", run, dirs_exist_ok=True)
    weightferry.convert(run, out)
    assert weights(out) == expected("verl_fsdp1")


def test_a_tracker_file_names_the_step(tmp_path, out):
    run = copy_of("verl_fsdp1", tmp_path)
    shutil.copytree(FOLDERS["verl_fsdp2"] / "checkpoint/global_step_2", run / "global_step_3")
    (run / "latest_checkpointed_iteration.txt").write_text("\ufeff2\r\n")
    weightferry.convert(run, out)
    assert weights(out) == expected("verl_fsdp1")


def test_the_config_is_asked_for_and_can_be_given(out):
    sample = FOLDERS["trainer_fsdp2"]
    with pytest.raises(UsageError, match=r"no config\.json.*--base.*--config"):
        weightferry.open(sample / "checkpoint")
    weightferry.convert(sample / "checkpoint", out, config=sample / "expected_hf/config.json")
    assert weights(out) == expected("trainer_fsdp2")


@pytest.mark.parametrize("name", [n for n in trainers.WHOLE_MODELS if n.startswith("deepspeed")])
def test_float32_takes_the_masters(name, out):
    report = weightferry.convert(FOLDERS[name] / "checkpoint", out, dtype="float32")
    assert trainers.expected_slot(name, "master").items() <= weights(out).items()
    assert any(note.startswith("Took the optimizer's float32 master") for note in report.notes)


@pytest.mark.parametrize(
    ("name", "files", "named"),
    [
        ("verl_12_ranks", "model_*_rank_10.pt", "rank 10 (model_world_size_12_rank_10.pt)"),
        ("verl_fsdp2", "model_*_rank_2.pt", "rank 2 ("),
        ("deepspeed_zero3", "*_rank_2_*", "rank 2 (bf16_zero_pp_rank_2_"),
        ("deepspeed_zero3", "*_rank_0_*", "rank 0 ("),
        ("deepspeed_zero3", "zero_pp_rank_1_*", "rank 1 (zero_pp_rank_1_"),
        ("trainer_fsdp2", "__2_0.distcp", "__2_0.distcp"),
        ("automodel_safetensors", "shard-00001-*", "rank 0 (shard-00001-"),
        ("automodel_safetensors", "shard-00003-*", "rank 2 (shard-00003-"),
        ("automodel_safetensors", "shard-0000[23]-*", "rank 1 (shard-00002-"),
        ("dcp_safetensors", "shard-00003-*", "rank 2 (shard-00003-"),
        ("dcp_safetensors", "shard-00003-model-00002-*", "rank 2 (shard-00003-model-00002"),
        ("dcp_safetensors_tp", "shard-00004-*", "rank 3 (shard-00004-"),
        ("dcp_safetensors_hsdp", "shard-00004-*", "rank 3 (shard-00004-"),
    ],
)
@pytest.mark.parametrize("model_type", [{}, {"model_type": "next_month"}])
def test_a_missing_rank_is_named(name, files, named, model_type, tmp_path):
    run, config = copy_of(name, tmp_path), tmp_path / "config.json"
    shutil.copy(FOLDERS[name] / "expected_hf/config.json", config)
    edit_json(config, **model_type)
    for file in list(run.rglob(files)):
        file.unlink()
    with pytest.raises(DamagedError, match=re.escape(named)):
        weightferry.open(run, config=config)


def test_a_missing_last_stage_is_named_without_a_family(tmp_path, out):
    (run := tmp_path / "run").mkdir()
    (run / "config.json").write_text('{"model_type": "next_month", "num_hidden_layers": 2}')
    files = [run / f"shard-0000{stage}-model-00001-of-00001.safetensors" for stage in (1, 2)]
    for layer, file in enumerate(files):
        name = f"model.layers.{layer}.weight"
        places = json.dumps({name: {"saved_offsets": [0, 0]}})
        save_arrays({name: np.ones((2, 2), np.float32)}, file, {"DCP_SHARDING_INFO": places})
    assert len(weightferry.open(run).weights) == 2
    files[-1].unlink()
    with pytest.raises(DamagedError, match=r"1 of the 2 layers.*rank 1 \(shard-00002"):
        weightferry.convert(run, out)
    assert not out.exists()


def test_a_rank_that_is_a_copy_of_another_is_found(tmp_path, out):
    actor = copy_of("verl_fsdp2", tmp_path) / "global_step_2/actor"
    shutil.copy(*(actor / f"model_world_size_3_rank_{rank}.pt" for rank in (0, 1)))
    with pytest.raises(DamagedError, match="no file holds the slice"):
        weightferry.convert(actor, out)
    assert not out.exists()


def test_a_rank_that_is_cut_short_is_found_in_planning(tmp_path):
    file = copy_of("verl_fsdp2", tmp_path) / "global_step_2/actor/model_world_size_3_rank_1.pt"
    file.write_bytes(file.read_bytes()[:9000])
    with pytest.raises(DamagedError, match=r"rank_1\.pt: it is truncated"):
        weightferry.open(file.parent)


def test_deepspeeds_tensor_parallelism_is_refused(tmp_path):
    step = copy_of("deepspeed_zero2", tmp_path) / "checkpoint-2/global_step2"
    shutil.copy(step / "mp_rank_00_model_states.pt", step / "mp_rank_01_model_states.pt")
    with pytest.raises(RefusedError, match=r"mp_rank_01_model_states\.pt is of a run with"):
        weightferry.open(step)


def write_dcp(folder, pieces):
    folder.mkdir(parents=True)
    plan = Plan(dcp.lay_out("", pieces, {}, 10**9))
    engine.execute(
        plan, FolderTarget(folder, overwrite=True, sources=()), engine.Budget(1, 1 << 27)
    )


@pytest.mark.parametrize("prefix", ["", "model.", "app.model.", "model._orig_mod."])
def test_the_prefix_of_a_script_of_ones_own_is_found(prefix, tmp_path, out):
    base = FOLDERS["trainer_fsdp2_tied"] / "expected_hf"
    tensors = safetensors.read(locate(base / "model.safetensors"))
    pieces = [dcp.Piece(prefix + n, t.shape, (0,) * len(t.shape), t) for n, t in tensors.items()]
    write_dcp(tmp_path / "saved", pieces)
    weightferry.convert(tmp_path / "saved", out, base=base)
    assert weights(out) == expected("trainer_fsdp2_tied")


def test_experts_that_muon_may_have_reordered_stop_the_run(tmp_path):
    name, expert = "model.layers.0.mlp.experts.down_proj", Zeros((1, 2, 2), DType.float32)
    keys = f"model.{name}", f"optimizer.state.{name}.momentum_buffer"
    pieces = [dcp.Piece(key, (4, 2, 2), (n, 0, 0), expert) for key in keys for n in range(4)]
    write_dcp(step := tmp_path / "global_step_1", pieces)
    (step / "config.json").write_text('{"model_type": "next_month"}')
    with pytest.raises(RefusedError, match="--accept expert_order"):
        weightferry.open(step)
    with pytest.raises(RefusedError, match="keeps momentum_buffer"):
        _ = weightferry.open(step, accept=["expert_order"]).training_state


def assert_merged(out, name, tolerance):
    """peft merged the expected model in float32."""
    merged, reference = (
        load_file(folder / "model.safetensors") for folder in (out, FOLDERS[name] / "expected_hf")
    )
    assert merged.keys() == reference.keys()
    for key in reference:
        assert abs(merged[key] - reference[key]).max() <= tolerance, key


def test_a_lora_run_that_holds_its_base_is_merged(out):
    weightferry.convert(FOLDERS["verl_lora"] / "checkpoint", out)
    assert_merged(out, "verl_lora", 1e-6)


def test_a_lora_run_that_holds_only_the_adapter_is_merged_into_its_base(tmp_path, out):
    sample = FOLDERS["deepspeed_zero3_lora"]
    weightferry.convert(sample / "base_hf", out, lora=sample / "checkpoint")
    assert_merged(out, "deepspeed_zero3_lora", 1e-6)

    weightferry.convert(sample / "checkpoint", tmp_path / "peft", base=sample / "base_hf")
    weightferry.convert(sample / "base_hf", out, lora=tmp_path / "peft", overwrite=True)
    assert_merged(out, "deepspeed_zero3_lora", 1e-6)


def test_an_adapter_is_cut_out_of_deepspeeds_masters(tmp_path, out):
    run = copy_of("deepspeed_zero3_lora", tmp_path)
    (run / "checkpoint-2/adapter_model.safetensors").unlink()
    weightferry.convert(FOLDERS["deepspeed_zero3_lora"] / "base_hf", out, lora=run)
    assert_merged(out, "deepspeed_zero3_lora", 1e-6)


def test_a_folder_named_latest_is_no_sign_of_deepspeed(tmp_path, out):
    weightferry.convert(FOLDERS["verl_fsdp2"] / "expected_hf", tmp_path / "run", "megatron")
    (tmp_path / "run/latest").symlink_to("release")
    assert weightferry.convert(tmp_path / "run", out).source_format == "megatron"


def test_an_adapter_whose_alpha_is_not_recorded(tmp_path, out):
    sample, run = FOLDERS["trainer_fsdp2_lora"], copy_of("trainer_fsdp2_lora", tmp_path)
    with pytest.raises(DamagedError, match=r"Put the run's adapter_config\.json there"):
        weightferry.convert(sample / "base_hf", out, lora=run)
    shutil.copy(sample / "lora_config/adapter_config.json", run / "checkpoint-2")
    weightferry.convert(sample / "base_hf", out, lora=run)
    assert_merged(out, "trainer_fsdp2_lora", 1e-6)


def test_the_adapter_of_an_unknown_architecture_is_not_lost(tmp_path):
    run = copy_of("verl_lora", tmp_path)
    edit_json(next(run.rglob("config.json")), model_type="next_month")
    with pytest.raises(RefusedError, match="Merging the LoRA adapter"):
        weightferry.open(run)


def test_a_format_that_is_only_read_is_no_target(out):
    with pytest.raises(UsageError, match="verl is only read"):
        weightferry.convert(FOLDERS["verl_fsdp2"] / "expected_hf", out, "verl")


def test_config_may_name_the_folder_that_holds_it(tmp_path, out):
    twin = FOLDERS["verl_fsdp2"] / "expected_hf"
    bare = shutil.copytree(twin, tmp_path / "bare", ignore=shutil.ignore_patterns("config.json"))
    weightferry.convert(bare, out, config=twin)
    assert weights(out) == weights(twin)
