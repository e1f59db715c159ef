"""Refusals about files that are incomplete, or that disagree with each other."""

import json
import shutil

from advice.following import Refused


def _megatron_with_state_of_another_rank(make):
    run = make.sample("trainers/megatron_rank_files_distrib_optim_tp")
    first, second = sorted(run.glob("iter_*/mp_rank_*"))
    shutil.copy(first / "distrib_optim.pt", second)
    return run


def _deepspeed_with_state_of_another_rank(make):
    run = make.sample("trainers/deepspeed_zero2")
    shutil.copy(*sorted(run.rglob("*_optim_states.pt"))[:2])
    return run


def float32_from_masters_of_another_megatron_rank(make):
    return Refused(make.convert(_megatron_with_state_of_another_rank(make), "--dtype", "float32"))


def masters_of_another_rank_in_a_diff(make):
    run = _megatron_with_state_of_another_rank(make)
    return Refused(["diff", run, run, "--training-state"])


def float32_from_masters_of_another_deepspeed_rank(make):
    return Refused(make.convert(_deepspeed_with_state_of_another_rank(make), "--dtype", "float32"))


def training_state_of_another_deepspeed_rank(make):
    return Refused(make.convert(_deepspeed_with_state_of_another_rank(make), "--training-state"))


def index_with_a_tensor_that_no_shard_has(make):
    source = make.converted(make.llama(), "hf", max_shard_size="20kB")
    index = json.loads((file := source / "model.safetensors.index.json").read_text())
    index["weight_map"]["value.weight"] = index["weight_map"]["model.norm.weight"]
    file.write_text(json.dumps(index))
    return Refused(make.convert(source), {"GLOB": "value.*"})
