"""Checkpoints that Megatron and NeMo wrote convert to the model that they hold."""

import pytest
import torch
from safetensors.torch import load_file
from support import command, models, samples

import weightferry

_COMPARED = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "rms_norm_eps", "rope_parameters"),
    *("tie_word_embeddings", "num_experts_per_tok", "norm_topk_prob", "mlp_only_layers"),
    *("no_rope_layers", "moe_layers", "use_qk_norm", "attention_chunk_size", "sliding_window"),
)


def assert_is_expected(out, expected, *more):
    ours, theirs = models.weights(out), models.weights(expected)
    assert ours.keys() == theirs.keys()
    # Bridge stored float32 norms, and dtypes are kept.
    assert all(torch.equal(ours[name].float(), theirs[name].float()) for name in ours)
    assert all(ours[name].dtype == theirs[name].dtype for name in ours if "norm" not in name)
    ours, theirs = (s.get("text_config", s) for s in map(models.settings, (out, expected)))
    keys = (*_COMPARED, *more)
    assert {key: ours.get(key) for key in keys} == {key: theirs.get(key) for key in keys}


@pytest.mark.parametrize("name", samples.folders("megatron"))
def test_megatron(name, out):
    sample = samples.folders("megatron")[name]
    vocab_size = samples.about(sample)["vocab"]["true"]
    weightferry.convert(sample / "checkpoint", out, vocab_size=vocab_size)
    assert_is_expected(out, sample / "expected_hf", "max_position_embeddings")
    theirs = load_file(sample / "logits.safetensors")
    found = models.logits(out, theirs["input_ids"][0])
    assert models.error(found, theirs["logits"][0].numpy()) < 1e-5


@pytest.mark.parametrize("name", samples.folders("megatron"))
def test_without_the_flag_only_padding_is_cut(name):
    sample = samples.folders("megatron")[name]
    # The NullTokenizer of 0.15 to 0.17 has one more id than the samples' `expected_hf` has rows.
    appended = name.endswith(("v015rc", "v016"))
    found = weightferry.open(sample / "checkpoint")
    size = samples.about(sample)["vocab"]["true"] + appended
    assert found.architecture.vocab_size == size
    assert not appended or f"NullTokenizer has {size} ids" in found.notes[0]


def run_fork_sample(name, out, *more, status=0):
    """Run the command of the sample's about.json."""
    sample = samples.folders("forks")[name]
    words = samples.about(sample)["command"].split()[1:]
    paths = {"out": out} | {part.name: part for part in sample.iterdir()}
    return sample, command.run(*(paths.get(word, word) for word in words), *more, status=status)


@pytest.mark.parametrize(
    "name",
    [
        "bridge_training_length",
        "mindspeed_rope_scaling",
        "ms_swift_args_without_sizes",
        "ms_swift_rope_scaling",
        "pai_vocab_minus_one",
        "rope_theta",
        "scaling_only_in_code",
        "verl_megatron_actor",
    ],
)
def test_a_forks_checkpoint(name, out):
    sample, _ = run_fork_sample(name, out)
    assert_is_expected(out, sample / "expected_hf", "max_position_embeddings")


def test_an_unknown_softcap_stops_the_run_by_name(out):
    _, result = run_fork_sample("unknown_softcap", out, status=2)
    assert "--accept final_logit_softcapping" in result.stderr
    assert not out.exists()


def test_norms_that_drifted_give_their_distance_and_a_flag_that_goes_on(out):
    _, result = run_fork_sample("norm_one_bit_apart", out, status=2)
    message = " ".join(result.stderr.split())
    assert "differ by up to 0.00" in message
    assert "--accept rank_drift" in message
    sample, _ = run_fork_sample("norm_one_bit_apart", out, "--accept", "rank_drift")
    assert_is_expected(out, sample / "expected_hf")


@pytest.mark.parametrize("name", samples.folders("nemo"))
def test_nemo(name, out):
    sample = samples.folders("nemo")[name]
    expected = sample / "expected_hf"
    weightferry.convert(sample / "checkpoint", out)
    length_was_lost = name in ("qwen3", "gemma", "mistral")
    lengths = [] if length_was_lost else ["max_position_embeddings"]
    assert_is_expected(out, expected, "bos_token_id", "eos_token_id", *lengths)
    assert models.error(models.logits(out), models.logits(expected)) == 0
    assert any(name.startswith("tokenizer") for name in models.contents(out))
    if "vision_config" in models.config(expected):
        assert models.error(models.image_features(out), models.image_features(expected)) == 0
        ids = "boi_token_index", "eoi_token_index", "image_token_index"
        assert [models.config(out)[key] for key in ids] == [
            models.config(expected)[key] for key in ids
        ]
