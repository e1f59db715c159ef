"""Ten times the layers take ten times the work, with and without optimizer state."""

import cProfile
import pstats

import pytest
import yaml
from support import files

from weightferry import convert
from weightferry.dialects.cerebras.dialect import PARAMS, Cerebras
from weightferry.dialects.cerebras.releases import Release
from weightferry.dialects.hf import config
from weightferry.findings import Findings
from weightferry.formats.cerebras import hdf5_state
from weightferry.model import Model
from weightferry.tensors import DType, Zeros

SIZES = {"vocab_size": 7, "hidden_size": 6, "intermediate_size": 5, "num_attention_heads": 3}


def save_run(folder, layers, release):
    settings = SIZES | {"model_type": "llama", "num_hidden_layers": layers}
    architecture = config.read(settings, "the test's model")[1]
    weights = {w: Zeros(shape, DType.float32) for w, shape in architecture.shapes().items()}
    state = Cerebras(release).write(Model(architecture, weights), Findings())
    moments = {n: {"exp_avg": t, "exp_avg_sq": t} for n, t in enumerate(state.tensors.values())}
    run = {"model": state.tensors, "optimizer": {"state": moments, "param_groups": [{"lr": 1.0}]}}
    files.write([hdf5_state.lay_out("run.mdl", run, {}, release)], folder)
    (folder / PARAMS).write_text(yaml.safe_dump(state.configs[PARAMS].values))
    return folder


@pytest.mark.parametrize("keeps_state", [False, True])
@pytest.mark.parametrize("release", [Release(2, 3), Release(2, 10)], ids=str)
def test_reading_and_writing_are_linear(release, keeps_state, tmp_path):
    def calls(layers):
        source = save_run(tmp_path / str(layers), layers, release)
        with cProfile.Profile() as profile:
            convert(
                source, tmp_path / "out", str(release), dry_run=True, training_state=keeps_state
            )
        return pstats.Stats(profile).total_calls

    _, few, more, most = map(calls, (1, 2, 4, 22))  # the first run imports
    assert (most - more) / 18 < 1.03 * (more - few) / 2
