"""Real Megatron-LM takes the flags that we print, loads what we wrote, and trains for a step."""

import functools
import shlex
from functools import partial

import pytest
import torch
from judges import RejectedError
from support import models
from support.table import IN_RANK_FILES
from support.training import BRIDGE_LOADER, TOLERANCE, error_in, flags_of

import weightferry
from weightferry.dialects.megatron import tensors
from weightferry.mapping.rules import Fuse, Rule

# The judge changes no printed flag, and a small fault shows only in float32.
convert = functools.partial(weightferry.convert, dtype="float32")


@pytest.mark.parametrize("recipe", models.RECIPES)
def test_torch_dist_gives_the_logits_of_transformers(recipe, saved, out, megatron):
    report = convert(saved(recipe), out, "megatron")
    assert error_in(megatron, report, saved(recipe)) < TOLERANCE


@pytest.mark.parametrize(
    ("recipe", "ranks", "layout"),
    [
        ("llama_tied", 4, "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"),
        ("qwen3_moe_mixed", 4, "--expert-model-parallel-size 2 --pipeline-model-parallel-size 2"),
    ],
)
def test_torch_dist_loads_at_any_parallelism(recipe, ranks, layout, saved, out, megatron):
    report = convert(saved(recipe), out, "megatron", max_shard_size="20kB")
    assert error_in(megatron, report, saved(recipe), ranks, layout) < TOLERANCE


def test_torch_dist_loads_without_transformer_engine(saved, out, megatron_local):
    report = convert(saved("llama"), out, "megatron")
    local = "--transformer-impl local --no-persist-layer-norm"
    assert error_in(megatron_local, report, saved("llama"), extra=local) < TOLERANCE


def test_the_saved_args_restore_the_model(saved, out, megatron):
    convert(saved("qwen2"), out, "megatron")
    flags = f"--load {shlex.quote(str(out))} --use-checkpoint-args --norm-epsilon 3e-4"
    found = megatron("logits", flags=flags, ids=models.IDS)
    assert models.error(found, models.logits(saved("qwen2"))) < TOLERANCE


@pytest.mark.parametrize("recipe", IN_RANK_FILES)
def test_a_rank_file_of_each_family(recipe, saved, out, megatron):
    report = convert(saved(recipe), out, "megatron-torch")
    assert error_in(megatron, report, saved(recipe)) < TOLERANCE


LAYOUTS = [
    ("llama_biases", 4, {"tp": 2, "pp": 2}),
    ("llama", 4, {"tp": 4}),  # more ranks than key-value heads
    ("llama_tied", 2, {"pp": 2, "vp": 2}),
    ("qwen3", 3, {"pp": 3, "first_stage_layers": 1, "last_stage_layers": 2}),
    ("mixtral", 4, {"ep": 2, "pp": 2}),
    ("qwen2_moe", 3, {"ep": 3}),
    ("qwen3_moe_mixed", 4, {"tp": 2, "ep": 2}),
    ("deepseek_v3", 4, {"tp": 2, "pp": 2}),
    ("glm4_moe", 2, {"ep": 2}),
    ("mixtral", 2, {"tp": 2, "ep": 2, "etp": 1}),
]


@pytest.mark.parametrize("implementation", ["transformer_engine", "local"])
@pytest.mark.parametrize(("recipe", "ranks", "layout"), LAYOUTS)
def test_rank_files_give_the_logits_of_transformers(
    recipe, ranks, layout, implementation, saved, out, request
):
    if (recipe, implementation) == ("deepseek_v3", "local"):
        pytest.skip("Megatron 0.21 cannot build latent attention without Transformer Engine")
    if implementation == "local" and {"tp", "ep"} <= layout.keys():
        pytest.skip("Megatron's local layers cannot train experts under tensor parallelism")
    judge = request.getfixturevalue("megatron_local" if implementation == "local" else "megatron")
    report = convert(
        saved(recipe), out, "megatron-torch", transformer_impl=implementation, **layout
    )
    assert error_in(judge, report, saved(recipe), ranks) < TOLERANCE


@pytest.mark.parametrize(
    ("recipe", "to", "ranks", "layout"),
    [
        ("llama_yarn", "megatron", 4, {"tp": 2, "pp": 2}),
        ("mistral", "megatron-torch", 4, {"tp": 2, "pp": 2, "vp": 2}),
        ("qwen2_moe", "megatron", 2, {"ep": 2}),
        ("deepseek_v3", "megatron", 2, {"ep": 2}),
        ("glm4_moe", "megatron-torch", 2, {"ep": 2}),
        ("qwen3_moe_mixed", "megatron-torch", 4, {"tp": 2, "ep": 2}),
    ],
)
def test_what_megatron_saves_again_comes_back_whole(
    recipe, to, ranks, layout, saved, tmp_path, megatron
):
    report = weightferry.convert(saved(recipe), tmp_path / "start", to, **layout)
    flags = f"{flags_of(report)} --save {tmp_path / 'run'} --save-interval 1"
    megatron("resave", flags=flags, ranks=ranks)
    weightferry.convert(tmp_path / "run", tmp_path / "back", base=saved(recipe))
    models.assert_same_weights(tmp_path / "back", saved(recipe))
    assert models.settings(tmp_path / "back") == models.settings(saved(recipe))


@pytest.mark.parametrize(
    ("recipe", "to", "ranks", "layout"),
    [
        ("deepseek_v3", "megatron", 1, {}),
        ("glm4_moe", "megatron-torch", 4, {"tp": 2, "pp": 2}),
    ],
)
def test_prediction_layers_load_and_come_back(
    recipe, to, ranks, layout, copy_of, tmp_path, megatron
):
    source = models.add_prediction_layer(copy_of(recipe))
    report = weightferry.convert(source, tmp_path / "start", to, **layout)
    flags = f"{flags_of(report)} --save {tmp_path / 'run'} --save-interval 1"
    megatron("resave", flags=flags, ranks=ranks)
    weightferry.convert(tmp_path / "run", tmp_path / "back", base=source)
    models.assert_same_weights(tmp_path / "back", source)


@pytest.mark.parametrize(
    "wrong",
    [
        Rule("decoder.layers.{layer}.mlp.linear_fc1.*", "up", "gate", via=[Fuse()]),
        Rule("decoder.layers.{layer}.self_attention.linear_qkv.*", "q", "k", "v", via=[Fuse()]),
    ],
    ids=["gate and up swapped", "QKV not grouped"],
)
def test_the_judge_catches_a_planted_mapping_fault(wrong, saved, out, megatron, monkeypatch):
    monkeypatch.setattr(tensors, "write", partial(tensors.write, rules=[wrong, *tensors.RULES]))
    report = convert(saved("llama"), out, "megatron")
    assert error_in(megatron, report, saved("llama")) > 0.01


def test_the_judge_catches_the_wrong_key_names(saved, out, megatron):
    report = convert(saved("llama"), out, "megatron-torch", transformer_impl="local")
    with pytest.raises(RejectedError, match="layer_norm_weight"):
        error_in(megatron, report, saved("llama"), extra="--transformer-impl transformer_engine")


def test_bridge_exports_our_output(saved, tmp_path, bridge):
    source = saved("llama_3")
    weightferry.convert(source, tmp_path / "ours", "megatron")
    bridge("to_hf", source=tmp_path / "ours", destination=tmp_path / "theirs", twin=source)
    ours, theirs = models.weights(source), models.weights(tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(ours[name].float(), theirs[name].float()) for name in ours)


@pytest.mark.parametrize(
    "recipe", ["llama_3", "qwen3_moe_mixed", "deepseek_v3", "deepseek_v3_direct", "glm4_moe"]
)
def test_bridge_builds_the_model_from_our_run_config(recipe, saved, out, bridge_engine):
    convert(saved(recipe), out, "megatron")
    found = bridge_engine("logits", call=f"{BRIDGE_LOADER}('{out}/release')", ids=models.IDS)
    assert len(found[0]) == models.SIZES["vocab_size"]
    assert models.error(found, models.logits(saved(recipe))) < TOLERANCE
