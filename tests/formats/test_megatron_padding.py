"""The rows that pad a vocabulary must not change the loss, since Megatron's softmax has them."""

import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from support import models
from support.training import flags_of

import weightferry
from weightferry.dialects.megatron import padding
from weightferry.tensors import Zeros
from weightferry.tensors import padding as padding_tensors

TEXT = (
    "The harbour was quiet in the early morning. A few fishermen were mending their nets on the "
    "quay, and the first ferry of the day had not yet left for the island across the bay."
)
WORDS = " ".join(f"w{number}" for number in range(4, 40))


@pytest.fixture(scope="module")
def real_gpt2():
    """The folder, the ids of `TEXT`, and their loss by transformers."""
    try:
        folder = Path(
            huggingface_hub.snapshot_download(
                "openai-community/gpt2",
                allow_patterns=["*.json", "merges.txt", "model.safetensors"],
                ignore_patterns="onnx/*",
            )
        )
    except OSError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"][:32]
    return folder, ids, models.loss(models.logits(folder, ids), ids)


@pytest.fixture(scope="module")
def far_below_zero(tmp_path_factory):
    """A tiny GPT-2 whose logits all lie near -100, as the real one's do."""
    folder = models.save(tmp_path_factory.mktemp("low"), "gpt2", dtype=torch.float32)
    tensors = models.weights(folder)
    tensors["transformer.wte.weight"][:, 0] = 1
    tensors["transformer.ln_f.weight"][0] = 0
    tensors["transformer.ln_f.bias"][0] = -100
    models.edit_weights(folder, tensors)
    assert models.logits(folder).max() < -90
    return folder


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)  # the real model takes 0.5 GB


def without_padded_size(flags):
    """As for a release before 0.14, which has no such flag and pads the tokenizer's size."""
    words = flags.split()
    place = words.index("--padded-vocab-size")
    return " ".join(words[:place] + words[place + 2 :])


def pad_as_0_3_0(monkeypatch):
    """It stored no padding in torch_dist, and zeros in rank files."""
    monkeypatch.setattr(padding, "rows_for_any_tp", lambda a: a.vocab_size)
    monkeypatch.setattr(
        padding_tensors,
        "MeanRows",
        lambda matrix, count: Zeros((count, matrix.shape[1]), matrix.dtype),
    )


def test_real_gpt2_has_its_loss_in_torch_dist_at_any_tp(real_gpt2, out, megatron):
    source, ids, loss = real_gpt2
    flags = flags_of(weightferry.convert(source, out, "megatron"))
    wider = f"{without_padded_size(flags)} --tensor-model-parallel-size 2"
    for given, ranks in ((flags, 1), (wider, 2)):
        step = megatron("train", flags=given, ids=ids, ranks=ranks, with_logits=False)
        assert step["losses"] == [pytest.approx(loss, abs=0.005)]


def test_real_gpt2_has_its_loss_in_rank_files_and_comes_back(real_gpt2, out, megatron):
    source, ids, loss = real_gpt2
    report = weightferry.convert(source, out / "run", "megatron-torch", tp=2)
    step = megatron("train", flags=flags_of(report), ids=ids, ranks=2, with_logits=False)
    assert step["losses"] == [pytest.approx(loss, abs=0.005)]
    assert weightferry.open(out / "run").architecture.vocab_size == 50257
    assert weightferry.check(out / "run", text=TEXT, slips=False).ok


def test_real_gpt2_has_its_loss_in_nemo_and_comes_back(real_gpt2, out, nemo):
    source, ids, loss = real_gpt2
    report = weightferry.convert(source, out, "nemo")
    for recipe_pads, rows in ((False, 50688), (True, 50304)):
        found = nemo("loss", how_to_load=report.how_to_load, ids=ids, recipe_pads=recipe_pads)
        assert found == {"loss": pytest.approx(loss, abs=0.005), "rows": rows}
    assert weightferry.open(out).architecture.vocab_size == 50257


def test_check_fails_real_gpt2_as_0_3_0_wrote_it(real_gpt2, out, monkeypatch):
    pad_as_0_3_0(monkeypatch)
    weightferry.convert(real_gpt2[0], out, "megatron")
    verdict = weightferry.check(out, text=TEXT, slips=False)
    assert not verdict.ok
    assert verdict.loss > 50
    assert verdict.problem.startswith("The 47 rows that pad the vocabulary")


@pytest.mark.parametrize(
    ("to", "layout", "tp"),
    [("megatron", {}, 1), ("megatron", {}, 4), ("megatron-torch", {"tp": 2, "pp": 2}, 2)],
)
def test_padding_takes_only_its_share(to, layout, tp, far_below_zero, out, megatron):
    flags = flags_of(weightferry.convert(far_below_zero, out, to, verify=True, **layout))
    flags = f"{without_padded_size(flags)} --tensor-model-parallel-size {tp}"
    step = megatron("train", flags=flags, ids=models.IDS, ranks=tp * layout.get("pp", 1))
    expected = models.with_padding(models.logits(far_below_zero), 128 * tp)
    np.testing.assert_allclose(step["logits"], expected, atol=1e-3)


@pytest.mark.parametrize("to", ["megatron", "megatron-torch", "megatron-legacy"])
def test_check_sees_zero_padding_and_converting_again_mends_it(
    to, far_below_zero, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        pad_as_0_3_0(patch)
        weightferry.convert(far_below_zero, tmp_path / "old", to)
    old = weightferry.check(tmp_path / "old", text=WORDS, slips=False)
    assert old.harmful_padding
    assert old.loss > 90

    weightferry.convert(tmp_path / "old", tmp_path / "new", to)
    new = weightferry.check(tmp_path / "new", text=WORDS, slips=False)
    assert not new.harmful_padding
    assert new.loss == pytest.approx(weightferry.check(far_below_zero, text=WORDS).loss, abs=1e-4)


def test_torch_dist_tells_its_true_vocabulary_even_without_our_record(far_below_zero, out):
    weightferry.convert(far_below_zero, out / "run", "megatron", tp=2)
    (out / "run/release/weightferry.json").unlink()
    shutil.rmtree(out / "run/release/tokenizer")
    weightferry.convert(out / "run", out / "back")
    models.assert_same_weights(out / "back", far_below_zero)


def test_diff_knows_our_padding_without_a_tokenizer(llama, out):
    for file in llama.glob("tokenizer*"):
        file.unlink()
    weightferry.convert(llama, out / "run", "megatron-torch")
    (out / "run/release/weightferry.json").unlink()
    weightferry.convert(out / "run", out / "padded")
    assert models.config(out / "padded")["vocab_size"] == 128
    found = weightferry.diff(llama, out / "padded")
    assert (found.settings, found.weights) == ([], [])


def test_a_large_matrix_has_the_mean_of_evenly_spaced_blocks(llama, out, monkeypatch):
    monkeypatch.setattr(padding_tensors, "_BLOCK", 48 * 10)
    monkeypatch.setattr(padding_tensors, "_MOST_BLOCKS", 3)
    weightferry.convert(llama, out, "megatron-torch", dtype="float32")
    saved = torch.load(out / "release/mp_rank_00/model_optim_rng.pt", weights_only=False)
    head = saved["model"]["output_layer.weight"]
    mean = torch.cat([head[first : first + 10] for first in (0, 34, 68)]).mean(0)
    torch.testing.assert_close(head[101:], mean.expand(27, -1))


def test_the_bytes_do_not_depend_on_the_threads(saved, out, monkeypatch):
    monkeypatch.setattr(padding_tensors, "_BLOCK", 100)
    for threads in (1, 7):
        weightferry.convert(
            saved("llama"), out / str(threads), "megatron-torch", tp=8, threads=threads
        )
    assert models.contents(out / "1") == models.contents(out / "7")
