"""Refusals about the state of Megatron's optimizer."""

import shutil

from advice.following import Refused


def optimizer_state_of_another_rank(make):
    run = make.sample("trainers/megatron_rank_files_distrib_optim_tp")
    first, second = sorted(run.glob("iter_*/mp_rank_*"))
    shutil.copy(first / "distrib_optim.pt", second)
    return Refused(make.convert(run, "--to", "megatron"))
