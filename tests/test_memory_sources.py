"""`convert`, `open` and `diff` take what is in memory, and give what the saved files would give."""

import pytest
import torch
from support import models

import weightferry
from weightferry import UsageError, convert, diff

RECIPES = ["llama", "llama_tied", "gpt2", "mixtral", "qwen3_moe", "deepseek_v3", "maverick"]


def in_memory(recipe):
    model_type, settings = (models.RECIPES | models.MORE_RECIPES)[recipe]
    return models.build(model_type, **settings)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_transformers_model_gives_the_saved_weights(recipe, saved, out):
    model = in_memory(recipe)
    convert(model, out, verify=True)
    models.assert_same_weights(out, saved(recipe))
    assert models.settings(out) == models.settings(saved(recipe))
    assert diff(model, saved(recipe)).same
    assert diff(saved(recipe), model).same


@pytest.mark.parametrize("to", ["megatron", "megatron-torch", "cerebras"])
def test_it_goes_to_another_format(to, saved, out):
    convert(in_memory("mixtral"), out, to)
    assert diff(saved("mixtral"), out).same


@pytest.mark.parametrize("recipe", ["llama_tied", "qwen3_moe"])
def test_a_state_dict_takes_its_config_in_any_form(recipe, saved):
    model, folder = in_memory(recipe), saved(recipe)
    state = model.state_dict()
    for config in (model.config, model.config.to_dict(), folder / "config.json", str(folder)):
        assert diff(state, folder, config=config).same
    assert diff(folder, (state, model.config)).same


def test_arrays_of_numpy_and_views_of_torch(saved):
    model = in_memory("llama").float()
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    views = {name: t.t().contiguous().t() for name, t in model.named_parameters()}
    assert diff(arrays, model, config=model.config).same
    assert diff(views, model, config=model.config).same


def test_a_compiled_model_and_its_state_dict(saved):
    model = torch.compile(in_memory("llama"))
    assert diff(model, saved("llama")).same
    assert diff(model.state_dict(), saved("llama"), config=model.config).same


def test_an_open_checkpoint_keeps_its_options(llama, saved, out):
    models.edit_weights(llama, {"extra": torch.ones(1)})
    opened = weightferry.open(llama, drop=["extra"])
    assert weightferry.open(opened).parameters == opened.parameters
    for to in ("megatron", "hf"):
        convert(opened, out, to, overwrite=True)
        assert diff(out, opened).same
    models.assert_same_weights(out, saved("llama"))
    with pytest.raises(UsageError, match="already open"):
        convert(opened, out, text_only=True)


def test_a_model_that_has_changed_is_written_again(out):
    model = in_memory("llama")
    convert(model, out)
    model.lm_head.weight.data += 1
    convert(model, out, overwrite=True)
    assert diff(model, out).same


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (lambda model: model.state_dict(), "needs its config"),
        (lambda model: ({"step": 3}, model.config), "step is int"),
        (lambda model: model.to("meta"), "does not hold its values"),
        (lambda model: 3, "A source is a path"),
    ],
)
def test_what_holds_no_model_is_refused(source, complaint, out):
    with pytest.raises(UsageError, match=complaint):
        convert(source(in_memory("llama")), out)
    assert not out.exists()
