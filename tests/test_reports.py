"""What the commands print: the order, the colour, the wrapping, and the way to GGUF."""

import ast
import json
import os
import pty
import re
import shlex
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from support import samples
from support.command import run

import weightferry
from weightferry.cli import wrapping
from weightferry.findings import OPTIMIZER_STATE, Findings

WIDTH = 60


@pytest.fixture
def training_run():
    return samples.folders("megatron")["dist_llama_tp2pp2_distopt_v009"] / "checkpoint"


@pytest.fixture
def model(training_run):
    return training_run.parent / "expected_hf"


def on_a_terminal(*arguments, cwd=None, stream="stdout", **environment):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, WIDTH))
    command = [sys.executable, "-m", "weightferry", *map(str, arguments)]
    environment = os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment
    with subprocess.Popen(command, cwd=cwd, env=environment, **{stream: theirs}):
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # which is how Linux says that the other end is closed
            while part := os.read(ours, 1 << 16):
                shown += part
    os.close(ours)
    return shown.decode().replace("\r\n", "\n")


def words_in_a_shell(command):
    listed = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {command}"], text=True)
    return listed.splitlines()


def test_what_needs_attention_comes_first_and_bookkeeping_last(training_run, out):
    warnings, losses, done, _ = run("convert", training_run, out).stdout.split("\n\n")
    assert warnings.startswith("Warnings:")
    assert "no tokenizer" in warnings
    assert losses == "Left behind:\n  - optimizer state"
    assert done.startswith(f"Wrote {out}")
    assert "_extra_state" in done.splitlines()[-1]


def test_warnings_and_losses_are_parts_of_the_older_fields(training_run, out):
    report = weightferry.convert(training_run, out, dry_run=True)
    assert set() < set(report.warnings) < set(report.notes)
    assert set() < set(report.losses) < set(report.left_behind)


def test_an_entry_is_withdrawn_by_its_subject_and_only_from_that_copy():
    findings = Findings()
    findings.add(OPTIMIZER_STATE)
    findings.warn("A warning that mentions the optimizer state.")
    other = findings.copy()
    other.withdraw(OPTIMIZER_STATE.about)
    assert (other.losses, other.warnings) == ([], findings.warnings)
    assert findings.losses == ["optimizer state"]


def test_only_a_terminal_gets_colour(training_run):
    assert "\x1b[" in on_a_terminal("inspect", training_run)
    assert "\x1b" not in on_a_terminal("inspect", training_run, NO_COLOR="1")
    assert "\x1b" not in run("inspect", training_run).stdout


def test_a_wrapped_report_has_the_same_words_and_the_same_command(model, tmp_path):
    arguments = "convert", model, "it's my model", "--to", "megatron", "--dry-run"
    shown = on_a_terminal(*arguments, cwd=tmp_path, NO_COLOR="1")
    whole = run(*arguments, cwd=tmp_path).stdout
    assert max(map(len, whole.splitlines())) > 5 * WIDTH
    assert all(len(line) <= WIDTH for line in shown.splitlines() if "my model" not in line)
    (prose, command), (whole_prose, whole_command) = (
        text.split("Load it with:\n") for text in (shown, whole)
    )
    assert prose.split() == whole_prose.split()
    assert words_in_a_shell(command) == shlex.split(whole_command)


def test_an_error_wraps_between_words(model, tmp_path):
    missing = tmp_path / "a folder with a long name, and with many spaces in it"
    shown = on_a_terminal("inspect", missing, stream="stderr", NO_COLOR="1")
    assert str(missing) in shown
    shown = on_a_terminal("inspect", model, "--accept", "nothing", stream="stderr", NO_COLOR="1")
    assert WIDTH // 2 < max(map(len, shown.splitlines())) <= WIDTH
    assert shown.split() == run("inspect", model, "--accept", "nothing", status=2).stderr.split()


@pytest.mark.parametrize("width", range(10, 80, 7))
def test_a_flag_stays_with_its_value(width):
    text = "To go on, pass --drop 'a b c' or --set rope_theta=1e6. Then run: train.py --load x y"
    lines = wrapping.sentences(text, width, "  - ", "    ")
    for part in ("--drop 'a b c'", "--set rope_theta=1e6.", "train.py --load x y"):
        assert any(part in line for line in lines)


@pytest.mark.parametrize("width", [10, 40, 1000])
def test_wrapped_python_is_the_same_code_after_its_imports(width):
    code = (
        "model = a.b.Model.load('x; y, (z', size=12 // ranks); "
        "c.Trainer(model, c.Arguments(rate=1e-08, **more)).train(path='p'); "
        "[setattr(part, 'eps', 1) for part in model.parts()]"
    )
    lines = wrapping.python(code, width)
    assert lines[:3] == ["import a.b", "import c", "# Define these first: more, ranks"]
    assert ast.dump(ast.parse("\n".join(lines[3:]))) == ast.dump(ast.parse(code))


def commands_in(message):
    return [shlex.split(line) for line in message.splitlines()[1:]]


@pytest.mark.parametrize("target", [["my model.GGUF"], ["my model", "--to", "GGUF"]])
def test_the_way_to_gguf_goes_through_hf(training_run, model, tmp_path, target):
    options = "--base", model, "--set", "rms_norm_eps=1e-4"
    refused = run("convert", training_run, *target, *options, cwd=tmp_path, status=2)
    assert not os.listdir(tmp_path)
    ours, (_, script, folder, flag, file) = commands_in(refused.stderr)
    run(*ours[1:], cwd=tmp_path)
    assert json.loads((tmp_path / folder / "config.json").read_text())["rms_norm_eps"] == 1e-4
    assert (script, flag) == ("llama.cpp/convert_hf_to_gguf.py", "--outfile")
    assert re.fullmatch(r"my model\.gguf", file, re.IGNORECASE)


def test_a_hugging_face_folder_goes_straight_to_llama_cpp(model, tmp_path):
    with pytest.raises(weightferry.UsageError) as error:
        weightferry.convert(model, file := tmp_path / "model.gguf")
    assert commands_in(str(error.value)) == [
        ["python", "llama.cpp/convert_hf_to_gguf.py", str(model), "--outfile", str(file)]
    ]
