"""What the samples of GPT-OSS, GLM-5 and DeepSeek-V4 cannot show, judged by the frameworks."""

import shutil

import pytest
import torch
from support import adapters, edited_samples, family_samples, models
from support.training import TOLERANCE, error_in

import weightferry

SAMPLES = family_samples.by_name()


@pytest.mark.parametrize(
    ("recipe", "ranks", "layout"),
    [
        ("gpt_oss_unlike_releases", 4, {"tp": 2, "pp": 2, "ep": 2, "etp": 1}),
        ("glm_moe_dsa_shared", 4, {"tp": 2, "pp": 2}),
    ],
)
def test_rank_files_give_the_logits_of_transformers(recipe, ranks, layout, saved, out, megatron):
    report = weightferry.convert(saved(recipe), out, "megatron-torch", dtype="float32", **layout)
    assert error_in(megatron, report, saved(recipe), ranks) < TOLERANCE


def test_the_prediction_layer_of_glm_5_has_its_own_indexer(copy_of, tmp_path, bridge_engine):
    source = models.add_prediction_layer(copy_of("glm_moe_dsa_shared"))
    indexer = {
        name.replace(".layers.2.", ".layers.4."): tensor + 1
        for name, tensor in models.weights(source).items()
        if ".layers.2.self_attn.indexer." in name
    }
    # Its releases do not store the embedding and the head a second time.
    copies = "model.layers.4.embed_tokens.weight", "model.layers.4.shared_head.head.weight"
    models.edit_weights(source, indexer | dict.fromkeys(copies))
    assert_bridge_loads_it_and_it_comes_back(source, tmp_path, bridge_engine)


def test_the_prediction_layer_of_deepseek_v4_is_carried(tmp_path, bridge_engine):
    source = shutil.copytree(SAMPLES["deepseek_v4"] / "expected_hf", tmp_path / "source")
    edited_samples.add_prediction_layer_of_deepseek_v4(source)
    assert_bridge_loads_it_and_it_comes_back(source, tmp_path, bridge_engine)


def test_the_prediction_layer_of_glm5_next_is_carried(tmp_path, bridge_engine):
    source = shutil.copytree(SAMPLES["glm5_next"] / "expected_hf", tmp_path / "source")
    edited_samples.add_prediction_layer_of_glm5_next(source)
    inputs = SAMPLES["glm5_next"] / "logits.safetensors"
    call = weightferry.convert(source, tmp_path / "run", "megatron", dtype="float32").how_to_load
    found = bridge_engine("logits_for", call=call, inputs=inputs)
    assert models.error(found, models.logits_for(source, inputs)) < 3 * TOLERANCE


def test_the_language_model_of_glm5_next_loads_without_its_tower(out):
    source, ids = SAMPLES["glm5_next"] / "expected_hf", [token % 50 for token in models.IDS]
    weightferry.convert(source, out, text_only=True)
    # transformers would otherwise fill a tower of the full size with random weights.
    models.edit_config(out, vision_config=models.config(source)["vision_config"])
    model = weightferry.load_transformers(out, dtype=torch.float32, experts_implementation="eager")
    with torch.no_grad():
        found = model(torch.tensor([ids])).logits[0]
    assert models.error(found, models.logits(source, ids)) < TOLERANCE


def assert_bridge_loads_it_and_it_comes_back(source, folder, bridge_engine):
    ids = [token % 50 for token in models.IDS]
    call = weightferry.convert(source, folder / "wide", "megatron", dtype="float32").how_to_load
    assert (
        models.error(bridge_engine("logits", call=call, ids=ids), models.logits(source, ids))
        < TOLERANCE
    )
    weightferry.convert(source, folder / "run", "megatron")
    (folder / "run/release/weightferry.json").unlink()
    weightferry.convert(folder / "run", folder / "back")
    models.assert_same_weights(folder / "back", source)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("sample", ["deepseek_v4", "glm5_next", "hy_v3", "ernie4_5_moe"])
def test_a_model_is_read_as_transformers_saves_it(sample, original_names, tmp_path):
    release = SAMPLES[sample] / "expected_hf"
    models.load(release).save_pretrained(tmp_path / "saved", save_original_format=original_names)
    weightferry.convert(tmp_path / "saved", tmp_path / "out", dtype="bfloat16")
    found = weightferry.diff(release, tmp_path / "out")
    assert (found.settings, found.weights) == ([], [])
    assert models.weights(tmp_path / "out").keys() == models.weights(release).keys()
    ids = list(range(32))
    assert models.error(models.logits(tmp_path / "out", ids), models.logits(release, ids)) == 0


_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("sample", "modules"),
    [
        ("gpt_oss_square_ep2", ["q_proj", "o_proj"]),
        ("hy_v3", ["q_proj", "up_proj"]),
        ("minimax_m2_tp2", ["k_proj"]),
        ("glm_moe_dsa", ["q_b_proj", "kv_b_proj", "wk"]),
        ("glm5_next", ["f_b_proj", "o_proj"]),
        ("deepseek_v4", ["q_b_proj", "kv_proj", "o_b_proj", "gate_proj"]),
    ],
)
def test_an_adapter_of_peft_is_merged_and_written_again(
    sample, modules, tmp_path, out, monkeypatch
):
    monkeypatch.setattr(models, "IDS", [token % 50 for token in models.IDS])
    base, adapter = SAMPLES[sample] / "expected_hf", tmp_path / "adapter"
    adapted = adapters.train(base, adapter, target_modules=modules, target_parameters=_EXPERTS)
    weightferry.convert(base, out, lora=adapter, dtype="float32")
    assert models.error(models.logits(out, models.IDS), adapted) < TOLERANCE
    weightferry.convert(adapter, tmp_path / "again", base=base)
    assert models.error(adapters.logits(base, tmp_path / "again"), adapted) < TOLERANCE
