"""Refusals about optimizer state."""

import shutil

from advice.following import Refused

RUN = "trainers/megatron_fully_reshardable_tp"


def training_state_of_a_source_without_any(make):
    return Refused(make.convert(make.llama(), "--training-state"))


def training_state_to_compare_with_a_side_that_has_none(make):
    run, twin = make.sample(RUN), make.sample(RUN, "expected_hf")
    return Refused(["diff", run, twin, "--training-state"])


def training_state_for_a_format_without_a_place(make):
    return Refused(make.convert(make.sample(RUN), "--to", "megatron-torch", "--training-state"))


def training_state_that_an_edit_would_spoil(make):
    flags = "--to", "megatron", "--undo", "gate-up-swapped"
    return Refused(make.convert(make.sample(RUN), *flags))


def params_of_two_runs_beside_a_checkpoint(make):
    source = make.sample("cerebras/cs210_train")
    other = shutil.copy(source / "params.yaml", source / "other.yaml")
    other.write_text(other.read_text() + "\nlabel: another run\n")
    return Refused(make.convert(source, "--to", "cerebras"), {"--config": source / "params.yaml"})


def minimum_rate_for_a_run_that_records_its_own(make):
    return Refused(make.convert(make.sample(RUN), "--to", "megatron", "--min-lr", "0.001"))
