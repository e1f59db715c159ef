"""What is known of a schedule from the state of a real scheduler."""

import shutil

import pytest
import torch
from support import samples

import weightferry
from weightferry.formats.trainers.optimizer import schedules
from weightferry.model.training import Schedule


def copy_of_sample(name, tmp_path):
    return shutil.copytree(samples.folders("trainers")[name] / "checkpoint", tmp_path / "run")


def test_torchs_cosine_scheduler_saves_its_whole_schedule():
    optimizer = torch.optim.AdamW([torch.zeros(1)], lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10, eta_min=0.01)
    for step in range(1, 8):
        scheduler.step()
        found = schedules.in_state(scheduler.state_dict())
        assert found["iteration"] == step
        assert schedules.gives(found["schedule"], step, optimizer.param_groups[0]["lr"])
        assert not schedules.gives(found["schedule"], step + 1, optimizer.param_groups[0]["lr"])


def test_one_rate_alone_does_not_tell_a_schedule():
    assert schedules.fitted(1.0, 100, 50, 0.625, {}) is None
    found = schedules.fitted(1.0, 100, 50, 0.625, {40: 0.75})
    assert found == Schedule(style="linear", peak_lr=1.0, warmup_steps=20, decay_steps=100)
    assert schedules.fitted(1.0, 100, 50, 0.625, {30: 1.0, 40: 0.75}) is None


def test_verl_counts_the_steps_of_its_scheduler(tmp_path):
    run = copy_of_sample("verl_fsdp2", tmp_path)
    scheduler = {"base_lrs": [0.5], "last_epoch": 1}
    torch.save({"lr_scheduler": scheduler}, next(run.rglob("extra_state_*_rank_0.pt")))
    settings = weightferry.open(run).training_state.settings
    assert (settings.step, settings.iteration, settings.peak_lr) == (2, 1, 0.5)


@pytest.mark.parametrize("to", ["megatron", "hf"])
def test_a_schedule_that_does_not_give_the_present_rate_is_not_printed(to, tmp_path, out):
    run = copy_of_sample("trainer_plain", tmp_path)
    assert weightferry.open(run).training_state.settings.schedule
    state = torch.load(file := next(run.rglob("optimizer.pt")))
    for group in state["param_groups"]:
        group["lr"] *= 0.3
    torch.save(state, file)
    assert weightferry.open(run).training_state.settings.schedule is None
    notes = " ".join(weightferry.convert(run, out, to, training_state=True).notes)
    assert ("--lr-decay-style" if to == "megatron" else "lr_scheduler_type") in notes
