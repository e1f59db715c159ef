"""The optimizer state in the samples that Megatron saved, and what is refused of it."""

import re
import shutil
import zipfile

import numpy as np
import pytest
from advice.inputs import edit_pickle, with_key_renamed
from safetensors.numpy import load_file
from support import samples

import weightferry
from weightferry import DamagedError, RefusedError, WeightferryError, convert
from weightferry.model.training import Schedule

SAMPLES = {
    name.removeprefix("megatron_"): folder
    for name, folder in samples.folders("trainers").items()
    if name.startswith("megatron_") and (folder / "expected_optimizer.safetensors").exists()
}


@pytest.mark.parametrize("name", SAMPLES)
def test_the_state_is_what_the_run_held(name, out):
    expected = load_file(SAMPLES[name] / "expected_optimizer.safetensors")
    about = samples.about(SAMPLES[name])
    checkpoint = weightferry.open(SAMPLES[name] / "checkpoint")
    state = checkpoint.training_state
    if "fsdp_dtensor" in name:  # its weights are the masters
        expected |= {f"master/{n}": np.asarray(w) for n, w in checkpoint.weights.items()}
    found = {f"{slot}/{n}": t for slot, tensors in state.slots.items() for n, t in tensors.items()}
    assert found.keys() == expected.keys()
    assert [key for key in found if not np.array_equal(found[key], expected[key])] == []

    settings = state.settings
    assert state.step == settings.iteration == about["step"]
    adamw = {key: getattr(settings, key) for key in about["adamw"]}
    assert adamw | {"betas": list(settings.betas)} == about["adamw"]
    assert settings.consumed_samples == settings.batch_size * state.step
    assert settings.decays_vectors is False

    convert(SAMPLES[name] / "checkpoint", out, "megatron", verify=True)  # checks every master
    assert weightferry.open(out).training_state.step == state.step


def test_an_old_release_counts_its_schedule_in_samples(out):
    run = samples.folders("megatron")["dist_llama_tp2pp2_distopt_v009"] / "checkpoint"
    settings = weightferry.open(run).training_state.settings
    assert (settings.step, settings.iteration, settings.total_steps) == (1, 240, 1000)
    assert settings.schedule == Schedule(
        style="linear", peak_lr=1e-4, min_lr=1e-5, warmup_steps=10, decay_steps=1000
    )
    assert settings.native["megatron"]["opt_param_scheduler"]["lr_warmup_steps"] == 80
    convert(run, out, "megatron", verify=True)


def test_weights_alone_have_no_state(out):
    convert(SAMPLES["dp_reshardable_dp"] / "checkpoint", out, "megatron", training_state=False)
    assert weightferry.open(out).training_state is None


def rank_folder(name, tmp_path):
    run = shutil.copytree(SAMPLES[name] / "checkpoint", tmp_path / "run")
    return run, min(run.glob("iter_*/mp_rank_*"))


def text(old, new):
    return lambda content: with_key_renamed(content, old, new)


@pytest.mark.parametrize(
    ("file", "edit", "named"),
    [
        ("distrib_optim.pt", text("exp_avg_sq", "momentum_buffer"), "momentum_buffer .* Muon"),
        ("distrib_optim.pt", text("param_torch:bfloat16", "param_torch:uint8"), "FP8"),
        ("distrib_optim.pt", text("buckets_coalesced", "older"), "padded buckets"),
        ("distrib_optim.pt", lambda c: c.replace(b"Float", b"Short"), "precision-aware"),
        ("model_optim_rng.pt", text("adam", "muon"), "the optimizer is .muon"),
        ("model_optim_rng.pt", text("step", "pets"), "lacks the number of Adam's steps"),
    ],
)
def test_what_is_not_adam_in_float32_is_refused_by_name(file, edit, named, tmp_path, out):
    run, rank = rank_folder("rank_files_distrib_optim", tmp_path)
    edit_pickle(rank / file, edit)
    with pytest.raises(RefusedError, match=f"(?s){named}.*--no-training-state"):
        convert(run, out, "megatron")
    convert(run, out, "megatron", training_state=False)


@pytest.mark.parametrize(
    ("setting", "named"),
    [("use_precision_aware_optimizer", "precision-aware"), ("fp8_param_gather", "fp8_param")],
)
def test_a_run_that_kept_less_than_float32_is_refused(setting, named, tmp_path):
    run, rank = rank_folder("rank_files_distrib_optim", tmp_path)
    switch = re.compile(b"(%b(?:q.|r....))\x89" % setting.encode(), re.DOTALL)  # a pickled False
    edit_pickle(rank / "model_optim_rng.pt", lambda content: switch.sub(b"\\1\x88", content))
    with pytest.raises(RefusedError, match=named):
        _ = weightferry.open(run).training_state.slots


def test_a_lost_file_of_state_is_named_and_spares_the_weights(tmp_path, out):
    run, rank = rank_folder("rank_files_distrib_optim_tp", tmp_path)
    (rank / "distrib_optim.pt").unlink()
    with pytest.raises(DamagedError, match=r"mp_rank_00.*lacks distrib_optim.pt"):
        _ = weightferry.open(run).training_state.slots
    convert(run, out)


def test_the_state_of_another_rank_is_found_out_before_the_commit(tmp_path, out):
    run, rank = rank_folder("rank_files_distrib_optim_tp", tmp_path)
    shutil.copy(rank / "distrib_optim.pt", rank.with_name("mp_rank_01"))
    with pytest.raises(WeightferryError, match=r"mp_rank_01.* does not round to that weight"):
        convert(run, out, "megatron")
    assert not out.exists()


def test_masters_of_other_weights_are_refused(tmp_path):
    run, rank = rank_folder("rank_files_distrib_optim", tmp_path)
    with zipfile.ZipFile(rank / "distrib_optim.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(rank / "distrib_optim.pt", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content[4:] + content[:4] if "/data/" in name else content)
    with pytest.raises(RefusedError, match="round to no weight"):
        _ = weightferry.open(run).training_state.slots
