"""Helpers for the sources that have Meta's names, or Megatron's with their settings elsewhere."""

import json
import shutil

import weightferry
from support import samples


def sample(name):
    return samples.folders("trainers")[name]


def copy(name, folder, **params):
    """A sample's checkpoint, with changes to its params.json. None removes a key."""
    shutil.copytree(sample(name) / "checkpoint", folder)
    if params:
        values = json.loads((folder / "params.json").read_text()) | params
        kept = {key: value for key, value in values.items() if value is not None}
        (folder / "params.json").write_text(json.dumps(kept))
    return folder


def base(name, folder, **settings):
    """A folder with only the config of a sample's model."""
    folder.mkdir()
    values = json.loads((sample(name) / "expected_hf/config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | settings))
    return folder


def assert_same_model(found, expected):
    compared = weightferry.diff(found, expected)
    assert compared.weights_compared
    assert not compared.weights
    assert not [s for s in compared.settings if s.name != "max_position_embeddings"]
