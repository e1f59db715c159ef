"""The package as users get it, and the README's conversion of a real model."""

import subprocess
import sys
import venv
from pathlib import Path

import huggingface_hub
import pytest
from support import models
from support.command import run

import weightferry

ROOT = Path(__file__).parents[1]
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_wheel_runs_outside_the_checkout_without_torch_in_under_250_mb(saved, tmp_path, out):
    build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path]
    subprocess.run([*build, ROOT], check=True)
    venv.create(tmp_path / "env")
    install = [sys.executable, "-m", "pip", "--python", tmp_path / "env", "install", "--quiet"]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)

    command = [tmp_path / "env/bin/weightferry", "convert", saved("llama"), out, "--to", "megatron"]
    subprocess.run(command, cwd=tmp_path, env={}, check=True)
    assert weightferry.open(out).format == "megatron"
    assert not list((tmp_path / "env").glob("lib/*/site-packages/torch"))
    files = (
        path for path in (tmp_path / "env").rglob("*") if path.is_file() and not path.is_symlink()
    )
    assert sum(path.stat().st_size for path in files) < 250e6


def test_a_real_model_from_the_hub_goes_to_megatron_and_back(tmp_path, out, megatron):
    try:
        original = Path(
            huggingface_hub.snapshot_download(
                REAL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]
            )
        )
    except OSError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    shown = run("convert", f"hf://{REAL_MODEL}", tmp_path / "megatron", "--to", "megatron").stdout
    theirs = megatron("logits", flags=shown.partition("pretrain_gpt.py")[2], ids=models.IDS)
    assert models.error(theirs, models.logits(original)) < 1e-5

    run("convert", tmp_path / "megatron", out, "--to", "hf")
    models.assert_same_weights(out, original)
    assert models.config(out) == models.config(original)
    for name in (
        "tokenizer.json",
        "tokenizer_config.json",
        "vocab.json",
        "merges.txt",
        "generation_config.json",
    ):
        assert (out / name).read_bytes() == (original / name).read_bytes()
