"""The benchmarks make their inputs with our internals, so a change there can break them."""

import subprocess
import sys
from pathlib import Path

import pytest

import weightferry

ROOT = Path(__file__).parents[1]


def make(module, *arguments):
    command = sys.executable, "-m", f"benchmarks.{module}", *arguments
    subprocess.run(command, cwd=ROOT, check=True)


def test_the_run_of_megatron_has_its_optimizer_state(tmp_path):
    make("run_files", "tiny", "2", tmp_path / "run")
    assert weightferry.open(tmp_path / "run").training_state.step == 9


@pytest.mark.parametrize("stored_as", ["hf", "megatron", "nemo"])
def test_a_sparse_checkpoint_has_the_weights_of_a_real_one(tmp_path, stored_as):
    make("synthetic", "tiny", tmp_path / "real")
    make("hollow", "tiny", tmp_path / "sparse", stored_as)
    real, sparse = (weightferry.open(tmp_path / name) for name in ("real", "sparse"))
    assert set(sparse.weights) == set(real.weights)
