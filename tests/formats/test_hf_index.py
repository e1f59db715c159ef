"""An index that disagrees with its shards gives the model that transformers loads, or stops."""

import json

import pytest
import torch
from safetensors.torch import save_file
from support import models

from weightferry import DamagedError, RefusedError, convert

A, B = "a.safetensors", "b.safetensors"
NORM, HEAD = "model.norm.weight", "lm_head.weight"
BUFFER = "model.layers.0.self_attn.rotary_emb.inv_freq"


def shard(folder, *, stored=None, listed=None):
    """Into A, and B with the last norm. A value of None removes a tensor, or an entry."""
    weights = {name: tensor.clone() for name, tensor in models.weights(folder).items()}
    places = dict.fromkeys(weights, A) | {NORM: B} | (listed or {})
    (folder / "model.safetensors").unlink()
    save_file({NORM: weights.pop(NORM)}, folder / B)
    save_file({n: t for n, t in (weights | (stored or {})).items() if t is not None}, folder / A)
    index = {"metadata": {}, "weight_map": {name: file for name, file in places.items() if file}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def converted_as_transformers_loads(source, out):
    report = convert(source, out, verify=True)
    assert (models.logits(out) == models.logits(source)).all()
    return " ".join([*report.notes, *report.left_behind])


@pytest.mark.parametrize(
    ("stored", "listed", "mentioned"),
    [
        ({BUFFER: torch.ones(4)}, {}, BUFFER),
        ({}, {BUFFER: A}, BUFFER),
        ({}, {HEAD: None}, HEAD),
        ({}, {HEAD: B}, HEAD),
        ({}, {HEAD: f"./{A}"}, ""),
    ],
)
def test_a_harmless_disagreement_needs_no_flag(llama, out, stored, listed, mentioned):
    shard(llama, stored=stored, listed=listed)
    report = converted_as_transformers_loads(llama, out)
    assert mentioned in report
    assert "second copies" not in report


def test_a_layer_that_was_cut_from_the_index_and_the_config_is_left_behind(llama, out):
    last = models.config(llama)["num_hidden_layers"] - 1
    shard(llama, listed={name: None for name in models.weights(llama) if f".{last}." in name})
    models.edit_config(llama, num_hidden_layers=last)
    assert f"config calls for: model.layers.{last}." in converted_as_transformers_loads(llama, out)


def test_a_layer_that_was_cut_from_the_config_alone_still_stops(llama, out):
    shard(llama)
    models.edit_config(llama, num_hidden_layers=1)
    with pytest.raises(RefusedError, match="--drop"):
        convert(llama, out)


def test_a_tied_head_may_be_listed_and_not_stored(llama, out):
    shard(llama, stored={HEAD: None})
    models.edit_config(llama, tie_word_embeddings=True)
    converted_as_transformers_loads(llama, out)


@pytest.mark.parametrize("model_type", ["llama", "next_month"])
def test_a_listed_weight_that_no_shard_has_stops_the_run(llama, out, model_type):
    shard(llama, stored={HEAD: None})
    models.edit_config(llama, model_type=model_type)
    with pytest.raises(DamagedError, match=f"index.json: .*lack: {HEAD}"):
        convert(llama, out)


def test_drop_does_not_excuse_a_weight_that_the_model_needs(llama, out):
    shard(llama, stored={(name := "model.layers.0.mlp.up_proj.weight"): None})
    with pytest.raises(DamagedError, match=f"lacks: {name}"):
        convert(llama, out, drop=name)


def test_without_a_family_an_unlisted_tensor_is_kept(llama, out):
    shard(llama, listed={HEAD: None})
    models.edit_config(llama, model_type="next_month")
    convert(llama, out)
    assert HEAD in models.weights(out)


def test_two_copies_of_which_the_index_chooses_neither_stop_the_run(llama, out):
    shard(llama, stored={NORM: torch.ones(48)}, listed={NORM: None, HEAD: B})
    with pytest.raises(DamagedError, match=f"{NORM} is in {A}, {B}"):
        convert(llama, out)
