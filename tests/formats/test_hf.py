"""Hugging Face folders as users have them, with transformers 4 and 5 as the judges."""

import json
import shutil

import pytest
import torch
from support import models

import weightferry
from weightferry import DamagedError, RefusedError, UsageError


@pytest.mark.parametrize("recipe", [*models.RECIPES, "scout_text", "maverick"])
def test_transformers_4_and_5_read_our_config_to_the_same_model(recipe, saved, out, transformers_4):
    weightferry.convert(saved(recipe), out)
    models.assert_same_weights(out, saved(recipe))
    assert models.settings(out).items() >= models.settings(saved(recipe)).items()
    if recipe not in ("glm4_moe", "maverick"):  # GLM is newer than this release
        found = transformers_4("logits", folder=out, ids=models.IDS)
        assert models.error(found, models.logits(saved(recipe))) < 1e-5


@pytest.mark.parametrize("recipe", models.RECIPES)
def test_a_config_built_from_features_alone_is_the_same_model(recipe, saved, tmp_path):
    weightferry.convert(saved(recipe), tmp_path / "run", "megatron")
    (tmp_path / "run/release/weightferry.json").unlink()
    weightferry.convert(tmp_path / "run", tmp_path / "hf")
    # With its multipliers in its weights, a Granite is a Llama.
    expected = models.config(saved(recipe))["model_type"].replace("granite", "llama")
    assert models.config(tmp_path / "hf")["model_type"] == expected
    assert models.error(models.logits(tmp_path / "hf"), models.logits(saved(recipe))) < 1e-5


def test_attention_in_both_directions_is_refused(llama, saved, out):
    models.edit_config(llama, is_causal=False)
    assert models.error(models.logits(llama), models.logits(saved("llama"))) > 0.01
    with pytest.raises(weightferry.RefusedError, match="--accept is_causal"):
        weightferry.convert(llama, out, "megatron")


def test_settings_that_differ_by_layer_are_refused(llama, out):
    models.edit_config(llama, per_layer_config={"1": {"rms_norm_eps": 0.1}})
    with pytest.raises(weightferry.RefusedError, match="--accept per_layer_config"):
        weightferry.convert(llama, out, "megatron")


@pytest.mark.parametrize("recipe", ["llama", "llama_tied"])
def test_the_prefixes_of_torch_compile_and_ddp_are_taken_off(copy_of, saved, out, recipe):
    weights = models.weights(wrapped := copy_of(recipe))
    renamed = {f"module._orig_mod.{name}": tensor for name, tensor in weights.items()}
    models.edit_weights(wrapped, dict.fromkeys(weights) | renamed)
    weightferry.convert(wrapped, out)
    models.assert_same_weights(out, saved(recipe))
    assert models.settings(out) == models.settings(saved(recipe))


def test_a_drop_that_leaves_nothing_out_is_reported(saved, out):
    report = weightferry.convert(saved("llama"), out, drop=["model.layers.1.*"])
    assert any("--drop 'model.layers.1.*' left nothing out" in note for note in report.notes)


def test_shards_respect_their_size_and_transformers_loads_them(saved, out):
    weightferry.convert(saved("llama"), out, max_shard_size="30kB")
    shards = list(out.glob("model-*.safetensors"))
    assert len(shards) > 5
    assert all(shard.stat().st_size < 32_000 for shard in shards)
    assert models.error(models.logits(out), models.logits(saved("llama"))) == 0


@pytest.mark.parametrize("sharded", [False, True])
def test_pytorch_bin_with_views_and_old_buffers(sharded, saved, llama, out):
    state = models.weights(llama)
    name = "model.layers.0.mlp.up_proj.weight"
    state[name] = torch.cat([state[name], state[name]], 1).T.contiguous().T[:, 48:]
    state["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(5)
    (llama / "model.safetensors").unlink()
    places = {key: f"pytorch_model{f'-{i % 3}' * sharded}.bin" for i, key in enumerate(state)}
    for file in set(places.values()):
        torch.save({key: state[key] for key in state if places[key] == file}, llama / file)
    if sharded:
        (llama / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    report = weightferry.convert(llama, out)
    models.assert_same_weights(out, saved("llama"))
    assert "inv_freq" in report.left_behind[0]


@pytest.mark.parametrize("recipe", ["mixtral", "qwen3_moe"])
def test_experts_saved_fused(recipe, saved, tmp_path, out):
    model_type, settings = models.RECIPES[recipe]
    models.build(model_type, **settings).save_pretrained(
        tmp_path / "fused", save_original_format=False
    )
    assert any("gate_up_proj" in name for name in models.weights(tmp_path / "fused"))
    weightferry.convert(tmp_path / "fused", out)
    models.assert_same_weights(out, saved(recipe))


def test_a_bare_model_stays_bare_and_gets_no_invented_head(tmp_path, out):
    models.build("llama").model.save_pretrained(tmp_path / "bare")
    weightferry.convert(tmp_path / "bare", out)
    models.assert_same_weights(out, tmp_path / "bare")
    assert models.config(out)["architectures"] == ["LlamaModel"]
    with pytest.raises(RefusedError, match="no output head"):
        weightferry.convert(tmp_path / "bare", tmp_path / "megatron", "megatron")


def test_a_bare_tied_model_goes_through_megatron(tmp_path, out):
    models.build("llama", tie_word_embeddings=True).model.save_pretrained(tmp_path / "bare")
    weightferry.convert(tmp_path / "bare", tmp_path / "megatron", "megatron")
    weightferry.convert(tmp_path / "megatron", out)
    models.assert_same_weights(out, tmp_path / "bare")


def test_a_tied_model_may_store_its_head_or_only_its_head(saved, copy_of, tmp_path):
    tied = copy_of("llama_tied")
    embedding = models.weights(tied)["model.embed_tokens.weight"]
    for number, changes in enumerate(
        [{"lm_head.weight": embedding}, {"model.embed_tokens.weight": None}]
    ):
        models.edit_weights(tied, changes)
        weightferry.convert(tied, tmp_path / str(number))
        models.assert_same_weights(tmp_path / str(number), saved("llama_tied"))


def test_a_tied_head_that_differs_stops_the_run_and_both_ways_out_work(llama, tmp_path, out):
    models.edit_config(llama, tie_word_embeddings=True)
    with pytest.raises(
        RefusedError, match=r"lm_head\.weight differs.*--set tie_word_embeddings=false"
    ):
        weightferry.convert(llama, out)
    assert not out.exists()
    weightferry.convert(llama, out, set={"tie_word_embeddings": False})
    models.assert_same_weights(out, llama)
    assert models.config(out)["tie_word_embeddings"] is False
    weightferry.convert(llama, tmp_path / "tied", drop=["lm_head.*"])
    assert "lm_head.weight" not in models.weights(tmp_path / "tied")


def test_an_unused_tensor_stops_the_run_until_it_is_dropped(saved, llama, out):
    models.edit_weights(llama, {"v_head.summary.weight": torch.ones(3)})
    with pytest.raises(RefusedError, match=r"v_head\.summary\.weight.*--drop"):
        weightferry.convert(llama, out)
    report = weightferry.convert(llama, out, drop=["v_head.*"])
    assert "v_head.summary.weight" in report.left_behind[0]
    models.assert_same_weights(out, saved("llama"))


def test_an_unknown_rope_type_stops_the_run_until_it_is_accepted(llama, out):
    models.edit_config(llama, "rope_parameters", rope_scaling={"type": "dynamic", "factor": 2.0})
    with pytest.raises(RefusedError, match=r"dynamic.*--accept rope_scaling"):
        weightferry.convert(llama, out, "megatron")
    report = weightferry.convert(llama, out, "megatron", accept=["rope_scaling"])
    assert "Accepted rope_scaling" in report.notes[0]


def test_two_rope_bases_that_disagree_are_named(llama, out):
    models.edit_config(llama, rope_theta=123.0)
    with pytest.raises(DamagedError, match="rope_theta and rope_parameters disagree"):
        weightferry.convert(llama, out)
    weightferry.convert(llama, out, set={"rope_theta": 77})
    assert models.settings(out)["rope_parameters"]["rope_theta"] == 77


def test_a_llama_1_config_has_transformers_defaults(copy_of, out):
    old = copy_of("llama_square")
    absent = "rope_parameters", "num_key_value_heads", "head_dim", "max_position_embeddings"
    models.edit_config(old, *absent, "rms_norm_eps", "tie_word_embeddings", "attention_bias")
    weightferry.convert(old, out, "megatron")
    a, expected = weightferry.open(out).architecture, models.settings(old)
    assert (a.rope_theta, a.norm_eps) == (
        expected["rope_parameters"]["rope_theta"],
        expected["rms_norm_eps"],
    )
    assert a.max_position_embeddings == expected["max_position_embeddings"]


def test_a_missing_size_is_asked_for_and_not_assumed(llama, out):
    models.edit_config(llama, "vocab_size")
    with pytest.raises(DamagedError, match="--set vocab_size="):
        weightferry.convert(llama, out)
    weightferry.convert(llama, out, set={"vocab_size": 101})
    assert models.config(out)["vocab_size"] == 101


def test_values_that_we_read_leniently_are_written_as_transformers_wants_them(saved, llama, out):
    models.edit_config(llama, rms_norm_eps="3e-4", hidden_size="48", hidden_act="SILU", mlp_bias=0)
    weightferry.convert(llama, out)
    assert models.settings(out) == models.settings(saved("llama"))


def test_set_takes_the_configs_own_spelling(saved, out):
    changes = {"rope_scaling": {"type": "linear", "factor": 4.0}, "hidden_act": "swish"}
    weightferry.convert(saved("llama"), out, set=changes)
    assert models.error(models.logits(out), models.logits(saved("llama_linear"))) == 0


def test_a_mistyped_correction_gets_a_suggestion(saved, out):
    with pytest.raises(UsageError, match="Did you mean rope_theta"):
        weightferry.convert(saved("llama"), out, set={"rope_teta": 1})


def test_model_settles_a_tie_but_cannot_force_a_misfit(saved, tmp_path, out):
    weightferry.convert(saved("llama"), out, model="Mistral")
    assert models.config(out)["architectures"] == ["MistralForCausalLM"]
    assert models.error(models.logits(out), models.logits(saved("llama"))) < 1e-6
    with pytest.raises(RefusedError, match="qk_norm"):
        weightferry.convert(saved("qwen3"), tmp_path / "misfit", model="llama")


def test_dtypes_are_kept_tensor_by_tensor(llama, tmp_path, out):
    norms = {name: t.float() + 1e-4 for name, t in models.weights(llama).items() if "norm" in name}
    models.edit_weights(llama, norms)
    weightferry.convert(llama, tmp_path / "megatron", "megatron")
    weightferry.convert(tmp_path / "megatron", out)
    models.assert_same_weights(out, llama)


def test_two_dtypes_in_one_fused_tensor_ask_for_dtype(llama, out):
    name = "model.layers.1.self_attn.k_proj.weight"
    models.edit_weights(llama, {name: models.weights(llama)[name].float()})
    with pytest.raises(RefusedError, match=r"linear_qkv.*bfloat16 and float32.*--dtype"):
        weightferry.convert(llama, out, "megatron")
    weightferry.convert(llama, out, "megatron", dtype="float32")
    assert list(weightferry.open(out).dtypes) == ["float32"]


def test_router_biases_stay_float32_under_dtype(tmp_path, out):
    source = models.save(tmp_path / "source", "deepseek_v3", dtype=torch.float32)
    weightferry.convert(source, out, dtype="bfloat16")
    for name, tensor in models.weights(out).items():
        assert tensor.dtype == (torch.float32 if "correction_bias" in name else torch.bfloat16)


def test_prediction_layers_that_are_declared_but_absent_are_reported(copy_of, out):
    source = copy_of("deepseek_v3")
    models.edit_config(source, "num_mtp_layers", num_nextn_predict_layers=1)
    report = weightferry.convert(source, out)
    assert "declares multi-token prediction layers" in report.notes[0]
    assert models.config(out)["num_nextn_predict_layers"] == 0


def test_a_prediction_layer_is_never_silently_lost(copy_of, out):
    source = models.add_prediction_layer(copy_of("glm4_moe"))
    with pytest.raises(RefusedError, match=r"model\.layers\.4\..*--drop"):
        weightferry.convert(source, out, set={"num_nextn_predict_layers": 0})
    models.edit_weights(source, {"model.layers.4.eh_proj.weight": None})
    with pytest.raises(DamagedError, match="eh_proj"):
        weightferry.convert(source, out)


def test_kimi_keeps_its_type_its_code_and_its_lack_of_copies(copy_of, tmp_path, out):
    source = models.add_prediction_layer(copy_of("deepseek_v3"))
    copies = "model.layers.4.embed_tokens.weight", "model.layers.4.shared_head.head.weight"
    models.edit_weights(source, dict.fromkeys(copies))
    models.edit_config(
        source, model_type="kimi_k2", auto_map={"AutoConfig": "configuration.Config"}
    )
    (source / "configuration.py").write_text("class Config: ...\n")
    weightferry.convert(source, tmp_path / "megatron", "megatron")
    weightferry.convert(tmp_path / "megatron", out)
    models.assert_same_weights(out, source)
    assert models.config(out)["model_type"] == "kimi_k2"
    assert models.contents(out)["configuration.py"] == b"class Config: ...\n"


def test_text_only_extracts_the_language_model(copy_of, tmp_path, out):
    source = copy_of("maverick")
    (source / "preprocessor_config.json").write_text("{}")
    with pytest.raises(RefusedError, match="--text-only"):
        weightferry.convert(source, tmp_path / "megatron", "megatron")
    weightferry.convert(source, out, text_only=True)
    assert models.config(out)["architectures"] == ["Llama4ForCausalLM"]
    assert models.config(out)["eos_token_id"] == [2, 5]
    assert not (out / "preprocessor_config.json").exists()
    assert models.error(models.logits(out), models.logits(source)) < 1e-6


def test_a_hub_cache_of_symbolic_links(saved, tmp_path, out):
    blobs, snapshot = shutil.copytree(saved("llama"), tmp_path / "blobs"), tmp_path / "snapshot"
    snapshot.mkdir()
    for file in blobs.iterdir():
        (snapshot / file.name).symlink_to(f"../blobs/{file.name}")
    weightferry.convert(snapshot, out)
    models.assert_same_weights(out, saved("llama"))
    assert not any(file.is_symlink() for file in out.iterdir())
