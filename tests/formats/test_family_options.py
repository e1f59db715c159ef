"""`diff`, `--dtype fp8`, `--text-only` and the other formats, on a sample of each family."""

import json
import shutil

import pytest
from support import family_samples

import weightferry
from weightferry import RefusedError

SAMPLES = family_samples.by_model_type()
WITH_TOWER = [
    kind
    for kind, folder in SAMPLES.items()
    if "vision_config" in json.loads((folder / "expected_hf/config.json").read_text())
    and kind != "glm5_next"  # transformers has no class for its language model alone
]


@pytest.mark.parametrize("kind", SAMPLES)
def test_diff_finds_one_changed_value(kind, out):
    shutil.copytree(SAMPLES[kind] / "expected_hf", out)
    data = bytearray((out / "model.safetensors").read_bytes())
    data[-1] ^= 0x40
    (out / "model.safetensors").write_bytes(data)
    found = weightferry.diff(SAMPLES[kind] / "checkpoint", out)
    assert not found.same
    assert [weight.differing for weight in found.weights] == [1]


@pytest.mark.parametrize("kind", SAMPLES)
def test_fp8_is_the_same_model_within_its_rounding(kind, out):
    weightferry.convert(SAMPLES[kind] / "checkpoint", out, dtype="fp8")
    assert "float8_e4m3fn" in weightferry.open(out).dtypes
    found = weightferry.diff(SAMPLES[kind] / "expected_hf", out, rtol=2**-4 + 2**-7, atol=1e-3)
    assert (found.settings, found.weights) == ([], [])
    assert found.layers


@pytest.mark.parametrize("kind", WITH_TOWER)
def test_text_only_keeps_the_language_model(kind, out):
    weightferry.convert(SAMPLES[kind] / "checkpoint", out, text_only=True)
    config = json.loads((out / "config.json").read_text())
    assert config["architectures"][0].endswith("ForCausalLM")
    assert not [key for key in config if "vision" in key or "image" in key]
    found = weightferry.diff(SAMPLES[kind] / "expected_hf", out, text_only=True)
    assert (found.settings, found.weights) == ([], [])


@pytest.mark.parametrize("to", ["nemo", "cerebras"])
@pytest.mark.parametrize("kind", SAMPLES)
def test_another_format_holds_the_model_or_says_briefly_that_it_cannot(kind, to, out):
    try:
        weightferry.convert(SAMPLES[kind] / "expected_hf", out, to)
    except RefusedError as refusal:
        message = str(refusal)
    else:
        found = weightferry.diff(SAMPLES[kind] / "expected_hf", out)
        assert (found.settings, found.weights) == ([], [])
        return
    assert message.count("--accept") <= 1, message
    assert len(message.splitlines()) <= 2, message
    assert not out.exists()
