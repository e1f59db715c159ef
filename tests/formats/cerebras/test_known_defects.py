"""Each test is a way in which the Model Zoo's own converter goes wrong."""

import json

import pytest
import torch
from support import cerebras, models
from support.cerebras import edit_params, section

import weightferry
from weightferry import RefusedError


def converted(source, folder, to="cerebras", **options):
    weightferry.convert(source, folder, to, **options)
    return folder


def test_rope_parameters_of_transformers_5_are_carried(saved, out):
    assert "rope_parameters" in models.config(saved("llama_3"))
    fields = section(converted(saved("llama_3"), out))
    assert (fields["rope_theta"], fields["pos_scaling_type"]) == (5e5, "llama3")


def test_fields_that_the_model_rejects_are_not_written(out):
    source = cerebras.sample("cs210_mha_fp16") / "checkpoint"
    rejected = {"norm_first", "use_ff_layer1_dropout"}
    assert rejected <= section(source).keys()
    assert not rejected & section(converted(source, out)).keys()


def test_a_tied_model_has_a_head_for_strict_loading(saved, out):
    tensors = cerebras.stored(converted(saved("llama_tied"), out))
    assert torch.equal(tensors["lm_head.weight"], tensors["embedding_layer.word_embeddings.weight"])


def test_a_lone_safetensors_file_needs_no_index(saved, out):
    converted(saved("llama") / "model.safetensors", out)
    assert weightferry.diff(out, saved("llama")).same


def test_cs_auto_and_cs_current_work_on_release_2_10(out):
    source = cerebras.sample("cs210_train") / "checkpoint"
    converted(source, out / "first", "cs-current", source_format="cs-auto")
    report = weightferry.convert(out / "first", out / "hf", source_format="cs-auto")
    assert report.source_format == "cs-2.10"


def test_a_factor_without_a_type_is_linear_scaling(out, tmp_path):
    source = edit_params(cerebras.copy_of_sample("cs210_mha_fp16", tmp_path), pos_scaling_factor=4)
    scaling = models.config(converted(source, out, "hf"))["rope_scaling"]
    assert scaling == {"rope_type": "linear", "factor": 4}


def test_old_releases_drop_nothing_in_silence(saved, out):
    with pytest.raises(RefusedError, match=r"(?s)num_key_value_heads.*rope_theta.*rope_scaling"):
        converted(saved("llama_linear"), out, "cs-1.9")


def test_no_inv_freq_with_a_wrong_base_is_exported(out):
    converted(cerebras.sample("cs210_llama3_bf16") / "checkpoint", out, "hf")
    assert not any("inv_freq" in name for name in models.weights(out))
    assert models.config(out)["rope_theta"] == 5e5


def test_a_head_is_made_up_only_when_asked(saved, out):
    bare = converted(saved("llama"), out / "bare", "hf", model="llama-headless")
    assert models.config(bare)["architectures"] == ["LlamaModel"]
    with pytest.raises(RefusedError, match="--init-head"):
        converted(bare, out / "cs", model="llama-headless")
    head = cerebras.stored(converted(bare, out / "cs", init_head=True))["lm_head.weight"]
    assert head.float().std() == pytest.approx(0.02, rel=0.05)
    assert len(head.unique(dim=0)) == len(head)
    converted(bare, out / "ranks", "megatron-torch", tp=2, init_head=True)
    for source in ("cs", "ranks"):
        again = models.weights(converted(out / source, out / f"{source}-hf", "hf"))
        assert torch.equal(again["lm_head.weight"], head)


def test_a_tied_headless_model_stays_tied(saved, out):
    bare = converted(saved("llama_tied"), out / "bare", "hf", model="llama-headless")
    assert "embed_tokens.weight" in models.weights(bare)
    assert section(converted(bare, out / "cs"))["share_embedding_weights"] is True


@pytest.mark.parametrize("recipe", ["llama_biases", "llama_yarn_tuned", "qwen2"])
def test_head_size_biases_and_yarns_arguments_are_in_the_params(recipe, saved, out):
    (converted(saved(recipe), out / "cs") / "weightferry.json").unlink()
    converted(out / "cs", out / "hf", "hf")
    assert models.error(models.logits(out / "hf"), models.logits(saved(recipe))) < 1e-6


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_sliding_window_length": 5},
        {"attention_sink_tokens": 2},
        {"attention_logit_softcapping": 5.0},
        {"final_logit_softcapping": 5.0},
        {"scale_qk_dot_by_layer_idx": True},
        {"rel_distance_mode": "capped"},
    ],
)
def test_llama_is_not_exported_without_what_changes_it(changes, tmp_path, out):
    source = edit_params(cerebras.copy_of_sample("cs210_mha_fp16", tmp_path), **changes)
    with pytest.raises(RefusedError, match="--accept"):
        converted(source, out, "hf", model="llama")


def test_multipliers_outside_mup_go_into_the_weights(tmp_path, out):
    source = cerebras.copy_of_sample("cs210_llama3_bf16", tmp_path)
    edit_params(source, embeddings_scale=2.0, attention_logits_alpha=4.0)
    ours = models.weights(converted(source, out, "hf"))
    for name, plain in models.weights(cerebras.sample(source.name) / "expected_hf").items():
        assert torch.equal(
            ours[name], plain * (2 if "embed" in name else 4 if "k_proj" in name else 1)
        )


def test_a_round_trip_keeps_the_config_and_the_tokenizer(saved, out):
    converted(converted(saved("llama"), out / "cs"), out / "hf", "hf")
    assert models.settings(out / "hf") == models.settings(saved("llama"))
    ours, theirs = models.contents(out / "hf"), models.contents(saved("llama"))
    for name in theirs.keys() - {"config.json", "model.safetensors"}:
        assert ours[name] == theirs[name]


def test_a_head_size_of_its_own_is_exported(saved, out):
    assert section(converted(saved("mistral"), out))["attention_inner_dim"] == 80
    config = json.loads(weightferry.convert_config(out / "params.yaml").text)
    assert (config["model_type"], config["head_dim"]) == ("mistral", 10)


def test_mixtral_names_the_implementation_that_has_its_tensor_names(saved, out):
    assert section(converted(saved("mixtral"), out))["moe"]["moe_implementation"] == "optimized"


def test_gemma_2_keeps_its_windows_and_is_asked_about_its_gelu(tmp_path, out):
    source = models.save(tmp_path / "hf", "gemma2", sliding_window=5)
    with pytest.raises(RefusedError, match="--accept hidden_act"):
        converted(source, out)
    with pytest.raises(RefusedError, match=r"full_attention_layers.*cs-2\.10"):
        converted(source, out, "cs-2.9", accept=["hidden_act"])
    fields = section(converted(source, out, accept=["hidden_act"]))
    assert fields["sliding_window_every_other_decoder_layer_pattern"] == "sliding_window_first"


def test_an_upgrade_drops_use_position_embedding(tmp_path, out):
    source = cerebras.copy_of_sample("cs20_gpt2", tmp_path)
    converted(edit_params(source, use_position_embedding=True), out, "cs-2.3")
    assert "use_position_embedding" not in section(out)
    assert "embedding_layer.position_embeddings.embed.weight" in cerebras.stored(out)
