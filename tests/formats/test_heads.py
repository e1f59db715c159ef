"""Classifiers, reward models and critics: a score head or a value head on any family."""

import pytest
import torch
import transformers
from support import models, table

from weightferry import RefusedError, convert, diff
from weightferry.dialects.hf.families import by_model_type
from weightferry.dialects.hf.family import SEQUENCE, TOKEN

CLASSES = [
    (model_type, ending)
    for model_type, family in by_model_type().items()
    for ending in family.classifiers
    if model_type in table.FAMILIES
]


def classifier(folder, model_type, ending, labels=3):
    """The family's recipe, saved under a random score head."""
    language_model = models.save(folder / "lm", table.FAMILIES[model_type], dtype=torch.float32)
    auto = getattr(transformers, "AutoModel" + ending)
    names = {number: f"label {number}" for number in range(labels)}
    torch.manual_seed(0)
    model = auto.from_pretrained(language_model, id2label=names, pad_token_id=0)
    for name, parameter in model.named_parameters():
        if not name.startswith(model.base_model_prefix):
            parameter.data.normal_()
    model.save_pretrained(folder / "source")
    return folder / "source"


@torch.no_grad()
def scores(folder, ending):
    auto = getattr(transformers, "AutoModel" + ending)
    model, info = auto.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(info.values()), info
    return model.eval()(torch.tensor([models.IDS])).logits[0].numpy()


@pytest.mark.parametrize(("model_type", "ending"), CLASSES)
def test_a_classifier_of_every_family_keeps_its_scores(model_type, ending, tmp_path, out):
    source = classifier(tmp_path, model_type, ending)
    convert(source, out, verify=True)
    models.assert_same_weights(out, source)
    assert models.config(out)["architectures"] == models.config(source)["architectures"]
    assert models.config(out)["id2label"] == models.config(source)["id2label"]
    assert not diff(source, tmp_path / "lm").same


@pytest.mark.parametrize("ending", [SEQUENCE, TOKEN])
@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "gpt2", "deepseek_v3"])
def test_it_returns_from_megatron_without_weightferry_json(model_type, ending, tmp_path, out):
    source = classifier(tmp_path, model_type, ending)
    convert(source, run := tmp_path / "run", "megatron", verify=True)
    assert diff(source, run).same
    (run / "release/weightferry.json").unlink()
    convert(run, out)
    models.edit_config(out, pad_token_id=0)
    assert models.error(scores(out, ending), scores(source, ending)) < 1e-5


@pytest.mark.parametrize(("ending", "labels"), [(SEQUENCE, 1), (TOKEN, 3)])
def test_bridge_gives_the_scores_by_the_printed_call(ending, labels, tmp_path, out, bridge_engine):
    source = classifier(tmp_path, "qwen3", ending, labels)
    report = convert(source, out, "megatron")
    found = bridge_engine("logits", call=report.how_to_load, ids=models.IDS)
    found = found if ending == TOKEN else found[-1]
    assert models.error(found, scores(source, ending)) < 1e-5


@pytest.mark.parametrize("to", ["megatron-legacy", "nemo", "cerebras"])
def test_a_format_with_no_place_for_it_says_so(to, tmp_path, out):
    with pytest.raises(RefusedError, match=f"{to} has no place for this model's score head"):
        convert(classifier(tmp_path, "llama", SEQUENCE), out, to, accept=models.accept_for(to))


def test_a_value_head_travels_beside_the_language_models(llama, saved, out):
    head = {"v_head.summary.weight": torch.randn(1, 48), "v_head.summary.bias": torch.randn(1)}
    models.edit_weights(llama, head)
    convert(llama, out, verify=True)
    models.assert_same_weights(out, llama)
    assert models.config(out).keys() - models.config(llama).keys() <= {
        "rope_theta",
        "torch_dtype",
        "rope_scaling",
    }
    assert [setting.name for setting in diff(out, saved("llama")).settings] == ["value_head"]
