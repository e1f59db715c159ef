"""A Cerebras run goes to another release with its optimizer, schedulers, data loader and params."""

import shutil

import numpy as np
import pytest
import yaml
from support import samples

import weightferry
from weightferry import RefusedError, convert, diff
from weightferry.dialects.cerebras import upgrading
from weightferry.dialects.cerebras.releases import Release
from weightferry.formats.cerebras import mdl, trees
from weightferry.storage import locate
from weightferry.tensors import Tensor

FLAT = {
    "model": {"precision_opt_level": 2},
    "optimizer": {
        "optimizer_type": "AdamW",
        "beta1": 0.9,
        "beta2": 0.95,
        "weight_decay_rate": 0.1,
        "learning_rate": [
            {"scheduler": "Linear", "initial_learning_rate": 0, "end_learning_rate": 1, "steps": 5},
            {"scheduler": "CosineDecay", "learning_rate": 1, "decay_steps": 9},
        ],
    },
    "runconfig": {"save_losses": True, "keep_checkpoint_max": 3, "use_cs_grad_accum": False},
    "train_input": {"batch_size": 8},
    "csconfig": {},
}


@pytest.fixture
def run():
    return samples.folders("cerebras")["cs210_train"] / "checkpoint"


def sections(folder):
    (file,) = folder.glob("*.mdl")
    state = mdl.read_state(locate(file))
    del state["model"]
    plain = lambda _, leaf: leaf.read().tolist() if isinstance(leaf, Tensor) else leaf  # noqa: E731
    return trees.mapped(state, plain, "")


def params(folder):
    return yaml.safe_load((folder / "params.yaml").read_text())


@pytest.mark.parametrize("release", ["cs-2.3", "cs-2.10"])
def test_every_section_is_kept(release, run, out):
    report = convert(run, out, release, verify=True)
    assert not report.left_behind
    assert sections(out) == sections(run)
    assert sections(out)["dataloader"]["samples_streamed"] == 4
    ours, theirs = params(out)["trainer"], params(run)["trainer"]
    assert ours["init"].pop("model").items() <= theirs["init"].pop("model").items()
    assert ours == theirs
    assert diff(run, out, training_state=True).same


def test_the_weights_alone(run, out):
    report = convert(run, out, "cerebras", training_state=False)
    assert "optimizer state" in report.left_behind
    assert weightferry.open(out).training_state is None


def test_the_moments_follow_their_weights_to_other_names(run, out):
    state = weightferry.open(run).training_state
    assert (state.step, state.settings.schedule.style) == (2, "cosine")
    stored = mdl.read_state(locate(run / "checkpoint_2.mdl"))["optimizer"]["state"]
    moments = state.slots["exp_avg"]
    assert np.array_equal(
        moments["model.norm.weight"].numpy(), stored[1]["exp_avg"].read().view("f4")
    )
    # RoPE's rows are stored in pairs there, and in two halves here.
    query = stored[2]["exp_avg"].read().view("f4").reshape(4, 4, 2, 32).swapaxes(1, 2)
    assert np.array_equal(
        moments["model.layers.0.self_attn.q_proj.weight"].numpy(), query.reshape(32, 32)
    )
    convert(run, out, "megatron", training_state=True, verify=True)
    assert diff(run, out, training_state=True).same


def test_flat_params_are_upgraded_release_by_release():
    written = {"model": {"hidden_size": 4}}
    assert upgrading.upgraded(FLAT, written, Release(2, 0)) == FLAT | written
    assert upgrading.upgraded(FLAT, written, Release(2, 5)) == {
        "model": {"hidden_size": 4},
        "optimizer": {
            "optimizer_type": "AdamW",
            "betas": [0.9, 0.95],
            "weight_decay": 0.1,
            "learning_rate": [
                {"scheduler": "Linear", "initial_learning_rate": 0, "end_learning_rate": 1}
                | {"total_iters": 5},
                {"scheduler": "CosineDecay", "initial_learning_rate": 1, "total_iters": 9},
            ],
        },
        "runconfig": {"max_checkpoints": 3, "precision_opt_level": 2},
        "train_input": {"batch_size": 8, "micro_batch_size": None},
    }


def test_what_would_not_go_on_is_refused(run, tmp_path, out):
    with pytest.raises(RefusedError, match=r"trainer section.*--no-training-state"):
        convert(run, out, "cs-2.2")
    sparse = shutil.copytree(run, tmp_path / "sparse")
    (document := params(sparse))["trainer"]["init"]["sparsity"] = {"sparsity": 0.5}
    (sparse / "params.yaml").write_text(yaml.safe_dump(document))
    with pytest.raises(RefusedError, match=r"sparse.*--no-training-state"):
        convert(sparse, out, "cerebras")
    assert not out.exists()
