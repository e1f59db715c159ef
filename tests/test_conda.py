"""conda's Python is built against old headers, so it lacks some calls of the system."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import models, plans, stopping

import weightferry

PYTHON = Path(__file__).parents[1] / ".envs/conda/bin/python"  # made by `make test`

_WITHOUT_OPTIONAL_CALLS = """
import fcntl, mmap, os, sys
for name in "RWF_NOWAIT O_DIRECT SEEK_HOLE SEEK_DATA posix_fadvise sched_getaffinity".split():
    vars(os).pop(name, None)
vars(fcntl).pop("F_GET_SEALS", None)
vars(mmap).pop("MADV_HUGEPAGE", None)
from weightferry import cli
cli.main()
"""


@pytest.fixture
def source(tmp_path):
    """Its tensors are large enough for direct reads and writes."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 1024}
    return plans.save_llama(tmp_path / "source", **sizes)


@pytest.mark.skipif(not PYTHON.exists(), reason="`make test` builds this with micromamba")
def test_a_conversion_a_diff_and_a_resume_under_the_newest_python_of_conda_forge(
    source, out, tmp_path
):
    def run(*arguments):
        return subprocess.check_output([PYTHON, "-m", "weightferry", *arguments], text=True)

    run("convert", source, out, "--to", "megatron", "--verify")
    assert "The same model" in run("diff", source, out)

    back = "convert", out, tmp_path / "back", "--json"
    killed = subprocess.run([PYTHON, *stopping.command("SIGKILL", 60, *back)[1:]])
    assert killed.returncode == -signal.SIGKILL
    report = subprocess.check_output([PYTHON, *stopping.command("SIGKILL", 0, *back)[1:]])
    assert json.loads(report)["resumed_bytes"] > 0
    models.assert_same_weights(source, tmp_path / "back")


def test_a_python_with_none_of_the_optional_calls_writes_the_same_bytes(source, out, tmp_path):
    command = [sys.executable, "-c", _WITHOUT_OPTIONAL_CALLS, "convert", source, out, "--verify"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONDEVMODE": "1"})
    weightferry.convert(source, tmp_path / "usual")
    assert models.contents(out) == models.contents(tmp_path / "usual")


def test_cerebras_asks_for_h5py_where_it_is_not_installed(source, out):
    hidden = "import sys; sys.modules['h5py'] = None; from weightferry import cli; cli.main()"
    command = [sys.executable, "-c", hidden, "convert", source, out, "--to", "cerebras"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "pip install h5py" in result.stderr
