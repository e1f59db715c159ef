"""Using a checkpoint without converting it."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import files, fp8, models

import weightferry
from weightferry import RefusedError, convert, load_transformers

K = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def ranks(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks") / "run"
    convert(saved("llama"), folder, "megatron-torch", tp=2, pp=2)
    return folder


@pytest.fixture(scope="module")
def pair(saved, ranks):
    return weightferry.open(ranks).weights[K], models.weights(saved("llama"))[K].float().numpy()


def test_weights_have_their_hf_names_and_values(saved, ranks):
    checkpoint, expected = weightferry.open(ranks), models.weights(saved("llama"))
    assert checkpoint.config["eos_token_id"] == [2, 5]
    files.assert_equal({name: w.torch() for name, w in checkpoint.weights.items()}, expected)
    files.assert_equal(dict(checkpoint.stream()), expected)
    array = dict(checkpoint.stream("numpy"))[K]
    assert array.dtype.name == checkpoint.weights[K].dtype == "bfloat16"
    assert np.array_equal(array.astype(np.float32), expected[K].float())


INDICES = st.integers(-22, 22) | st.slices(24) | st.just(...)


@given(st.lists(INDICES, max_size=3).filter(lambda parts: parts.count(...) < 2).map(tuple))
def test_indexing_is_numpys(pair, index):
    weight, array = pair
    try:
        expected = array[index]
    except IndexError:
        with pytest.raises(IndexError):
            weight[index]
        return
    assert weight[index].shape == expected.shape
    assert np.array_equal(np.asarray(weight[index], np.float32), expected)
    assert np.array_equal(weight[index].torch().float(), expected)


def test_a_slice_reads_only_the_files_that_hold_it(saved, out):
    convert(saved("llama"), out, "megatron-torch", tp=2)
    weight = weightferry.open(out).weights[K]
    (out / "release/mp_rank_01/model_optim_rng.pt").unlink()
    assert torch.equal(weight[:10].torch(), models.weights(saved("llama"))[K][:10])
    with pytest.raises(weightferry.DamagedError, match="mp_rank_01"):
        weight[10:].torch()


def test_numpy_needs_no_torch_and_torch_needs_the_extra(ranks):
    script = f"""
import sys, weightferry
weight = weightferry.open({str(ranks)!r}).weights[{K!r}]
assert not {{"torch", "ml_dtypes"}} & set(sys.modules)
sys.modules["torch"] = None
print(weight.numpy().shape)
try: weight.torch()
except weightferry.UsageError as error: print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "(20, 48)" in printed
    assert "weightferry[check]" in printed


@pytest.mark.parametrize(
    ("recipe", "to"),
    [("llama_tied", "nemo"), ("mixtral", "megatron"), ("maverick", "nemo"), ("gpt2", "hf")],
)
def test_load_transformers_gives_the_same_logits(saved, out, recipe, to):
    convert(saved(recipe), out, to)
    model = load_transformers(
        out, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        logits = model(torch.tensor([models.IDS])).logits[0].numpy()
    assert np.array_equal(logits, models.logits(saved(recipe)))


def test_the_loaded_model_keeps_its_dtype_and_generates_as_it_was_set_to(llama, out):
    (llama / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    convert(llama, out, "megatron")
    model = load_transformers(out, set={"rope_theta": 7.0}, use_cache=False)
    assert (model.dtype, model.training, model.config.use_cache) == (torch.bfloat16, False, False)
    assert model.config.rope_parameters["rope_theta"] == 7.0
    assert model.generate(torch.tensor([[7, 8]])).shape == (1, 5)


def test_reading_everything_makes_the_checks_that_convert_makes(llama):
    models.edit_config(llama, tie_word_embeddings=True)
    with pytest.raises(RefusedError, match=r"lm_head\.weight differs"):
        load_transformers(llama)
    with pytest.raises(RefusedError, match=r"lm_head\.weight differs"):
        next(weightferry.open(llama).stream())


def test_an_fp8_release_stands_for_its_dequantised_values(saved, tmp_path, out):
    convert(saved("qwen3"), release := tmp_path / "release", dtype="fp8")
    convert(release, out, dtype="bfloat16")
    assert weightferry.diff(release, out).same
    assert not weightferry.diff(release, saved("qwen3")).same
    files.assert_equal(dict(weightferry.open(release).stream()), models.weights(release))

    convert(release, wide := tmp_path / "wide", dtype="float32")
    losses = [weightferry.check(folder, slips=False).loss for folder in (release, wide)]
    assert losses[0] == losses[1]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(release)
    files.assert_equal(load_transformers(release).state_dict(), theirs.state_dict())
    by_them = load_transformers(release, quantization_config=transformers.FineGrainedFP8Config())
    files.assert_equal(by_them.state_dict(), theirs.state_dict())


def test_short_fp8_blocks_are_loaded_with_their_own_scales(tmp_path):
    release = models.save(tmp_path, hidden_size=128, intermediate_size=192)
    matrices = {name: t for name, t in models.weights(release).items() if "proj" in name}
    stored = {name: fp8.quantised(matrix, (128, 128)) for name, matrix in matrices.items()}
    changes = {name: codes for name, (codes, _) in stored.items()}
    changes |= {f"{name}_scale_inv": scales for name, (_, scales) in stored.items()}
    models.edit_weights(release, changes)
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    models.edit_config(release, quantization_config=scheme)
    loaded = load_transformers(release).state_dict()
    expected = {name: fp8.dequantised(*stored[name], (128, 128)).bfloat16() for name in stored}
    files.assert_equal({name: loaded[name] for name in stored}, expected)


def test_keywords_that_from_pretrained_shares_with_us_are_honoured_or_explained(saved):
    model, report = load_transformers(saved("llama"), output_loading_info=True)
    assert not report["unexpected_keys"]
    with pytest.raises(weightferry.UsageError, match="config names a file"):
        load_transformers(saved("llama"), config=model.config)
