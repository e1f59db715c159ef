"""Refusals about the runs of Trainer, FSDP, verl and DeepSpeed."""

import numpy as np

from advice.following import Refused
from advice.inputs import edit_json, edit_weights


def run_without_a_config(make):
    base = make.sample("trainers/trainer_fsdp2", "expected_hf")
    knows = {"DIR": base, "--config": base / "config.json"}
    return Refused(make.convert(make.sample("trainers/trainer_fsdp2")), knows)


def step_that_a_trainer_did_not_save(make):
    command = make.convert(make.sample("trainers/verl_fsdp2"), "--iteration", "7")
    return Refused(command, {"--iteration": "2"})


def _unknown_run(make, name):
    run = make.sample(f"trainers/{name}")
    edit_json(next(run.rglob("config.json")).parent, model_type="next_month")
    return run


def numbered_optimizer_for_an_unknown_architecture(make):
    return Refused(make.convert(_unknown_run(make, "verl_fsdp2"), "--training-state"))


def sharded_optimizer_for_unknown_experts(make):
    run = _unknown_run(make, "deepspeed_zero3_moe")
    return Refused(make.convert(run, "--to", "fsdp", "--training-state"))


def optimizer_with_prediction_layers(make):
    run = _unknown_run(make, "trainer_fsdp2_full")
    edit_weights(run / "checkpoint-2", lambda _: {"mtp.fc.weight": np.ones((2, 2), np.float32)})
    return Refused(make.convert(run, "--training-state"))
