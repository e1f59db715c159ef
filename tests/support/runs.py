"""Megatron training runs with edited `args`, and the advice of a refusal."""

import re
import shutil

import torch
import yaml

from support import samples


def edit_args(run, *removed, **changes):
    for file in [*run.rglob("common.pt"), *run.rglob("model_optim_rng.pt")]:
        content = torch.load(file, weights_only=False)
        vars(content["args"]).update(changes)
        for key in removed:
            delattr(content["args"], key)
        torch.save(content, file)
    return run


def saved_args(run):
    file = next(iter([*run.rglob("common.pt"), *run.rglob("model_optim_rng.pt")]))
    return vars(torch.load(file, weights_only=False)["args"])


def copy_sample(name, folder, ecosystem="forks"):
    return shutil.copytree(samples.folders(ecosystem)[name] / "checkpoint", folder)


def as_trained(run):
    """Turn our output into what training leaves: a numbered iteration and none of our extras."""
    (run / "release/weightferry.json").unlink()
    (run / "release/run_config.yaml").unlink(missing_ok=True)
    shutil.rmtree(run / "release/tokenizer")
    (run / "release").rename(run / "iter_0000100")
    (run / "latest_checkpointed_iteration.txt").write_text("100")
    return run


def advised_settings(error):
    """Each `--set` that a refusal offers, as the keyword `set` takes it."""
    pairs = re.findall(r"--set (\w+)=(\S+?)\.(?:\s|$)", str(error))
    return [{key: yaml.safe_load(value)} for key, value in pairs]
