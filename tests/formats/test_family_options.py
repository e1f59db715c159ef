"""`diff`, `--dtype fp8`, `--text-only` and the other formats, on a sample of each family."""

import json
import re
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
    assert "vision_config" not in config
    assert b"visual." not in (out / "model.safetensors").read_bytes()
    if kind != "glm5_next":  # transformers has no causal class for its language model alone
        assert config["architectures"][0].endswith("ForCausalLM")
        assert not [key for key in config if "vision" in key or "image" in key]
    found = weightferry.diff(SAMPLES[kind] / "expected_hf", out, text_only=True)
    assert (found.settings, found.weights) == ([], [])


def test_a_base_is_not_blamed_for_the_tokenizer_of_the_run(out):
    """Bridge added a token to this one, beyond the embedding's 90 rows."""
    sample = family_samples.by_name()["qwen3_5"]
    weightferry.convert(sample / "checkpoint", out, base=sample / "expected_hf")
    assert json.loads((out / "config.json").read_text())["text_config"]["vocab_size"] == 90


def assert_one_sentence(message):
    assert message.endswith(".")
    assert not re.search(r"\. |\n", message), message


@pytest.mark.parametrize("to", ["nemo", "cerebras", "megatron-legacy"])
@pytest.mark.parametrize("name", family_samples.of_the_current_bridge())
def test_another_format_holds_the_model_or_says_in_one_sentence_that_it_cannot(name, to, out):
    source = family_samples.by_name()[name] / "expected_hf"
    try:
        weightferry.convert(source, out, to)
    except RefusedError as refusal:
        message = str(refusal)
    else:
        found = weightferry.diff(source, out)
        assert (found.settings, found.weights) == ([], [])
        return
    assert "--accept" not in message
    assert_one_sentence(message)
    assert not out.exists()


@pytest.mark.parametrize("to", ["megatron", "megatron-torch", "nemo", "cerebras"])
@pytest.mark.parametrize("kind", ["mistral3", "glm5_next"])
def test_a_language_model_that_needs_its_class_is_refused_in_one_sentence(kind, to, out):
    with pytest.raises(RefusedError) as refusal:
        weightferry.convert(SAMPLES[kind] / "expected_hf", out, to, text_only=True)
    assert "--accept" not in str(refusal.value)
    assert_one_sentence(str(refusal.value))
