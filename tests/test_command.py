"""The command as a user meets it."""

import json
import os
import pty
import re
import shlex
import subprocess
import sys

import pytest
import torch
from support import models, samples
from support.command import run

from weightferry import RefusedError, UsageError, convert
from weightferry.units import parse_size


def test_convert_reports_what_it_wrote_and_how_to_load_it(saved, tmp_path):
    out = tmp_path / "modèle 1"
    result = run("convert", saved("llama"), out, "--to", "Megatron")
    assert result.stdout.startswith(f"Wrote {out}")
    assert str(out) in shlex.split(result.stdout.partition("Load it with:")[2])
    assert result.stderr.startswith("100%")  # a plain line, since this is no terminal


def test_a_terminal_gets_a_bar(saved, out):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "weightferry", "convert", saved("llama"), out]
    subprocess.run(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    assert "━" in os.read(ours, 1 << 16).decode()


def test_a_dry_run_writes_nothing_and_foretells_every_file(saved, out):
    planned = json.loads(run("convert", saved("llama"), out, "--dry-run", "--json").stdout)
    assert list(out.parent.iterdir()) == []
    run("convert", saved("llama"), out)
    assert planned["files"] == {name: len(data) for name, data in models.contents(out).items()}


def test_the_legacy_export_scripts_command_line(out):
    sample = samples.folders("megatron")["legacy_llama_mha_tp2pp2_v004"]
    iteration = next((sample / "checkpoint").glob("iter_*"))
    run("convert", "--input-dir", iteration, "--output-dir", out, "--vocab-size", 159)
    models.assert_same_weights(out, sample / "expected_hf")


def test_set_takes_values_as_people_type_them(saved, out):
    pairs = "rms_norm_eps=1e-5", "eos_token_id=[2, 7]", "use_cache=False", "rope_scaling=null"
    run(
        "convert", saved("llama_linear"), out, *(word for pair in pairs for word in ("--set", pair))
    )
    expected = {
        "rms_norm_eps": 1e-5,
        "eos_token_id": [2, 7],
        "use_cache": False,
        "rope_scaling": None,
    }
    assert expected.items() <= models.config(out).items()


def test_inspect_describes_a_run(saved):
    checkpoint = samples.folders("megatron")["dist_llama_tp2pp2_distopt_v009"] / "checkpoint"
    shown = run("inspect", checkpoint, "--tensors").stdout
    for expected in ("torch_dist", "llama", "TP=2, PP=2", "bfloat16", "optimizer state", "q_proj"):
        assert expected in shown
    described = json.loads(run("inspect", saved("llama"), "--json").stdout)
    assert described["parameters"] == sum(
        t.numel() for t in models.weights(saved("llama")).values()
    )


def test_text_from_a_checkpoint_stays_text(llama, out):
    models.edit_weights(llama, {"\x1b[2Jextra; rm": torch.ones(1)})
    assert "A conversion would stop at" in (shown := run("inspect", llama).stdout)
    refused = run("convert", llama, out, status=2).stderr
    assert "\x1b" not in shown + refused
    assert "--drop '\\x1b[2Jextra; rm'" in refused


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--to", "megatorn"], "Did you mean megatron"),
        (["--dtype", "int4"], "bfloat16, float16"),
        (["--tp", "2"], "does not apply to --to hf"),
        (["--max-memory", "lots"], "not a size"),
        (["--set", "rope_theta"], "KEY=VALUE"),
        (["--set", "rope_theta=high"], "rope_theta is 'high'"),
        (["--iteration", "5"], "does not apply to a source in hf. It is for megatron"),
    ],
)
def test_a_wrong_option_gets_exit_2_and_the_way_out(arguments, message, saved, out):
    assert message in run("convert", saved("llama"), out, *arguments, status=2).stderr
    assert not out.exists()


def test_a_failure_is_json_too(tmp_path, out):
    assert (
        "holds nothing"
        in json.loads(run("convert", tmp_path, out, "--json", status=2).stdout)["error"]
    )


def test_a_mistyped_command_line_is_json_too(out):
    said = json.loads(run("convert", out, out, "--json", "--tp", "two", status=2).stdout)
    assert (said["kind"], "--tp" in said["error"]) == ("UsageError", True)
    assert "Did you mean convert?" in run("conver", status=2).stderr


def test_help_names_the_formats_and_sorts_the_options():
    _, writing, reading, running = re.split(r"\n\w.* to .*:\n", run("convert", "-h").stdout)
    assert "megatron-torch" in writing
    assert "--base" in reading
    assert "--verify" in running


def test_an_export_says_when_it_has_no_tokenizer(saved, tmp_path, out):
    run = samples.folders("megatron")["dist_llama_tp2pp2_distopt_v009"] / "checkpoint"
    assert any("no tokenizer" in note for note in convert(run, out).notes)
    assert not convert(saved("llama"), tmp_path / "whole").notes


def test_a_refusal_offers_accept_only_where_it_helps_and_names_its_cost(saved, out):
    with pytest.raises(RefusedError, match=r"first release that can is cs-2\.3") as error:
        convert(saved("llama"), out, "cs-2.0", accept=["rope_theta"])
    assert "--accept" not in str(error.value)
    with pytest.raises(RefusedError, match=r"(?s)hf as qwen3 .*leave --model out"):
        convert(saved("llama"), out, model="qwen3")
    with pytest.raises(RefusedError, match=r"--accept qk_norm.\n.*cannot restore: layers.0.q_norm"):
        convert(saved("qwen3"), out, "cerebras")
    assert "q_norm" in convert(saved("qwen3"), out, "cerebras", accept=["qk_norm"]).left_behind[-1]


def test_dtype_may_be_torchs_own(saved, out):
    convert(saved("llama"), out, dtype=torch.float32)
    assert {tensor.dtype for tensor in models.weights(out).values()} == {torch.float32}


def test_the_report_claims_no_rounding_of_router_biases(saved, out):
    assert not convert(saved("deepseek_v3"), out, dtype="bfloat16").notes


def test_formats_lists_formats_and_families():
    shown = run("formats").stdout
    assert all(word in shown for word in ("megatron-legacy", "nemo", "qwen3_moe"))


@pytest.mark.parametrize(
    ("text", "size"),
    [("5GB", 5 * 10**9), ("512MiB", 1 << 29), (" 1.5 kb", 1500), ("2g", 2 * 10**9), (7, 7)],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text, "--size") == size


@pytest.mark.parametrize("text", ["", "0", "-1GB", "1,5GB", "GB"])
def test_what_is_no_size(text):
    with pytest.raises(UsageError, match="--size"):
        parse_size(text, "--size")
