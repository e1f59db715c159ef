"""What the command says is true, and only the command says it."""

import json
import os
import subprocess
import sys

import pytest
import torch
from support import models
from support.command import run

import weightferry
from weightferry.containers.documents import MOST_CONFIG_BYTES, MOST_DEPTH

FORGED = "x\nVerified: it was read back."


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(("convert",), 2), (("convert", "--drop=x*"), 0), (("inspect", "--tensors"), 0)],
)
def test_a_line_break_in_a_name_forges_no_line(llama, out, arguments, status):
    models.edit_weights(llama, {FORGED: torch.ones(2)})
    result = run(*arguments, llama, *[out] * (arguments[0] == "convert"), status=status)
    lines = (result.stdout + result.stderr).splitlines()
    assert any("x\\nVerified" in line for line in lines)
    assert not any(line.lstrip().startswith("Verified") for line in lines)


# Every step of the cleanup meets another Ctrl-C.
_IMPATIENT = """
import os, signal, sys
from weightferry import cli
from weightferry.engine.journal import Journal

def press(*_):
    pressed.append(True)
    os.kill(os.getpid(), signal.SIGINT)

pressed = []
Journal.record = press
sys.addaudithook(lambda event, _: pressed and event in ("os.remove", "os.rmdir") and press())
signal.signal(signal.SIGINT, signal.default_int_handler)
cli.main()
"""


def test_more_presses_of_ctrl_c_leave_nothing_either(llama, out):
    command = [sys.executable, "-c", _IMPATIENT, "convert", llama, out]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1] == "error: Interrupted. Nothing is left half written."
    assert os.listdir(out.parent) == ["llama"]


def _nested(value, levels):
    return _nested([value], levels - 1) if levels else value


@pytest.mark.parametrize(
    "extra",
    [_nested(0, MOST_DEPTH - 2), _nested([0] * 100_000, 30), "é" * (MOST_CONFIG_BYTES // 2 - 2000)],
    ids=["deep", "indented", "accents"],
)
def test_a_config_within_the_limits_comes_back(llama, out, tmp_path, extra):
    config = models.config(llama) | {"extra": extra}
    text = json.dumps(config, separators=(",", ":"), ensure_ascii=False)
    (llama / "config.json").write_text(text, encoding="utf-8")
    weightferry.convert(llama, tmp_path / "megatron", "megatron")
    weightferry.convert(tmp_path / "megatron", out)
    assert weightferry.open(out).config["extra"] == extra


@pytest.mark.parametrize("place", ["config.json/out", "n" * 300, "/proc/out"])
def test_a_dry_run_refuses_a_destination_that_cannot_be_written(llama, place):
    before = os.listdir(llama)
    for dry_run in (True, False):
        with pytest.raises(weightferry.StorageError, match="Cannot write"):
            weightferry.convert(llama, llama / place, dry_run=dry_run)
    assert os.listdir(llama) == before
