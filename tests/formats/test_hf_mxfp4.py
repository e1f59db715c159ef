"""GPT-OSS's MXFP4 experts: decoded as transformers decodes them, and written back."""

import shutil

import pytest
import torch
import transformers
from support import models, samples
from support.lazy import assert_same_values
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import weightferry
from weightferry import DamagedError, RefusedError, UsageError

DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def sample():
    return samples.folders("families")["gpt_oss_mxfp4"]


@pytest.fixture
def release(sample, tmp_path):
    return shutil.copytree(sample / "release_hf", tmp_path / "release")


def dequantised_by_transformers(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        output_loading_info=True,
    )
    assert not any(info.values()), info
    return model.state_dict()


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_values(found[name], tensor)


@pytest.mark.parametrize("model_type", ["gpt_oss", "next_month"])
def test_the_release_decodes_to_the_weights_of_transformers(model_type, sample, release, out):
    models.edit_config(release, model_type=model_type)
    weightferry.convert(release, out, dtype="bfloat16", verify=True)
    models.assert_same_weights(out, sample / "expected_hf")


def test_the_release_is_the_model_that_bridge_imported(sample, release, out):
    assert weightferry.diff(release, sample / "checkpoint").same
    with pytest.raises(RefusedError, match=r"The source is MXFP4.*--dtype bfloat16"):
        weightferry.convert(release, out, "megatron")
    weightferry.convert(release, out, "megatron-torch", ep=2, dtype="bfloat16")
    assert weightferry.diff(sample / "expected_hf", out).same


def test_the_release_is_copied_as_it_is(release, out):
    weightferry.convert(release, out)
    models.assert_same_weights(release, out)
    assert models.config(out).items() >= models.config(release).items()


def test_load_transformers_decodes_the_release(sample, release):
    loaded = weightferry.load_transformers(release).state_dict()
    assert_same_tensors(loaded, models.weights(sample / "expected_hf"))


@pytest.mark.parametrize("source", ["release_hf", "expected_hf", "checkpoint"])
def test_encoding_again_gives_the_values_of_the_release(source, sample, release, out):
    weightferry.convert(sample / source, out, dtype="mxfp4", verify=True)
    ours, theirs = models.weights(out), models.weights(release)
    assert {n: t.shape for n, t in ours.items()} == {n: t.shape for n, t in theirs.items()}
    assert (
        models.config(out)["quantization_config"] == models.config(release)["quantization_config"]
    )
    assert_same_tensors(dequantised_by_transformers(out), dequantised_by_transformers(release))
    assert weightferry.diff(release, out).same


def test_trained_weights_are_rounded_by_at_most_a_quarter_of_their_groups_peak(release, out):
    weightferry.convert(release, trained := release.with_name("trained"), dtype="float32")
    values = torch.randn_like(models.weights(trained)[DOWN])
    models.edit_weights(trained, {DOWN: values})
    weightferry.convert(trained, out, dtype="mxfp4")
    stored = models.weights(out)
    rounded = convert_moe_packed_tensors(stored[DOWN + "_blocks"], stored[DOWN + "_scales"])
    errors, sizes = (t.abs().unflatten(1, (-1, 32)).amax(2) for t in (rounded - values, values))
    assert (errors <= sizes / 4).all()


def test_dtype_mxfp4_is_refused_where_no_loader_reads_it(release, saved, tmp_path, out):
    with pytest.raises(UsageError, match="Only hf"):
        weightferry.convert(release, out, "megatron", dtype="mxfp4")
    with pytest.raises(RefusedError, match="only the experts of GPT-OSS"):
        weightferry.convert(saved("mixtral"), out, dtype="mxfp4")
    odd = models.save(tmp_path / "odd", "gpt_oss", hidden_size=48, num_local_experts=4)
    with pytest.raises(RefusedError, match="groups of 32"):
        weightferry.convert(odd, out, dtype="mxfp4")


@pytest.mark.parametrize(
    ("scales", "message"), [(None, "_scales beside it"), (torch.ones(3, 2).byte(), r"\[3, 2\]")]
)
def test_scales_that_do_not_fit_stop_the_run(scales, message, release, out):
    models.edit_weights(release, {DOWN + "_scales": scales})
    with pytest.raises(DamagedError, match=message):
        weightferry.convert(release, out, dtype="bfloat16")
