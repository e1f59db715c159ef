"""The optimizer state in the trainers' checkpoints, and in what we write for Trainer."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support.trainers import FOLDERS, base_for, copy_of, edit_json, expected, weights

import weightferry
from weightferry import RefusedError, UsageError

WITH_STATE = [n for n, f in FOLDERS.items() if (f / "expected_optimizer.safetensors").exists()]


def assert_state(source, name, **options):
    state = weightferry.open(source, **options).training_state
    wanted = load_file(FOLDERS[name] / "expected_optimizer.safetensors")
    slots = {key.partition("/")[0] for key in wanted}
    found = {f"{slot}/{n}": t.numpy() for slot in slots for n, t in state.slots[slot].items()}
    assert found.keys() == wanted.keys()
    assert [key for key in wanted if not np.array_equal(found[key], wanted[key])] == []
    settings = state.settings
    assert (state.step, settings.iteration, settings.lr) == (2, 2, 0.01)
    assert (settings.betas, settings.eps, settings.weight_decay) == ((0.9, 0.95), 1e-8, 0.1)
    return settings


@pytest.mark.parametrize("name", WITH_STATE)
def test_the_state_is_that_of_the_live_optimizer(name):
    assert_state(FOLDERS[name] / "checkpoint", name, **base_for(name))


@pytest.mark.parametrize("name", ["deepspeed_zero2", "deepspeed_zero3_moe"])
def test_deepspeeds_own_folder_has_the_state_and_trainers_settings(name):
    settings = assert_state(FOLDERS[name] / "checkpoint/checkpoint-2/global_step2", name)
    assert (settings.batch_size, settings.consumed_samples, settings.clip_grad) == (12, 24, 0)
    assert (settings.schedule.style, settings.decays_vectors) == ("constant", False)


@pytest.mark.parametrize("to", ["hf", "fsdp"])
@pytest.mark.parametrize("name", ["deepspeed_zero3", "deepspeed_zero3_moe", "verl_fsdp1"])
def test_the_state_survives_a_move(name, to, out):
    source = FOLDERS[name] / "checkpoint"
    weightferry.convert(source, out, to, training_state=True, verify=True)
    assert_state(out, name)


@pytest.mark.parametrize("to", ["hf", "fsdp", "megatron"])
def test_diff_finds_a_moved_run_the_same(to, out):
    source = FOLDERS["deepspeed_zero1"] / "checkpoint"
    weightferry.convert(source, out, to, training_state=True)
    for sides in ((source, out), (out, source)):
        assert weightferry.diff(*sides, training_state=True).same


def test_diff_finds_masters_that_were_rounded(out):
    source = FOLDERS["deepspeed_zero1"] / "checkpoint"
    weightferry.convert(source, out, training_state=True, dtype="bfloat16")
    assert not weightferry.diff(source, out, training_state=True).same


def test_the_report_names_a_frozen_weight_that_megatron_fuses_with_a_trained_one(out):
    source = FOLDERS["verl_fsdp2"] / "checkpoint"
    report = weightferry.convert(source, out, "megatron", training_state=True)
    assert "no optimizer state for layers.0.up.weight," in " ".join(report.warnings)


@pytest.mark.parametrize("rate", [-1.0, 0.02, float("nan")])
def test_a_minimum_rate_must_not_exceed_the_peak(rate, out):
    source = FOLDERS["verl_fsdp2"] / "checkpoint"
    with pytest.raises(UsageError, match="not between 0 and the run's peak rate"):
        weightferry.convert(source, out, "megatron", training_state=True, min_lr=rate)


def test_quantising_refuses_the_state(out):
    source = FOLDERS["deepspeed_zero1"] / "checkpoint"
    with pytest.raises(RefusedError, match=r"quantised.*--no-training-state"):
        weightferry.convert(source, out, training_state=True, dtype="fp8")


@pytest.mark.parametrize(
    ("to", "wanted", "flags"),
    [
        ("hf", None, "--training-state"),
        ("megatron", False, "--training-state"),
        ("cerebras", None, "--to megatron --training-state"),
    ],
)
def test_the_report_names_flags_that_keep_the_state(to, wanted, flags, out):
    source = FOLDERS["deepspeed_zero1"] / "checkpoint"
    report = weightferry.convert(source, out, to, training_state=wanted)
    (note,) = (note for note in report.notes if "start again from step 0" in note)
    assert note.endswith(f"pass {flags}.")
    assert (note in report.warnings) == (wanted is None)


def test_a_damaged_optimizer_does_not_hold_up_the_weights(tmp_path, out):
    run = copy_of("trainer_plain", tmp_path)
    (run / "checkpoint-2/optimizer.pt").write_bytes(b"damaged")
    weightferry.convert(run, out)
    assert weights(out) == expected("trainer_plain")


def test_frozen_parameters_that_nothing_shows_are_refused(tmp_path, out):
    file = copy_of("trainer_plain", tmp_path) / "checkpoint-2/model.safetensors"
    save_file({name: values * 1.001 for name, values in load_file(file).items()}, file)
    with pytest.raises(RefusedError, match="Some were frozen"):
        weightferry.convert(file.parent, out, training_state=True)


def test_numbers_are_not_guessed_for_an_unknown_architecture(tmp_path, out):
    step = copy_of("trainer_plain_moe", tmp_path) / "checkpoint-2"
    edit_json(step / "config.json", model_type="next_month")
    with pytest.raises(RefusedError, match="does not know the place of"):
        weightferry.convert(step, out, "fsdp", training_state=True)


@pytest.mark.parametrize("options", [{"training_state": True}, {"dtype": "float32"}])
def test_masters_that_are_not_those_of_the_weights_stop_the_run(tmp_path, out, options):
    step = copy_of("deepspeed_zero2_12_ranks", tmp_path) / "checkpoint-2/global_step2"
    first, second = (step / f"bf16_zero_pp_rank_{n}_mp_rank_00_optim_states.pt" for n in (1, 2))
    shutil.copy(first, second)
    with pytest.raises(RefusedError, match="does not round to that weight"):
        weightferry.convert(step, out, **options)
    assert not out.exists()


@pytest.mark.parametrize("to", ["hf", "fsdp"])
def test_a_move_to_trainer_warns_of_the_order_of_the_data(to, out):
    run = FOLDERS["deepspeed_zero2"] / "checkpoint"
    report = weightferry.convert(run, out, to, training_state=True)
    assert any("order of the data" in warning for warning in report.warnings)
    assert any("are the run's master weights" in note for note in report.notes)
    assert "global_step2" not in "".join(report.left_behind)


def test_rounded_weights_are_not_called_the_masters(out):
    run = FOLDERS["deepspeed_zero2"] / "checkpoint"
    report = weightferry.convert(run, out, training_state=True, dtype="bfloat16")
    assert any("rounded to bfloat16" in warning for warning in report.warnings)
    assert not any("are the run's master weights" in note for note in report.notes)


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_absent_masters_are_a_warning_only_if_they_were_wanted(dtype, tmp_path, out):
    run = copy_of("deepspeed_zero2", tmp_path)
    for file in run.rglob("*_optim_states.pt"):
        file.unlink()
    report = weightferry.convert(run, out, dtype=dtype)
    assert any("no master weights" in warning for warning in report.warnings) == bool(dtype)
