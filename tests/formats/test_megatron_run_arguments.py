"""Every argument of a Megatron run is carried, named in the report, or irrelevant to training."""

import numpy as np
import pytest
from judges import Judge
from support import samples
from support.runs import edit_args

import weightferry
from weightferry import convert
from weightferry.dialects.megatron.launch import irrelevant_arguments, run_arguments
from weightferry.dialects.megatron.launch.run_arguments import DEFAULTS, ONLY_IN_BRIDGE, SECTIONS

EMBEDDING = "model.embed_tokens.weight"
# A name goes here, or among the irrelevant ones, only after a look at what Megatron does with it.
NAMED = """
    allow_ambiguous_pad_tokens csa_dense_mode data_sharding dataloader_type dsa_fwd_use_dense_attn
    fim_data fp32_residual_connection fp4 fp8 freeze_all_layers logits_load_directory
    max_seq_length_per_sample moe_enable_routing_replay moe_expert_capacity_factor
    moe_expert_rank_capacity_factor moe_router_force_biased moe_router_force_load_balancing mtp_hsm
    pad_packed_seq_alignment perform_rl_step phase_transition_iterations sequence_packing_scheduler
    sft te_precision_config_file train_full_dataset use_kitchen_attention use_mup use_varlen_dataset
"""


@pytest.fixture(scope="module")
def installed():
    with Judge("megatron_settings") as judge:
        parts = "argument_defaults", "field_defaults", "flags", "section_defaults"
        return {part: judge(part) for part in parts}


@pytest.fixture
def saved_run():
    return samples.folders("trainers")["megatron_rank_files_distrib_optim"] / "checkpoint"


@pytest.fixture
def run(saved_run, tmp_path):
    """One whose arguments can be edited without importing Megatron."""
    convert(saved_run, tmp_path / "run", "megatron")
    return tmp_path / "run"


def resumed(run, out, to="megatron", **options):
    report = convert(run, out, to, training_state=True, **options)
    return report.how_to_load + " ", " ".join(n for n in report.notes if "are not carried," in n)


def test_every_argument_of_the_installed_release_is_classified(installed):
    names = set(installed["argument_defaults"]).union(*installed["section_defaults"].values())
    assert len(names) > 900
    others = {name for name in names - DEFAULTS.keys() if not irrelevant_arguments.has(name)}
    assert sorted(others) == sorted(NAMED.split())


def test_the_installed_defaults_ask_for_nothing(installed):
    defaults = installed["argument_defaults"]
    assert not run_arguments.changed(run_arguments.carried(defaults))
    fields = run_arguments.of_model_config(installed["field_defaults"])
    for values in (defaults, fields, *installed["section_defaults"].values()):
        assert not run_arguments.not_carried(values)


def test_what_is_carried_has_a_flag_and_a_field(installed):
    flags = {"--" + name.replace("_", "-") for name in DEFAULTS.keys() - ONLY_IN_BRIDGE}
    assert not flags - set(installed["flags"])
    fields = installed["section_defaults"] | {"model": installed["field_defaults"]}
    lacking = {
        name for part in SECTIONS.keys() & fields for name in SECTIONS[part] - fields[part].keys()
    }
    assert lacking == {"freeze_language_model", "freeze_vision_model", "freeze_vision_projection"}


@pytest.mark.parametrize("name", [n for n in samples.folders("trainers") if "megatron" in n])
def test_an_ordinary_run_loses_nothing(name):
    state = weightferry.open(samples.folders("trainers")[name] / "checkpoint").training_state
    assert not run_arguments.not_carried(state.settings.native["megatron"]["args"])


def test_changed_arguments_are_printed_and_defaults_are_not(run, out):
    schedule = "0:4 1K:8"
    edit_args(run, seed=7, eod_mask_loss=True, iterations_to_skip=[5, 9], hidden_dropout=0.1)
    command, lost = resumed(edit_args(run, step_batch_size_schedule=schedule), out)
    for flag in ("--seed 7", "--eod-mask-loss", "--iterations-to-skip 5 9", "--hidden-dropout 0.1"):
        assert f" {flag} " in command
    assert f"--step-batch-size-schedule '{schedule}'" in command
    assert not any(flag in command for flag in ("--global-batch-size", "--moe-", "--mtp-"))
    assert not lost


def test_other_arguments_are_named(run, tmp_path):
    edit_args(run, fp8="hybrid", fim_data=True, label_smoothing=0.1, my_switch=False, seed=7)
    lost = resumed(run, tmp_path / "megatron")[1]
    assert all(s in lost for s in ("fp8 = 'hybrid'", "fim_data = True", "label_smoothing = 0.1"))
    assert "my_switch" not in lost
    assert "seed" not in lost
    assert "seed = 7" in resumed(run, tmp_path / "hf", "hf")[1]


def test_a_batch_that_still_grows_is_pointed_out(run, out):
    report = convert(edit_args(run, rampup_batch_size=[2, 2, 1000]), out, "megatron")
    assert "--rampup-batch-size 2 2 1000" in report.how_to_load
    assert "ignores its rampup_batch_size" in " ".join(report.notes)


def test_vocab_size_cuts_the_rows_of_every_slot(saved_run, out):
    whole = weightferry.open(saved_run).training_state.slots
    size = len(np.asarray(whole["master"][EMBEDDING]))
    assert (
        f"--padded-vocab-size {size} " in resumed(saved_run, out, vocab_size=size, verify=True)[0]
    )
    stored = weightferry.open(out, vocab_size=128, accept=["vocab_size"]).training_state.slots
    for slot, tensors in stored.items():
        rows = np.asarray(tensors[EMBEDDING])
        assert np.array_equal(rows[:size], whole[slot][EMBEDDING])
        assert size < len(rows)
        assert slot == "master" or not rows[size:].any()


def test_a_second_move_keeps_the_trained_rows_of_the_first(saved_run, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    once = resumed(saved_run, first)[0].replace(str(first), "")
    assert resumed(first, second, verify=True)[0].replace(str(second), "") == once
