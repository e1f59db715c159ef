"""What a release wrote opens whole in every later one. Never write these archives again: add one.

Each model in them has `hf`, the original, beside its conversions by that release. Their
weightferry.json files, of format_version 1, hold accepted settings, added biases, padding, scales
that went into the weights, a shortened length and unknown config keys.
"""

import tarfile
from pathlib import Path

import pytest
from support import models

from weightferry import convert, diff

_FORMATS = "megatron", "megatron-torch", "megatron-legacy", "nemo", "cerebras"
OUTPUTS = [
    *(f"0.1.0/llama/{to}" for to in _FORMATS),
    "0.1.0/llama4/megatron",
    "0.1.0/llama4/nemo",
    "0.1.0/mistral/megatron-legacy",
    "0.1.0/mistral/cs-2.3",
    *(f"0.3.0/llama_attention_bias/{to}" for to in _FORMATS),
    "0.3.0/qwen3_moe/megatron-torch",
    "0.3.0/qwen3_moe/nemo",
    "0.3.0/deepseek_v3/megatron",
    "0.3.0/gemma/nemo",
    "0.3.0/gpt2/megatron",
    "0.3.0/gpt2/cs-2.3",
    "0.3.0/scout_text/nemo",
]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    for release in {output.partition("/")[0] for output in OUTPUTS}:
        with tarfile.open(Path(__file__).parent / f"data/written-by-{release}.tar.xz") as archive:
            archive.extractall(folder / release, filter="data")
    return folder


@pytest.mark.parametrize("output", OUTPUTS)
def test_an_earlier_output_converts_back_to_its_original(released, out, output):
    original = (released / output).with_name("hf")
    convert(released / output, out)
    models.assert_same_weights(out, original)
    assert models.settings(out) == models.settings(original)
    before, after = models.contents(original), models.contents(out)
    for files in (before, after):
        del files["config.json"], files["model.safetensors"]
    assert after == before


def test_scales_that_went_into_the_weights_give_the_same_model(released, out):
    original = released / "0.3.0/granite/hf"
    convert(original.with_name("megatron"), out)
    assert diff(original, out).same
    assert models.error(models.logits(out), models.logits(original)) < 1e-5
