import os
import shutil

import pytest
import torch
from support import command, models

import weightferry
from weightferry.storage.comparing_target import ComparingTarget

TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def save_step(llama, tmp_path):
    """Adds a step to the run, with its number in the final norm."""

    def save(number, tracked=True, value=None):
        norm = torch.full([48], value or number).bfloat16()
        models.edit_weights(llama, {"model.norm.weight": norm})
        shutil.rmtree(tmp_path / f"run/iter_{number:07d}", ignore_errors=True)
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
    with pytest.raises(weightferry.UsageError, match="folder of a training run"):
        weightferry.convert(llama, out, iteration="all")


def test_other_content_is_not_taken_for_a_finished_export(save_step, out):
    run = save_step(1)
    with pytest.raises(weightferry.UsageError, match="is the run itself"):
        weightferry.convert(run, run, "megatron", iteration="all")
    weightferry.convert(run, out, "megatron-torch", iteration="all")
    assert not weightferry.convert(run, out, "megatron-torch", iteration="all").files
    with pytest.raises(weightferry.UsageError, match="iter_0000001 is not empty"):
        weightferry.convert(run, out, "hf", iteration="all")


@pytest.mark.parametrize("change", ["saved again", "option", "template", "config", "weights"])
def test_a_stale_export_is_named_and_left_as_it_is(save_step, out, tmp_path, change):
    run, export = save_step(1), out / "iter_0000001"
    weightferry.convert(run, out, iteration="all")
    options = {"dtype": "float16"} if change == "option" else {}  # which keeps every size
    if change == "saved again":
        save_step(1, value=7)
    elif change == "template":
        (export / "chat_template.jinja").write_text("of another tokenizer")
    elif change == "config":
        shutil.rmtree(export)
        export.mkdir()
        (export / "config.json").write_text("{}")
    elif change == "weights":
        data = (export / "model.safetensors").read_bytes()
        (export / "model.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    before = models.contents(export)
    save_step(2)

    with pytest.raises(weightferry.UsageError, match="Every step but iter_0000001 is exported"):
        weightferry.convert(run, out, iteration="all", **options)
    assert models.contents(export) == before
    assert (out / "iter_0000002/config.json").exists()

    weightferry.convert(run, out, iteration="all", overwrite=True, **options)
    weightferry.convert(run, tmp_path / "fresh", iteration="all", **options)
    assert models.contents(out) == models.contents(tmp_path / "fresh")


def test_weights_are_compared_only_when_a_file_has_changed(save_step, out, tmp_path, monkeypatch):
    run, compared = save_step(1), []
    weightferry.convert(run, out, iteration="all")
    (out / "iter_0000001/scores.txt").write_text("mine")
    monkeypatch.setattr(ComparingTarget, "commit", lambda *_: compared.append(1))
    moved = shutil.copytree(run, tmp_path / "moved")
    for source, comparisons in [(run, 0), (moved, 1), (moved, 1)]:
        assert not weightferry.convert(source, out, iteration="all").files
        assert len(compared) == comparisons
