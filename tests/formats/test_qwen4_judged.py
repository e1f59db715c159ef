"""Qwen4-Exp as it is released: with a tower, n-gram embeddings and a prediction layer."""

import pytest
import torch
from support import edited_samples, family_samples, models
from support.training import TOLERANCE

import weightferry

SAMPLES = family_samples.by_name()
INPUTS = SAMPLES["qwen3_5_moe"] / "logits.safetensors"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen4")
    saved = edited_samples.save_whole_qwen4(folder / "saved")
    weightferry.convert(saved, folder / "released")  # which fuses the experts, as releases do
    tables = [
        {name: tensor for name, tensor in models.weights(each).items() if ".ple." in name}
        for each in (saved, folder / "released")
    ]
    torch.testing.assert_close(*tables, rtol=0, atol=0)
    return folder / "released"


def test_it_goes_both_ways_with_no_flag(released, tmp_path, out, bridge_engine):
    call = weightferry.convert(released, out, "megatron", dtype="float32").how_to_load
    expected = models.logits_for(released, INPUTS)
    assert models.error(bridge_engine("logits_for", call=call, inputs=INPUTS), expected) < TOLERANCE

    weightferry.convert(out, tmp_path / "back", dtype="bfloat16")
    models.assert_same_weights(tmp_path / "back", released)
    (out / "release/weightferry.json").unlink()
    weightferry.convert(out, tmp_path / "trained")
    assert models.error(models.logits_for(tmp_path / "trained", INPUTS), expected) < TOLERANCE
    assert weightferry.diff(released, tmp_path / "trained").settings == []


def test_the_language_model_keeps_its_n_grams(released, tmp_path, out, bridge_engine):
    ids = [number % 13 + 2 for number in models.IDS]  # with the token that ends an n-gram
    expected = models.logits(released, ids)
    weightferry.convert(released, out, text_only=True)
    assert models.config(out)["eos_token_id"] == edited_samples.NGRAMS["eos_token_id"]
    assert models.error(models.logits(out, ids), expected) < TOLERANCE
    call = weightferry.convert(out, tmp_path / "run", "megatron", dtype="float32").how_to_load
    assert models.error(bridge_engine("logits", call=call, ids=ids), expected) < TOLERANCE


def test_its_prediction_layer_is_kept_or_stops_the_run(released, tmp_path, out):
    source = tmp_path / "source"
    weightferry.convert(released, source)
    stored, prefix = models.weights(source), "model.language_model."
    layer = {
        name.replace(f"{prefix}layers.2.", "mtp.layers.0.").replace(prefix, "mtp."): tensor + 1
        for name, tensor in stored.items()
        if name.startswith((f"{prefix}layers.2.", f"{prefix}hyper_connection_mixer."))
    }
    wide = layer["mtp.hyper_connection_mixer.hc_norm.weight"]
    width = stored["lm_head.weight"].shape[1]
    layer["mtp.pre_fc_norm_hidden.weight"] = wide + 1
    layer["mtp.pre_fc_norm_embedding.weight"] = wide[:width] + 2
    for part in ("embedding", "hidden"):
        layer[f"mtp.fc_{part}.weight"] = torch.rand(width, width, dtype=wide.dtype)
    models.edit_weights(source, layer)

    weightferry.convert(source, out)
    models.assert_same_weights(out, source)
    with pytest.raises(weightferry.RefusedError, match=r"^[^.]*--accept num_nextn[^.]*\.$"):
        weightferry.convert(source, tmp_path / "run", "megatron")
    weightferry.convert(source, tmp_path / "run", "megatron", accept="num_nextn_predict_layers")
    weightferry.convert(tmp_path / "run", tmp_path / "back")
    models.assert_same_weights(tmp_path / "back", released)
