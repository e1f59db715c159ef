"""Real NeMo 2 loads, runs and exports what we wrote."""

import pytest
import sentencepiece
import torch
from support import models, samples
from support.table import NEMO_CLASSES

import weightferry

TOLERANCE = 1e-5


@pytest.mark.parametrize(("recipe", "config_class"), NEMO_CLASSES.items())
def test_nemo_gives_the_logits_of_transformers(recipe, config_class, saved, out, nemo):
    weightferry.convert(saved(recipe), out, "nemo")
    result = nemo("run", folder=out, ids=models.IDS)
    assert result["config"] == config_class
    assert models.error(result["logits"], models.logits(saved(recipe))) < TOLERANCE


def test_maverick_agrees_in_text_and_images(saved, out, nemo):
    weightferry.convert(saved("maverick"), out, "nemo")
    result = nemo("run", folder=out, ids=models.IDS, pixels=models.pixels().tolist())
    assert models.error(result["logits"], models.logits(saved("maverick"))) < TOLERANCE
    features = models.image_features(saved("maverick"))
    assert models.error(result["image_features"], features) < TOLERANCE


def test_scout_agrees_once_its_recorded_scaling_is_applied(saved, out, nemo):
    weightferry.convert(saved("scout"), out, "nemo", accept=["rope_scaling"])
    reference = models.logits(saved("scout"))
    stock = nemo("run", folder=out, ids=models.IDS)
    assert models.error(stock["logits"], reference) > 10 * TOLERANCE  # why it needs --accept
    scaled = nemo("run", folder=out, ids=models.IDS, rope_scaling=[1.0, 1.0, 8192])
    assert models.error(scaled["logits"], reference) < TOLERANCE


@pytest.mark.parametrize("recipe", ["llama_3", "qwen3_moe", "maverick"])
def test_nemo_exports_our_output(recipe, saved, tmp_path, nemo):
    weightferry.convert(saved(recipe), tmp_path / "ours", "nemo")
    nemo("to_hf", source=tmp_path / "ours", destination=tmp_path / "theirs")
    ours, theirs = models.weights(saved(recipe)), models.weights(tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def test_a_nemo_1_archive_becomes_a_nemo_2_folder(out, nemo):
    sample = samples.folders("nemo")["nemo1_llama_torch_dist"]
    weightferry.convert(sample / "checkpoint/model.nemo", out, "nemo")
    logits = nemo("run", folder=out, ids=models.IDS)["logits"]
    assert models.error(logits, models.logits(sample / "expected_hf")) < TOLERANCE
    tokenizer = str(out / "context/nemo_tokenizer/tokenizer.model")
    assert sentencepiece.SentencePieceProcessor(tokenizer).get_piece_size() > 0
