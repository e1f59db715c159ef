"""Training runs: their iterations, vocabulary and settings, and what goes wrong with them."""

import json
import shutil

import pytest
import torch
import yaml
from support import models, samples
from support.runs import as_trained, edit_args

import weightferry
from weightferry import DamagedError, RefusedError, UsageError


@pytest.fixture
def trained(saved, tmp_path):
    """What training leaves: a numbered iteration, a padded vocabulary, and none of our extras."""

    def make(recipe="llama", to="megatron-torch", source=None, **options):
        run = tmp_path / "run"
        weightferry.convert(source or saved(recipe), run, to, **options)
        return as_trained(run)

    return make


@pytest.mark.parametrize("to", ["megatron", "megatron-torch", "megatron-legacy"])
@pytest.mark.parametrize("recipe", ["llama_tied", "llama_attention_bias", "llama_linear", "qwen2"])
def test_a_round_trip_restores_weights_settings_and_side_files(recipe, to, saved, tmp_path, out):
    weightferry.convert(saved(recipe), tmp_path / "there", to, accept=models.accept_for(to))
    weightferry.convert(tmp_path / "there", out)
    models.assert_same_weights(out, saved(recipe))
    assert models.settings(out) == models.settings(saved(recipe))
    ours, theirs = models.contents(out), models.contents(saved(recipe))
    assert all(
        ours[name] == theirs[name] for name in theirs.keys() - {"config.json", "model.safetensors"}
    )


def test_the_report_says_how_to_load_and_what_was_left(out):
    sample = samples.folders("megatron")["dist_llama_tp2pp2_distopt_v009"]
    report = weightferry.convert(sample / "checkpoint", out, "megatron", training_state=False)
    assert "optimizer state" in report.left_behind
    assert "--norm-epsilon" in report.how_to_load


def test_iterations_by_tracker_number_or_folder(trained, tmp_path):
    run = trained()
    shutil.copytree(run / "iter_0000100", run / "iter_0000200")
    assert weightferry.open(run).path.endswith("100")
    assert weightferry.open(run, iteration=200).path.endswith("200")
    assert weightferry.open(run / "iter_0000200").path.endswith("200")
    (run / "latest_checkpointed_iteration.txt").write_bytes(b"\xef\xbb\xbf200\r\n")
    assert weightferry.open(run).path.endswith("200")
    with pytest.raises(UsageError, match="Saved iterations: 200, 100"):
        weightferry.open(run, iteration=300)
    (run / "latest_checkpointed_iteration.txt").unlink()
    with pytest.raises(UsageError, match="--iteration"):
        weightferry.open(run)


def test_padding_stays_when_nothing_tells_the_true_size(trained, out):
    report = weightferry.convert(trained(), out)
    assert models.config(out)["vocab_size"] == 128
    assert "Kept all 128 vocabulary rows" in report.notes[0]
    assert models.config(out)["eos_token_id"] is None


def test_a_tokenizer_gives_its_files_its_ids_and_the_size(trained, saved, tmp_path, out):
    tokenizer = models.save_tokenizer(tmp_path / "tokenizer", pad_token="<pad>", eos_token="w9")
    weightferry.convert(trained(), out, tokenizer=tokenizer)
    models.assert_same_weights(out, saved("llama"))
    assert [models.config(out)[f"{kind}_token_id"] for kind in ("bos", "eos", "pad")] == [1, 9, 3]
    assert models.contents(tokenizer).items() <= models.contents(out).items()


def test_rows_that_may_be_real_are_kept(trained, tmp_path):
    source = models.save(tmp_path / "source", vocab_size=300)
    run, short = trained(source=source), models.save_tokenizer(tmp_path / "short", 101)
    assert weightferry.open(run, tokenizer=short).architecture.vocab_size == 384
    edit_args(run, vocab_extra_ids=10)
    longer = models.save_tokenizer(tmp_path / "longer", 290)
    assert weightferry.open(run, tokenizer=longer).architecture.vocab_size == 300


def test_a_doubtful_vocab_size_needs_accept(trained, saved, tmp_path):
    run = trained(source=models.save(tmp_path / "source", vocab_size=300))
    assert weightferry.open(run, vocab_size=300).architecture.vocab_size == 300
    with pytest.raises(RefusedError, match=r"does not pad to the 384.*--accept vocab_size"):
        weightferry.open(run, vocab_size=200)
    assert (
        weightferry.open(run, vocab_size=200, accept=["vocab_size"]).architecture.vocab_size == 200
    )
    with pytest.raises(RefusedError, match="the tokenizer has 290"):
        weightferry.open(run, vocab_size=280, tokenizer=models.save_tokenizer(tmp_path / "t", 290))
    with pytest.raises(UsageError, match="384 rows"):
        weightferry.open(run, vocab_size=400)


def test_a_tokenizer_larger_than_the_embedding_is_refused(trained, tmp_path):
    with pytest.raises(RefusedError, match="200 tokens"):
        weightferry.open(trained(), tokenizer=models.save_tokenizer(tmp_path / "t", 200))


def test_base_restores_what_training_dropped(trained, saved, out):
    weightferry.convert(trained("mistral"), out, base=saved("mistral"))
    models.assert_same_weights(out, saved("mistral"))
    assert models.settings(out) == models.settings(saved("mistral"))
    assert (out / "generation_config.json").exists()


def test_the_run_wins_over_its_base_and_another_architecture_is_refused(trained, saved, out):
    run = trained()
    edit_args(run, rotary_base=1_000_000)
    report = weightferry.convert(run, out, base=saved("llama"))
    assert models.config(out)["rope_theta"] == 1e6
    assert "The checkpoint's value is kept" in report.notes[0]
    with pytest.raises(
        RefusedError, match="qk_norm is False in the checkpoint and True in the base"
    ):
        weightferry.open(run, base=saved("qwen3"))


def test_base_keeps_a_tokenizer_that_training_extended(saved, tmp_path, out):
    tuned = models.save_tokenizer(
        models.save(tmp_path / "tuned", vocab_size=105), 105, eos_token="w104"
    )
    weightferry.convert(tuned, tmp_path / "run", "megatron-torch")
    for name in ("weightferry.json", "tokenizer/generation_config.json"):
        (tmp_path / "run/release" / name).unlink()
    report = weightferry.convert(tmp_path / "run", out, base=saved("llama"))
    models.assert_same_weights(out, tuned)
    assert models.contents(out)["tokenizer.json"] == models.contents(tuned)["tokenizer.json"]
    assert "Kept the checkpoint's own tokenizer" in report.notes[0]
    assert models.config(out)["eos_token_id"] == 104
    assert not (out / "generation_config.json").exists()  # the base's would not stop at 104


def test_a_run_may_leave_out_its_bases_prediction_layers(trained, copy_of):
    base = models.add_prediction_layer(copy_of("glm4_moe"))
    assert weightferry.open(trained("glm4_moe"), base=base).config["num_nextn_predict_layers"] == 0


def test_a_key_that_only_hugging_face_has_cannot_be_set_on_a_run(saved, out):
    weightferry.convert(saved("qwen2"), out, "megatron")
    with pytest.raises(UsageError, match="use_sliding_window is a key of Hugging Face"):
        weightferry.open(out, set={"use_sliding_window": True})


def test_an_accepted_loss_comes_back_unless_the_checkpoint_has_changed(tmp_path):
    scaling = models.LLAMA3 | {"high_freq_factor": 2.0}
    source, run = (
        models.save(tmp_path / "source", "llama_3", rope_scaling=scaling),
        tmp_path / "run",
    )
    with pytest.raises(RefusedError, match="--accept rope_scaling"):
        weightferry.convert(source, run, "megatron-torch")
    weightferry.convert(source, run, "megatron-torch", accept=["rope_scaling"])
    assert weightferry.open(run).config["rope_scaling"] == scaling
    edit_args(run, rope_scaling_factor=16.0)
    assert weightferry.open(run).config["rope_scaling"] == models.LLAMA3 | {"factor": 16.0}


def test_added_zero_biases_are_dropped_again_only_while_they_are_zero(saved, tmp_path, out):
    weightferry.convert(saved("llama_attention_bias"), tmp_path / "run", "megatron-torch")
    file = tmp_path / "run/release/mp_rank_00/model_optim_rng.pt"
    content = torch.load(file, weights_only=False)
    content["model"]["decoder.layers.1.mlp.linear_fc2.bias"] += 1
    torch.save(content, file)
    with pytest.raises(RefusedError, match=r"layers\.1\.down\.bias was added as zeros"):
        weightferry.convert(tmp_path / "run", out)


def test_a_newer_sidecar_asks_for_an_upgrade(saved, out):
    weightferry.convert(saved("llama"), out, "megatron")
    (out / "release/weightferry.json").write_text('{"format_version": 2}')
    with pytest.raises(DamagedError, match="Upgrade weightferry"):
        weightferry.open(out)


def test_a_version_1_sidecar_still_opens(trained):
    run = trained("llama_3")
    written, original = models.LLAMA3, models.LLAMA3 | {"low_freq_factor": 2.0}
    document = {
        "format_version": 1,
        "family": "mistral",
        "hf_config": {"eos_token_id": [2, 5], "private_key": "kept"},
        "features": {
            "vocab_size": {"original": 101, "written": 128},
            "rope_scaling": {"original": original, "written": written},
        },
    }
    (run / "iter_0000100/weightferry.json").write_text(json.dumps(document))
    expected = {"model_type": "mistral", "vocab_size": 101, "rope_scaling": original}
    assert (expected | document["hf_config"]).items() <= weightferry.open(run).config.items()


def test_args_and_run_config_that_disagree_are_named(saved, out):
    weightferry.convert(saved("llama"), out, "megatron")
    file = out / "release/run_config.yaml"
    document = yaml.safe_load(file.read_text())
    document["model"]["rotary_base"] = 1e6
    file.write_text(yaml.safe_dump(document))
    with pytest.raises(RefusedError, match=r"rope_theta is 5000\.0 by the args"):
        weightferry.open(out)
    with pytest.raises(RefusedError, match="rope_theta"):
        weightferry.open(out, set={"pad_token_id": 0})
    assert weightferry.open(out, set={"rope_theta": 1e6}).architecture.rope_theta == 1e6


@pytest.mark.parametrize(
    ("changes", "setting"),
    [
        ({"use_mup": True}, "use_mup"),
        (
            {"apply_residual_connection_post_layernorm": True},
            "apply_residual_connection_post_layernorm",
        ),
        ({"position_embedding_type": "alibi"}, "position_embedding_type"),
        ({"spec": ["my.layers", "spec"]}, "spec"),
        ({"qk_l2_norm": True}, "qk_l2_norm_layers"),
    ],
)
def test_a_setting_that_the_target_lacks_stops_the_run_by_name(changes, setting, trained, out):
    run = trained()
    edit_args(run, **changes)
    with pytest.raises(RefusedError, match=f"--accept {setting}"):
        weightferry.convert(run, out)
    assert f"Accepted {setting}" in "".join(weightferry.convert(run, out, accept=[setting]).notes)


@pytest.mark.parametrize(
    ("to", "activation"), [("megatron-legacy", "gelu_tanh"), ("megatron-torch", "gelu")]
)
def test_only_the_legacy_model_heeds_openai_gelu(to, activation, trained):
    run = trained("gpt2", to)
    edit_args(run, openai_gelu=True, bias_gelu_fusion=False)
    assert weightferry.open(run).architecture.hidden_act == activation


def test_a_switch_that_is_off_may_be_spelt_as_text(trained):
    run = trained()
    edit_args(run, dynamic_factor="1.0", use_mup="false", attention_head_type="MultiHead")
    assert not weightferry.open(run).refusals
    edit_args(run, dynamic_factor="2.0")
    with pytest.raises(RefusedError, match="--accept dynamic_factor"):
        weightferry.open(run)


def test_set_corrects_a_run_under_either_name(trained):
    run = trained()
    for key in ("rms_norm_eps", "norm_eps", "norm_epsilon", "layernorm_epsilon"):
        assert weightferry.open(run, set={key: 0.25}).config["rms_norm_eps"] == 0.25


def test_interleaved_rope_and_zero_centred_norms_reach_every_weight_they_touch(
    trained, out, megatron
):
    run = trained("qwen3", dtype="float32")
    edit_args(
        run, rotary_interleaved=True, layernorm_zero_centered_gamma=True, apply_layernorm_1p=True
    )
    weightferry.convert(run, out)
    report = weightferry.convert(run, run.with_name("again"), "megatron")
    theirs = megatron("logits", flags=report.how_to_load.partition(" ")[2], ids=models.IDS)
    assert "--rotary-interleaved" in report.how_to_load
    assert models.error(theirs, models.logits(out)) < 1e-5


def test_llama_4_gets_a_length_within_which_megatron_agrees(saved, tmp_path, out):
    report = weightferry.convert(saved("maverick_text"), tmp_path / "run", "megatron")
    assert "--max-position-embeddings 8064" in report.how_to_load
    weightferry.convert(tmp_path / "run", out)
    assert models.settings(out) == models.settings(saved("maverick_text"))
    with pytest.raises(RefusedError, match="qk_l2_norm_layers"):
        weightferry.convert(saved("scout_text"), tmp_path / "scout", "megatron")


def test_a_llama_4_run_is_exported_as_megatron_computed_it(
    trained, tmp_path, out, megatron, transformers_4
):
    # Chunks and temperature begin so early here that the judge's 16 tokens would show them.
    early = {"attention_chunk_size": 4, "floor_scale": 4}
    source = models.save(tmp_path / "source", "maverick_text", dtype=torch.float32, **early)
    run = trained(source=source)
    edit_args(run, max_position_embeddings=16384)
    assert "without its attention chunks" in weightferry.convert(run, out).notes[0]
    assert weightferry.open(out).architecture.plain_attention_length is None
    flags = weightferry.convert(run, tmp_path / "again", "megatron").how_to_load.partition(" ")[2]
    theirs = megatron("logits", flags=flags, ids=models.IDS)
    assert models.error(theirs, models.logits(out)) < 1e-5
    assert models.error(theirs, models.logits(source)) > 0.01
    older = transformers_4("logits", folder=out, ids=models.IDS)
    assert models.error(older, models.logits(out)) < 1e-5


def test_base_does_not_give_chunks_to_a_run_that_trained_past_them(trained, saved):
    run, base = trained("maverick_text"), saved("maverick_text")
    edit_args(run, seq_length=4096, max_position_embeddings=16384)
    assert weightferry.open(run, base=base).architecture.attention_chunk_size == 8192
    edit_args(run, seq_length=16384)
    with pytest.raises(RefusedError, match=r"16,384 tokens.*--accept attention_chunk_size"):
        weightferry.open(run, base=base)
    as_trained = dict.fromkeys(("attention_chunk_size", "attn_temperature_floor"))
    opened = weightferry.open(run, base=base, set=as_trained)
    assert opened.architecture.plain_attention_length is None


def test_a_latent_epsilon_that_transformers_would_ignore_stops_the_export(trained, tmp_path):
    source = models.save(tmp_path / "source", "deepseek_v3", rms_norm_eps=1e-5)
    run = trained(source=source)
    weightferry.convert(run, tmp_path / "usual")  # Megatron's default, and harmless here
    assert models.error(models.logits(tmp_path / "usual"), models.logits(source)) < 1e-5
    weightferry.convert(run, tmp_path / "based", base=source)
    assert models.settings(tmp_path / "based").items() >= models.settings(source).items()

    edit_args(run, norm_epsilon=1e-4, layernorm_epsilon=1e-4)
    with pytest.raises(RefusedError, match=r"epsilon 0.0001.*--accept norm_eps"):
        weightferry.convert(run, tmp_path / "refused")
    weightferry.convert(run, tmp_path / "accepted", accept=["norm_eps"])


def test_the_usual_latent_epsilon_stops_the_export_of_small_weights(trained, tmp_path, out):
    source = models.save(tmp_path / "source", "deepseek_v3")
    name = "model.layers.0.self_attn.q_a_proj.weight"
    models.edit_weights(source, {name: models.weights(source)[name] * 2**-8})
    run = edit_args(trained(source=source), norm_epsilon=1e-5, layernorm_epsilon=1e-5)
    with pytest.raises(RefusedError, match=r"layers\.0\.q_down.*--accept norm_eps"):
        weightferry.convert(run, out)


@pytest.mark.parametrize("all_dim", [1.0, 0.5])
def test_latent_yarn_is_read_as_releases_before_0_14_computed_it(all_dim, trained):
    run = trained("deepseek_v3")
    edit_args(run, "original_max_position_embeddings", mscale=1.0, mscale_all_dim=all_dim)
    later = weightferry.open(run).architecture.rope_scaling
    edit_args(run, "rope_type")
    early = weightferry.open(run).architecture.rope_scaling
    assert (later.original_max_position_embeddings, later.mscale_all_dim) == (4096, all_dim)
    assert (early.original_max_position_embeddings, early.mscale_all_dim) == (256, 1.0)
    assert early.amplitude == later.amplitude


def test_a_layer_spec_of_its_own_stops_a_bridge_checkpoint(saved, tmp_path, out):
    weightferry.convert(saved("llama"), run := tmp_path / "run", "megatron")
    torch.save({}, run / "release/common.pt")
    document = yaml.safe_load((file := run / "release/run_config.yaml").read_text())

    def convert_with(spec):
        document["model"]["transformer_layer_spec"] = {"_target_": spec, "_partial_": True}
        file.write_text(yaml.safe_dump(document))
        weightferry.convert(run, out)

    with pytest.raises(RefusedError, match="--accept transformer_layer_spec"):
        convert_with("megatron.bridge.models.llama.llama4_utils.get_llama4_layer_spec")
    convert_with("megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec")
    models.assert_same_weights(out, saved("llama"))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_dcp_is_refused_by_name(tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {"model": {"embedding.word_embeddings.weight": torch.ones(4, 4)}}
    dcp.save(state, checkpoint_id=tmp_path / "iter_0000001", no_dist=True)
    with pytest.raises(RefusedError, match="torch_dcp"):
        weightferry.open(tmp_path)


@pytest.mark.parametrize("to", ["megatron", "megatron-torch"])
def test_a_model_that_modelopt_quantised_stops_and_a_distilled_one_does_not(to, trained, out):
    run = trained(to=to)
    (iteration,) = run.glob("iter_*")

    def record(mode):
        state = {"modelopt_state_dict": [(mode, {"config": {}})], "modelopt_version": "0.40.0"}
        if to == "megatron":
            (iteration / "modelopt_state").mkdir(exist_ok=True)
            torch.save(state, iteration / "modelopt_state/common.pt")
        else:
            file = iteration / "mp_rank_00/model_optim_rng.pt"
            torch.save(torch.load(file, weights_only=False) | {"modelopt_state": state}, file)

    record("quantize")
    with pytest.raises(RefusedError, match="--accept modelopt_state"):
        weightferry.convert(run, out)
    weightferry.convert(run, out, accept=["modelopt_state"])
    record("kd_loss")
    weightferry.convert(run, out, overwrite=True)
