import os
import shutil

import pytest
import torch
from support import command, models

import weightferry

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def save_step(llama, tmp_path):
    """Adds a step to the run, with its number in the final norm."""

    def save(number, tracked=True):
        models.edit_weights(llama, {"model.norm.weight": torch.full([48], number).bfloat16()})
        weightferry.convert(llama, tmp_path / "step", "megatron", overwrite=True)
        shutil.move(tmp_path / "step/release", tmp_path / f"run/iter_{number:07d}")
        if tracked:
            (tmp_path / "run" / TRACKER).write_text(f"{number}\n")
        return tmp_path / "run"

    return save


def exported(out):
    return {f.name: int(models.weights(f)["model.norm.weight"][0]) for f in out.iterdir()}


def test_each_call_exports_only_the_new_whole_steps(save_step, out):
    run = save_step(2)
    save_step(10)
    command.run("convert", run, out, "--iteration", "all")
    assert exported(out) == {"iter_0000002": 2, "iter_0000010": 10}

    save_step(20, tracked=False)
    (run / "iter_0000002/.metadata").unlink()  # a step that is done is not read again
    said = command.run("convert", run, out, "--iteration", "ALL").stdout
    assert "Nothing new" in said
    assert "Still being saved: iter_0000020" in said

    (run / TRACKER).write_text("20")
    report = weightferry.convert(run, out, iteration="all")
    assert {name.partition("/")[0] for name in report.files} == {"iter_0000020"}
    assert exported(out)["iter_0000020"] == 20


def test_a_damaged_step_does_not_hold_up_the_others(save_step, out):
    run = save_step(1)
    save_step(2)
    os.truncate(run / "iter_0000001/__0_0.distcp", 100)
    with pytest.raises(weightferry.DamagedError, match="Every step but iter_0000001"):
        weightferry.convert(run, out, iteration="all")
    assert exported(out) == {"iter_0000002": 2}


def test_a_dry_run_adds_up_the_steps_and_overwrite_redoes_them(save_step, out):
    run = save_step(1)
    save_step(2)
    planned = weightferry.convert(run, out, iteration="all", dry_run=True, dtype="float32")
    assert not out.exists()
    weightferry.convert(run, out, iteration="all")
    weightferry.convert(run, out, iteration="all", dtype="float32", overwrite=True)
    assert planned.files == {name: len(data) for name, data in models.contents(out).items()}


def test_a_model_that_is_no_run_is_refused(llama, out):
    with pytest.raises(weightferry.UsageError, match="folder of a Megatron run"):
        weightferry.convert(llama, out, iteration="all")


def test_other_content_is_not_taken_for_a_finished_export(save_step, out):
    run = save_step(1)
    with pytest.raises(weightferry.UsageError, match="is the run itself"):
        weightferry.convert(run, run, "megatron", iteration="all")
    weightferry.convert(run, out, "megatron-torch", iteration="all")
    assert not weightferry.convert(run, out, "megatron-torch", iteration="all").files
    with pytest.raises(weightferry.UsageError, match="iter_0000001 is not empty"):
        weightferry.convert(run, out, "hf", iteration="all")
