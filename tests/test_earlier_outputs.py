"""What a release wrote opens whole in every later one. Never write this archive again: add one.

Each model in it has `hf`, the original, beside its conversions by weightferry 0.1.0. Their
weightferry.json files, of format_version 1, hold accepted settings, added biases, padding, a
shortened length and unknown config keys.
"""

import tarfile
from pathlib import Path

import pytest
from support import models

from weightferry import convert

OUTPUTS = [
    *(
        f"llama/{to}"
        for to in ("megatron", "megatron-torch", "megatron-legacy", "nemo", "cerebras")
    ),
    "llama4/megatron",
    "llama4/nemo",
    "mistral/megatron-legacy",
    "mistral/cs-2.3",
]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).parent / "data/written-by-0.1.0.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.mark.parametrize("output", OUTPUTS)
def test_an_output_of_0_1_0_converts_back_to_its_original(released, out, output):
    original = (released / output).with_name("hf")
    convert(released / output, out)
    models.assert_same_weights(out, original)
    assert models.settings(out) == models.settings(original)
    before, after = models.contents(original), models.contents(out)
    for files in (before, after):
        del files["config.json"], files["model.safetensors"]
    assert after == before
