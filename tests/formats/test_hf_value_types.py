"""Every value of a config gets the type that the installed transformers demands."""

import dataclasses
import json

import pytest
import transformers
from huggingface_hub.dataclasses import type_validator
from support import family_samples, models
from support.recipes import ALL_RECIPES

import weightferry
from weightferry.dialects.hf.families import by_model_type
from weightferry.dialects.hf.value_types import typed

MODEL_TYPES = [name for name in by_model_type() if name in transformers.CONFIG_MAPPING]
# A value that a field may take, and how a tool or a person may spell it.
SPELLINGS = [(2, 2.0), (2.0, 2), (True, 1), ([2, 2], [2.0, 2.0]), ([2.0, 2.0], [2, 2])]


def parts_of(config_class, path=()):
    yield path, config_class
    for key, inner in config_class.sub_configs.items():
        chosen = type(getattr(config_class(), key)) if inner is transformers.AutoConfig else inner
        yield from parts_of(chosen, (*path, key))


def takes(field, value):
    try:
        type_validator(field.name, value, field.type)
    except TypeError:
        return False
    return True


def written(path, key, value):
    config = {key: value}
    for part in reversed(path):
        config = {part: config}
    config = typed(config)
    for part in path:
        config = config[part]
    return config[key]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_field_of_every_class_gets_its_type(model_type):
    lacking = set()
    for path, config_class in parts_of(transformers.CONFIG_MAPPING[model_type]):
        fields = {field.name: field for field in dataclasses.fields(config_class)}
        aliases = config_class.attribute_map.items()
        fields |= {alias: fields[name] for alias, name in aliases if name in fields}
        for key, field in fields.items():
            for right, wrong in SPELLINGS:
                if takes(field, right) and not takes(field, wrong):
                    value = written(path, key, wrong)
                    if value != right or not takes(field, value):
                        lacking.add(f"{key}: {field.type}")
    assert not lacking, "Add these to value_types.py"


def respelt(value, spell):
    if isinstance(value, dict):
        return {key: respelt(inner, spell) for key, inner in value.items()}
    return [respelt(inner, spell) for inner in value] if isinstance(value, list) else spell(value)


def as_float(value):
    return float(value) if type(value) is int else value


def as_int(value):
    return int(value) if type(value) is float and value.is_integer() else value


def whole_numbers(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {place for key, inner in items for place in whole_numbers(inner, f"{path}/{key}")}
    return {path} if type(value) is int else set()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_whole_config_in_another_spelling_gives_the_same(model_type, saved, tmp_path):
    recipes = (name for name, (kind, _) in ALL_RECIPES.items() if kind == model_type)
    if sample := family_samples.by_model_type().get(model_type):
        clean = models.config(sample / "expected_hf")
    elif recipe := next(recipes, None):
        clean = models.config(saved(recipe))
    else:
        pytest.skip("no model of this family is at hand")

    def converted(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        text = weightferry.convert_config(tmp_path / "config.json").text
        (tmp_path / "config.json").write_text(text)
        transformers.AutoConfig.from_pretrained(tmp_path)
        return json.loads(text)

    expected = converted(clean)
    assert converted(respelt(clean, as_int)) == expected
    from_floats = converted(respelt(clean, as_float))
    assert from_floats == expected
    left = whole_numbers(expected) - whole_numbers(from_floats)
    assert not left


def test_keys_of_other_classes_are_copied_as_they_are():
    config = {"window_size": [8, 0], "seed": None, "depth": 1.5, "scale": 2.0, "resid_pdrop": 0}
    config |= {"run": {"bos_token_id": "<s>", "sliding_window": None}, "rope_theta": 10000}
    assert json.dumps(typed(config)) == json.dumps(config)
