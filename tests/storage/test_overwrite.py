"""--overwrite replaces an earlier checkpoint, and nothing else."""

import json
import os

import pytest
from support import models
from support.command import run

from weightferry import UsageError, convert

MINE = {
    ".git/HEAD": b"ref: refs/heads/main",
    ".gitattributes": b"*.safetensors filter=lfs",
    "README.md": b"my model",
    "LICENSE": b"my terms",
    "evals/config.json": b"{}",
    "probe.safetensors": b"my own tensors",
    "reward.model": b"mine",
    "tokenize_data.sh": b"mine",
    "modeling_notes.py": b"mine",
    "release/NOTES.md": b"mine",
    "weights/yolo.pt": b"mine",
    "context/today.txt": b"mine",
}
FORMATS = ("hf", "megatron", "megatron-torch", "nemo", "cerebras")


def put(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize("new", FORMATS)
@pytest.mark.parametrize("old", FORMATS)
def test_only_the_earlier_checkpoint_goes(llama, out, tmp_path, old, new):
    tokenizer = models.save_tokenizer(tmp_path / "tokenizer")
    split = {"megatron-torch": {"tp": 2}, "cerebras": {}}.get(old, {"max_shard_size": "40KB"})
    earlier = convert(llama, out, old, tokenizer=tokenizer, **split)
    put(out, MINE)
    before = models.contents(out)

    foreseen = convert(llama, out, new, overwrite=True, dry_run=True)
    assert models.contents(out) == before
    report = convert(llama, out, new, overwrite=True)
    assert (report.replaced, report.removed) == (foreseen.replaced, foreseen.removed)
    assert sorted(report.replaced + report.removed) == sorted(earlier.files)

    convert(llama, tmp_path / "fresh", new)
    assert models.contents(out) == models.contents(tmp_path / "fresh") | MINE
    assert all(any(path.iterdir()) for path in out.rglob("*") if path.is_dir())


def test_what_another_program_saved_goes_too(llama, out):
    index = {"weight_map": {"a": "patch.safetensors", "b": "README.md", "c": "../far.bin"}}
    config = {"model_type": "x", "auto_map": {"AutoModel": "modeling_x.Model"}}
    stale = {
        "config.json": json.dumps(config).encode(),
        "model.safetensors.index.json": json.dumps(index).encode(),
        "pytorch_model.bin.index.json": b"{ damaged",
        **dict.fromkeys(
            [
                *("patch.safetensors", "modeling_x.py", "pytorch_model-00001-of-00002.bin"),
                *("adapter_config.json", "adapter_model.safetensors", "tokenizer.model"),
                *("consolidated.safetensors", "params.json", "chat_template.jinja"),
                *("additional_chat_templates/tools.jinja", "special_tokens_map.json"),
            ],
            b"old",
        ),
    }
    put(out, stale | MINE)
    put(out.parent, {"far.bin": b"mine"})
    report = convert(llama, out, overwrite=True)
    assert models.contents(out).keys() == report.files.keys() | MINE.keys()
    assert (out.parent / "far.bin").exists()


def test_common_names_are_not_a_checkpoint(llama, out):
    mine = {"config.json": b'{"theme": 1}', "params.yaml": b"dvc: 1", "vocab.txt": b"words"}
    put(out, mine)
    report = convert(llama, out, "megatron", overwrite=True)
    assert report.replaced == report.removed == []
    assert models.contents(out).items() >= mine.items()


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    "trained",
    [
        "iter_0000050/.metadata",
        "checkpoint-500/model.safetensors",
        "checkpoint_100.mdl",
        "global_step_20/actor/x.pt",
        "model--val_loss=1.2-step=99-consumed_samples=800.0-last/weights/.metadata",
        "mp_rank_00/model_optim_rng.pt",
        "optimizer.pt",
    ],
)
def test_training_steps_are_refused(llama, out, trained, overwrite):
    convert(llama, out, "megatron")
    put(out, {trained: b"weeks of work"})
    before = models.contents(out)
    for dry_run in (False, True):
        with pytest.raises(UsageError, match="training step") as refusal:
            convert(llama, out, "megatron", overwrite=overwrite, dry_run=dry_run)
        assert "--overwrite" not in str(refusal.value)
    assert models.contents(out) == before


def test_a_step_that_is_saved_during_the_run_is_safe(llama, out):
    convert(llama, out, "megatron")
    expected = models.contents(out) | (step := {"iter_0000001/.metadata": b"trained"})
    with pytest.raises(UsageError, match="training step"):
        convert(llama, out, "megatron", overwrite=True, progress=lambda *_: put(out, step))
    assert models.contents(out) == expected


def test_a_link_goes_and_what_it_points_to_stays(llama, out, tmp_path):
    convert(llama, tmp_path / "elsewhere", "megatron")
    before = models.contents(tmp_path / "elsewhere")
    out.mkdir()
    (out / "release").symlink_to(tmp_path / "elsewhere/release")
    (out / "model.safetensors").symlink_to(tmp_path / "gone")
    report = convert(llama, out, "megatron", overwrite=True)
    assert report.removed == ["model.safetensors", "release"]
    assert models.contents(out) == before == models.contents(tmp_path / "elsewhere")
    assert not (out / "release").is_symlink()


@pytest.mark.parametrize(("mine", "to"), [("release", "megatron"), ("config.json/mine", "hf")])
def test_something_else_in_the_way_is_refused(llama, out, mine, to):
    put(out, {mine: b"mine"})
    with pytest.raises(UsageError, match="no part of a checkpoint"):
        convert(llama, out, to, overwrite=True, dry_run=True)
    assert os.listdir(out) == [mine.partition("/")[0]]


def test_the_command_says_what_goes_and_what_is_copied(llama, out, tmp_path):
    convert(llama, out, max_shard_size="40KB")
    tokenizer = "--tokenizer", models.save_tokenizer(tmp_path / "tokenizer")
    foreseen = run("convert", llama, out, *tokenizer, "--overwrite", "--dry-run").stdout
    assert "model.safetensors.index.json" in foreseen.partition("Would remove:")[2]
    done = run("convert", llama, out, *tokenizer, "--overwrite").stdout
    assert "model.safetensors.index.json" in done.partition("Removed:")[2]
    assert "- config.json" in done.partition("Replaced:")[2].partition("Removed:")[0]
    assert "tokenizer.json" in done.partition("Copied ")[2]


def test_the_shards_of_an_earlier_fsdp_output_go(llama, out):
    convert(llama, out, "fsdp")
    convert(llama, out, overwrite=True)
    assert not (out / "pytorch_model_fsdp_0").exists()
