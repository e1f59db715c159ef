"""Every format meets every other."""

import pytest
from support import models, table

import weightferry
from weightferry import formats

LAYOUTS = {"megatron-torch": {"tp": 2, "pp": 2, "vp": 2}, "megatron-legacy": {"tp": 2, "pp": 4}}


@pytest.mark.parametrize("recipe", ["llama_tied", "llama_linear"])
@pytest.mark.parametrize("step", [1, -1], ids=["forwards", "backwards"])
def test_a_model_goes_through_every_format_in_turn_and_ends_bit_identical(
    recipe, step, saved, tmp_path
):
    here = saved(recipe)
    for number, to in enumerate([*[entry.name for entry in formats.ENTRIES][::step], "hf"]):
        options = {"accept": models.accept_for(to), **LAYOUTS.get(to, {})}
        weightferry.convert(here, here := tmp_path / str(number), to, **options)
    models.assert_same_weights(here, saved(recipe))
    assert models.settings(here) == models.settings(saved(recipe))
    assert (
        models.contents(here)["tokenizer.json"] == models.contents(saved(recipe))["tokenizer.json"]
    )


def test_the_support_table_is_true():
    assert table.PAGE.read_text() == table.page(), "run `make support`"
