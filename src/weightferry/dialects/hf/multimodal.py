"""Makes the family of a model with a tower from the family of its language model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from weightferry.dialects.hf.blocks import OUTER_TIE, as_in_memory, name_in_memory
from weightferry.dialects.hf.family import Family
from weightferry.dialects.hf.spelling import OUTER
from weightferry.mapping.rules import Rule, renamed_on_loading, under
from weightferry.mapping.settings import Derived, Features, Setting, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.blocks.towers import NO_TOWERS


def _read_either_tie(cfg: TypedConfig, features: Features) -> Values:
    outside = cfg.get(OUTER, Values, {}).get("tie_word_embeddings")
    return {"tie_word_embeddings": outside or cfg.get("tie_word_embeddings", bool, False)}


# Some classes tie the head if the key inside `text_config` or the one outside it says so.
EITHER_TIE = Derived(_read_either_tie)


def around_language_model(rules: Sequence[Rule]) -> list[Rule]:
    """The names of releases that hold a whole causal model under `language_model.`."""
    return [*renamed_on_loading(*under("language_model.", *rules)), *as_in_memory(rules)]


def beside_language_model(rules: Sequence[Rule]) -> list[Rule]:
    """The names of releases that have `model.language_model.` and a head outside it."""
    return [*as_in_memory(rules), *rules]


def with_tower(
    text: Family,
    *settings: Setting,
    admits: Callable[[Architecture], bool],
    **changes: Any,
) -> Family:
    """`settings` are read after the language model's, and `changes` are fields of the family."""
    fields: dict[str, Any] = {
        "text_type": text.model_type,
        "bare_class": "",
        "classifiers": {},
        "released_module": None,
        "settings": [*text.settings, OUTER_TIE, *settings],
        "rules": beside_language_model(text.rules),
        "layout_rules": lambda a, stored: beside_language_model(text.layout_rules(a, stored)),
        "prediction_copies": {
            name_in_memory(name): role for name, role in text.prediction_copies.items()
        },
        "admits": lambda a: admits(a) and text.admits(a.replace(**NO_TOWERS)),
    }
    return replace(text, **fields | changes)
