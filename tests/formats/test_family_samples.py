"""Megatron-Bridge's checkpoints of each family convert to their Hugging Face twins, and back."""

import json

import pytest
from support import family_samples

import weightferry
from weightferry import storage
from weightferry.containers.dcp import INDEX, DistributedCheckpoint

SAMPLES = family_samples.by_name()
# These compute what an older family does, so only `--model` or a record tells them from it.
_ALIASES = "hy_v3", "glm4_moe_lite"


def tensors_in(folder):
    """The shape of each tensor by its stored name."""
    shapes = {}
    for file in folder.glob("*.safetensors"):
        data = file.read_bytes()
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        shapes |= {name: entry["shape"] for name, entry in header.items() if "shape" in entry}
    for index in folder.rglob(INDEX):
        stored = DistributedCheckpoint(storage.locate(index.parent))
        shapes |= {key: stored.tensor(key).shape for key in stored.keys if stored.is_tensor(key)}
    assert shapes
    return shapes


def without_vocabulary(shapes):
    """We pad it for every tensor parallel size, and Megatron loads it with any padding."""
    padded = "word_embeddings.weight", "output_layer.weight"
    return {key: shape[1:] if key.endswith(padded) else shape for key, shape in shapes.items()}


def assert_same_model(first, second):
    found = weightferry.diff(first, second)
    assert (found.settings, found.weights) == ([], [])
    assert found.layers, "they were compared by name only"


@pytest.mark.parametrize("name", SAMPLES)
def test_a_checkpoint_of_bridge_converts_with_no_flag(name, out):
    expected = SAMPLES[name] / "expected_hf"
    weightferry.convert(SAMPLES[name] / "checkpoint", out)
    assert tensors_in(out) == tensors_in(expected)
    assert_same_model(expected, out)
    ours, theirs = (json.loads((each / "config.json").read_text()) for each in (out, expected))
    assert ours["model_type"] == theirs["model_type"]
    assert ours["architectures"] == theirs["architectures"]


@pytest.mark.parametrize("name", family_samples.of_the_current_bridge())
def test_we_write_the_keys_and_shapes_that_bridge_does(name, out):
    weightferry.convert(SAMPLES[name] / "expected_hf", out, "megatron")
    ours, theirs = tensors_in(out), tensors_in(SAMPLES[name] / "checkpoint")
    assert without_vocabulary(ours) == without_vocabulary(theirs)
    assert_same_model(SAMPLES[name] / "checkpoint", out)


@pytest.mark.parametrize("name", family_samples.of_the_current_bridge())
def test_our_checkpoint_comes_back_after_training_drops_our_record(name, tmp_path):
    expected = SAMPLES[name] / "expected_hf"
    weightferry.convert(expected, tmp_path / "run", "megatron")
    (tmp_path / "run/release/weightferry.json").unlink()
    weightferry.convert(
        tmp_path / "run", tmp_path / "back", model=name if name in _ALIASES else None
    )
    assert tensors_in(tmp_path / "back") == tensors_in(expected)
    assert_same_model(expected, tmp_path / "back")
