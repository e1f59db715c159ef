"""Looking into Cerebras checkpoints, and changing them as a user or a run would."""

import shutil

import torch
import yaml
from safetensors.torch import load_file

from support import models, samples
from weightferry.formats.cerebras import mdl
from weightferry.proof.arrays import as_torch
from weightferry.storage import locate

# What release 1.9 can hold: no groups, and the usual head size and base.
OLDEST = {"num_key_value_heads": 8, "head_dim": 6, "rope_theta": 10000.0}


def sample(name):
    return samples.folders("cerebras")[name]


def copy_of_sample(name, folder):
    return shutil.copytree(sample(name) / "checkpoint", folder / name)


def only(folder, glob):
    (file,) = folder.glob(glob)
    return file


def params(folder):
    return yaml.safe_load(only(folder, "*.yaml").read_text())


def section(folder):
    document = params(folder)
    return document.get("trainer", {}).get("init", document)["model"]


def edit_params(folder, *removed, sections=None, **changes):
    kept = {key: value for key, value in section(folder).items() if key not in removed}
    only(folder, "*.yaml").write_text(yaml.safe_dump({"model": kept | changes, **(sections or {})}))
    return folder


def stored(folder):
    """The tensors under their Cerebras names."""
    weights = mdl.read(locate(only(folder, "*.mdl"))).weights
    return {name.removeprefix("model."): as_torch(t.read(), t.dtype) for name, t in weights.items()}


def save_with_torch(folder, tensors, **sections):
    torch.save({"model": tensors, **sections}, only(folder, "*.mdl"))
    return folder


def error_against_sample(folder, name):
    """How far transformers' logits for `folder` are from the Model Zoo's own for the sample."""
    theirs = load_file(sample(name) / "logits.safetensors")
    return models.error(models.logits(folder, theirs["input_ids"][0]), theirs["logits"][0].numpy())
