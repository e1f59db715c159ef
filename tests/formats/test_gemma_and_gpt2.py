"""The two families that are least like Llama."""

import pytest
import torch
from support import models

import weightferry
from weightferry import RefusedError

GEMMA_2 = {
    "sliding_window": 5,
    "query_pre_attn_scalar": 7,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
    "hidden_activation": "gelu",
}


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("gpt2"), "gpt2", n_inner=88)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma", {}),
        ("gemma2", GEMMA_2),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
    ],
)
def test_the_features_alone_rebuild_the_model(family, settings, tmp_path, out):
    source = models.save(tmp_path / "hf", family, dtype=torch.float32, **settings)
    weightferry.convert(source, tmp_path / "between", "nemo" if family == "gemma" else "cerebras")
    (tmp_path / "between/weightferry.json").unlink()
    weightferry.convert(tmp_path / "between", out)
    assert models.config(out)["model_type"] == family
    assert models.error(models.logits(out), models.logits(source)) < 1e-5


def test_gelu_means_its_approximation_to_the_first_gemma(tmp_path):
    source = models.save(tmp_path, "gemma")
    models.edit_config(source, hidden_act="gelu")
    assert weightferry.open(source).architecture.hidden_act == "gelu_tanh"


def test_gpt2_as_openai_published_it(gpt2, tmp_path, out):
    source = models.save(tmp_path / "hf", "gpt2", n_inner=88)
    tensors = models.weights(source)
    bare = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}
    models.edit_weights(
        source, dict.fromkeys(tensors) | bare | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    )
    weightferry.convert(source, out)
    models.assert_same_weights(out, gpt2)
    models.edit_config(source, scale_attn_by_inverse_layer_idx=True)
    with pytest.raises(RefusedError, match="scale_attn_by_inverse_layer_idx"):
        weightferry.open(source)


@pytest.mark.parametrize(
    ("target", "ranks", "layout"), [("megatron", 1, {}), ("megatron-torch", 2, {"tp": 2})]
)
def test_megatron_gives_the_logits_of_gpt2(target, ranks, layout, gpt2, out, megatron):
    report = weightferry.convert(gpt2, out / "there", target, **layout)
    flags = report.how_to_load.removeprefix("pretrain_gpt.py")
    found = megatron("logits", flags=flags, ids=models.IDS, ranks=ranks)
    assert models.error(found, models.logits(gpt2)) < 1e-5
    weightferry.convert(out / "there", out / "back")
    models.assert_same_weights(out / "back", gpt2)
