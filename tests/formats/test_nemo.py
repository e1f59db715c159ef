"""What NeMo's own converters lose survives here, and every kind of `.nemo` archive is read."""

import gzip
import re
import shutil
import tarfile

import pytest
import torch
import yaml
from support import models, samples

import weightferry
from weightferry import DamagedError, RefusedError, UsageError

_L4 = "maverick"
LOSSES = {
    "Scout's RoPE factors": ("scout", {}),
    "a small vision tower and its image ids": (_L4, {}),
    "float32": (_L4, {"dtype": torch.float32}),
    "chunks, temperature and layers without RoPE": (
        "scout_text",
        {"attention_chunk_size": 512, "floor_scale": 300, "no_rope_layers": [1, 0, 1, 0]},
    ),
    "tied embeddings and an explicit list of expert layers": (
        "scout_text",
        {"tie_word_embeddings": True, "moe_layers": [0, 3]},
    ),
    "a depth that the step does not divide": ("maverick_text", {"num_hidden_layers": 5}),
    "as many experts as layers": (_L4, {"num_local_experts": 4}),
    "the dense layers of a text-only Maverick": ("maverick_text", {}),
    "all four llama3 factors": (
        "llama_3",
        {"rope_scaling": models.LLAMA3 | {"low_freq_factor": 2.0, "high_freq_factor": 8.0}},
    ),
    "attention biases": ("llama_attention_bias", {}),
    "rows beyond the tokenizer": ("llama", {"vocab_size": 140}),
    "Mistral's length and added rows": ("mistral", {"vocab_size": 140}),
    "Gemma's added rows": ("gemma", {"vocab_size": 140}),
    "Mixtral in bfloat16": ("mixtral", {}),
    "a Qwen3 without 128 experts": ("qwen3_moe", {}),
}


@pytest.mark.parametrize(("recipe", "changes"), LOSSES.values(), ids=LOSSES)
def test_a_round_trip_keeps(recipe, changes, tmp_path, out):
    source = models.save(tmp_path / "source", recipe, **changes)
    (source / "preprocessor_config.json").write_text('{"max_patches": 16}')
    weightferry.convert(
        source, tmp_path / "nemo", "nemo", accept=["rope_scaling"] * (recipe == "scout")
    )
    weightferry.convert(tmp_path / "nemo", out)
    models.assert_same_weights(out, source)
    assert models.settings(out) == models.settings(source)
    ours, theirs = models.contents(out), models.contents(source)
    assert ours.keys() == theirs.keys()
    assert all(
        ours[name] == theirs[name] for name in ours.keys() - {"config.json", "model.safetensors"}
    )


def test_scout_stops_with_the_reason_in_two_lines(saved, out):
    with pytest.raises(
        RefusedError, match=r"never applies it(.|\n)*--accept rope_scaling"
    ) as error:
        weightferry.convert(saved("scout"), out, "nemo")
    assert len(str(error.value).splitlines()) == 2


def test_llama_4_is_written_with_a_length_and_a_tower_that_agree(saved, out):
    report = weightferry.convert(saved("maverick"), out, "nemo")
    config = yaml.safe_load((out / "context/model.yaml").read_text())["config"]
    assert config["language_transformer_config"]["seq_length"] == 8064
    assert "written as 8,064, not 16,384" in "".join(report.notes)
    tower = config["vision_transformer_config"]
    assert (tower["layernorm_epsilon"], tower["bias_activation_fusion"]) == (1e-5, False)


def test_an_export_reports_where_nemo_departed(out):
    sample = samples.folders("nemo")["llama4_maverick_a_nemo23"]
    notes = "".join(weightferry.convert(sample / "checkpoint", out).notes)
    assert "approximate GELU" in notes
    assert "chunks and temperature" in notes


def test_after_training_base_restores_the_factors_and_the_length(saved, tmp_path, out):
    weightferry.convert(saved("scout"), tmp_path / "nemo", "nemo", accept=["rope_scaling"])
    (tmp_path / "nemo/weightferry.json").unlink()
    weightferry.convert(tmp_path / "nemo", out, base=saved("scout"))
    assert models.settings(out) == models.settings(saved("scout"))


def test_base_supplies_the_length_that_the_importer_lost(saved, tmp_path, out):
    weightferry.convert(saved("mistral"), tmp_path / "nemo", "nemo")
    (tmp_path / "nemo/weightferry.json").unlink()
    file = tmp_path / "nemo/context/model.yaml"
    file.write_text(file.read_text().replace("seq_length: 256", "seq_length: null"))
    assert "131,072, the family's default" in "".join(weightferry.open(tmp_path / "nemo").notes)
    weightferry.convert(tmp_path / "nemo", out, base=saved("mistral"))
    assert models.config(out)["max_position_embeddings"] == 256


def test_no_accept_is_offered_where_it_could_not_help(saved, out):
    with pytest.raises(RefusedError, match="so choose another target") as error:
        weightferry.convert(saved("glm4_moe"), out, "nemo")
    assert "--accept" not in str(error.value)


def test_a_source_without_a_tokenizer_is_told_to_pass_one(saved, out):
    run = samples.folders("megatron")["dist_llama_rope_interleaved_v019"] / "checkpoint"
    with pytest.raises(UsageError, match="--tokenizer"):
        weightferry.convert(run, out, "nemo")
    weightferry.convert(run, out, "nemo", tokenizer=saved("llama"))
    assert (out / "context/nemo_tokenizer/tokenizer.json").exists()


@pytest.mark.parametrize(
    ("recipe", "feature"),
    [
        ("llama_yarn", "rope_scaling"),
        ("qwen3_moe_mixed", "dense_layers"),
        ("qwen2_windows", "full_attention_layers"),
    ],
)
def test_what_no_nemo_class_computes_is_refused(recipe, feature, saved, out):
    way_out = rf"(?s)--accept {feature}|{feature}.*choose another target"
    with pytest.raises(RefusedError, match=way_out):
        weightferry.convert(saved(recipe), out, "nemo")


def test_a_class_that_we_do_not_know_is_refused(saved, out):
    weightferry.convert(saved("llama"), out, "nemo")
    file = out / "context/model.yaml"
    file.write_text(file.read_text().replace("llama.LlamaConfig", "baichuan.Baichuan2Config"))
    with pytest.raises(RefusedError, match="Baichuan2Config"):
        weightferry.open(out)


@pytest.fixture
def unpacked(tmp_path):
    """A NeMo 1 archive as a folder, without its weights, and the model that it held."""
    sample = samples.folders("nemo")["nemo1_llama_single_ckpt"]
    with tarfile.open(sample / "checkpoint/model.nemo") as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    return tmp_path / "unpacked", sample / "expected_hf"


def pack(folder, **settings):
    file = folder / "model_config.yaml"
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | settings))
    with tarfile.open(folder.with_suffix(".nemo"), "w") as archive:
        archive.add(folder, ".")
    return folder.with_suffix(".nemo")


def test_an_unpacked_or_a_gzipped_archive(unpacked, tmp_path):
    folder, expected = unpacked
    archive = pack(folder, max_position_embeddings="${.encoder_seq_length}")
    archive.write_bytes(gzip.compress(archive.read_bytes()))
    for number, source in enumerate([folder, archive]):
        weightferry.convert(source, tmp_path / str(number))
        models.assert_same_weights(tmp_path / str(number), expected)


def flat(state, prefix):
    return {
        name: value
        for key, inner in state.items()
        for name, value in (
            flat(inner, f"{prefix}{key}.").items()
            if isinstance(inner, dict)
            else [(prefix + key, inner)]
        )
    }


@pytest.mark.parametrize(
    ("to", "prefix", "pp", "activation"),
    [
        ("megatron-torch", "model.", 1, "fast-swiglu"),
        ("megatron-torch", "model.module.", 2, "fast-swiglu"),
        ("megatron-legacy", "model.", 2, "fast-swiglu"),
        ("megatron-legacy", "model.", 1, "swiglu"),
    ],
)
def test_an_archive_with_a_file_for_each_rank(
    to, prefix, pp, activation, unpacked, saved, tmp_path, out
):
    folder, source = unpacked[0], saved("llama")
    (folder / "model_weights.ckpt").unlink()
    options = {"transformer_impl": "local", "accept": models.accept_for(to)}
    weightferry.convert(source, tmp_path / "ranks", to, tp=2, pp=pp, **options)
    for file in (tmp_path / "ranks").glob("release/*/model_optim_rng.pt"):
        state = flat(torch.load(file, weights_only=False)["model"], prefix)
        for key in [key for key in state if "h_to_4h" in key and activation == "swiglu"]:
            state[key], state[key.replace("4h", "4h_2")] = state[key].chunk(2)
        rank = folder / re.sub(r"mp_rank_(\d+)_", r"tp_rank_\1_pp_rank_", file.parent.name)
        rank.mkdir()
        torch.save(state, rank / "model_weights.ckpt")
    sizes = {
        "hidden_size": 48,
        "ffn_hidden_size": 88,
        "num_attention_heads": 8,
        "num_query_groups": 2,
    }
    parallel = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": pp}
    archive = pack(
        folder, **sizes, **parallel, kv_channels=10, activation=activation, tokenizer=None
    )
    weightferry.convert(archive, out, vocab_size=101, accept=["vocab_size"])
    models.assert_same_weights(out, source)


def test_an_archive_with_zarr_weights(unpacked, out):
    folder, sample = unpacked[0], samples.folders("megatron")["zarr_llama_tp2pp2_v009"]
    (folder / "model_weights.ckpt").unlink()
    weights = shutil.copytree(
        next((sample / "checkpoint").glob("iter_*")), folder / "model_weights"
    )
    for entry in [
        *weights.glob("*.weight"),
        *weights.glob("*_extra_state"),
        *weights.glob("*_weight"),
    ]:
        entry.rename(entry.with_name(f"model.{entry.name}"))
    a = weightferry.open(sample / "checkpoint").architecture
    sizes = {"hidden_size": a.hidden_size, "ffn_hidden_size": a.intermediate_size}
    heads = {
        "num_attention_heads": a.num_attention_heads,
        "num_query_groups": a.num_key_value_heads,
    }
    archive = pack(folder, **sizes, **heads, tokenizer=None, make_vocab_size_divisible_by=128)
    weightferry.convert(archive, out, vocab_size=a.vocab_size)
    models.assert_same_weights(out, sample / "expected_hf")


def test_a_truncated_archive_is_named(unpacked, out):
    archive = pack(unpacked[0])
    archive.write_bytes(archive.read_bytes()[:50_000])
    with pytest.raises(DamagedError, match=r"unpacked\.nemo.*truncated"):
        weightferry.convert(archive, out)


def test_kimi_keeps_its_name_and_states_yarn_for_old_releases_too(copy_of, out):
    models.edit_config(source := copy_of("deepseek_v3"), model_type="kimi_k2")
    weightferry.convert(source, out, "nemo")
    assert weightferry.open(out).config["model_type"] == "kimi_k2"
    config = yaml.safe_load((out / "context/model.yaml").read_text())["config"]
    assert config["max_position_embeddings"] == config["original_max_position_embeddings"] == 64


def test_a_malformed_tokenizer_file_is_named_with_its_folder(llama, out):
    (llama / "tokenizer_config.json").write_text("{")
    with pytest.raises(weightferry.DamagedError, match=r"llama/tokenizer_config\.json"):
        weightferry.convert(llama, out, "nemo", tokenizer=llama)
