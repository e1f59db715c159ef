"""The parameters of every family, as transformers holds them and as Trainer groups them."""

import json

import numpy as np
import pytest
import torch
import transformers
from support import edited_samples, family_samples, models

import weightferry
from weightferry.containers.dcp import DistributedCheckpoint
from weightferry.dialects.hf.families import by_model_type
from weightferry.dialects.interface import ReadOptions
from weightferry.findings import Findings
from weightferry.formats.hf.format import HUGGING_FACE
from weightferry.formats.trainers.optimizer.outlines import OUTLINES
from weightferry.formats.trainers.optimizer.parameters import Parameters
from weightferry.storage import locate
from weightferry.tensors import DType
from weightferry.tensors.arithmetic import cast

SAMPLES = {n: f / "expected_hf" for n, f in family_samples.by_name().items() if "_v06" not in n}
TYPES = {name: kind for name, (kind, _) in models.ALL_RECIPES.items()} | {
    f"sample-{name}": json.loads((folder / "config.json").read_text())["model_type"]
    for name, folder in SAMPLES.items()
}


def assert_order_and_groups(model):
    parameters = Parameters(model.config.to_dict())
    trained = [name for name, each in model.named_parameters() if each.requires_grad]
    names = set(model.state_dict()) - set(model.all_tied_weights_keys)
    assert parameters.in_order(sorted(names), "the test") == trained
    decayed = set(transformers.Trainer.get_decay_parameter_names(None, model))
    assert parameters.in_groups(trained)[0] == [name for name in trained if name in decayed]


def test_every_family_that_transformers_has_is_known_and_tested():
    families = {name for name in by_model_type() if name in transformers.CONFIG_MAPPING}
    assert families == OUTLINES.keys()
    assert families <= {*TYPES.values(), "qwen4_exp"}


@pytest.mark.parametrize("name", [n for n, kind in TYPES.items() if kind in OUTLINES])
def test_the_stored_tensors_become_the_parameters(name, saved, out):
    assert_parameters(SAMPLES[name.removeprefix("sample-")] if "-" in name else saved(name), out)


def test_so_do_the_shards_of_a_table_of_ngrams(tmp_path, out):
    assert_parameters(edited_samples.save_whole_qwen4(tmp_path / "qwen4"), out)


def assert_parameters(source, out):
    weightferry.convert(source, out, dtype="float32")
    config = json.loads((out / "config.json").read_text())
    model = getattr(transformers, config["architectures"][0]).from_pretrained(out)
    assert_order_and_groups(model)

    parameters = Parameters(config)
    stored = HUGGING_FACE.read(locate(out), ReadOptions(), Findings()).state.tensors
    stored = {key: t for key, t in stored.items() if not parameters.is_of_prediction_layer(key)}
    fused = parameters.fused(stored)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert set(filter(parameters.is_numbered, fused)) == trained.keys()
    for key, parameter in trained.items():
        values = cast(fused[key], DType.float32).read().view("float32")
        assert np.array_equal(values, parameter.detach()), key
    for key, tensor in parameters.as_stored(fused, stored, "the test").items():
        assert np.array_equal(tensor.read(), stored[key].read()), key

    # FSDP loads straight into the model, and so asks for every name that the model has.
    weightferry.convert(source, out / "fsdp", "fsdp", verify=True)
    keys = DistributedCheckpoint(locate(out / "fsdp/pytorch_model_fsdp_0")).keys
    assert not {f"model.{name}" for name in model.state_dict()} - set(keys)


@pytest.mark.parametrize(
    ("model_type", "loader", "settings"),
    [
        ("gemma3", "AutoModelForImageTextToText", {}),  # its tower has a head
        ("gemma4", "AutoModelForImageTextToText", {"audio_config": {}, "vision_config": {}}),
        ("llama", "AutoModel", {"attention_bias": True}),
        ("gpt2", "AutoModel", {}),
        ("qwen3", "AutoModelForTokenClassification", {}),
    ],
)
def test_parts_and_classes_that_no_small_model_has(model_type, loader, settings):
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        assert_order_and_groups(getattr(transformers, loader).from_config(config))
