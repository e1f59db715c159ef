"""A family is a transformers model class: its config keys, its tensor names, its fixed features."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from weightferry.dialects.hf.spelling import PRIVATE
from weightferry.mapping.rules import Rule
from weightferry.mapping.settings import Derived, Features, Setting, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture
from weightferry.model.features import Size

VALUE_HEAD = PRIVATE + "value_head"  # only the tensors show it, so no real config has this key
SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"

_TOKEN_BIAS = "token_classification_bias"
# transformers 5 heeds these outside any class's own code.
_IN_EVERY_CLASS = Table(Switch("is_causal", True), Switch("per_layer_config", {}))


@dataclass(frozen=True, kw_only=True)
class Family:
    """One `model_type`, with the classes that transformers has for it."""

    model_type: str
    causal_class: str
    bare_class: str
    settings: Sequence[Setting]
    rules: Sequence[Rule]
    # What transformers assumes for an absent key. Sizes have none here: they must be stated.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # The endings of its classes with a score head, each with that head's name.
    classifiers: Mapping[str, str] = field(
        default_factory=lambda: {SEQUENCE: "score", TOKEN: "score"}
    )
    prefix: str = "model."  # of the tensor names, which the bare class leaves out
    buffers: Sequence[str] = ("*.inv_freq",)  # stored by old releases, and not weights
    # Each prediction layer stores these again: the name, and the role that it is a copy of.
    prediction_copies: Mapping[str, str] = field(default_factory=dict)
    # The `model_type` of the nested `text_config`, if the language model's settings are in one.
    text_type: str | None = None
    tower: tuple[str, ...] = ()  # the prefixes of the tensors of its opaque tower
    # Whether the class accepts these sizes, where its config would hold them but it would not load.
    admits: Callable[[Architecture], bool] = lambda architecture: True
    # The module in which the family's releases ship a copy of the class, as `auto_map` names it.
    released_module: str | None = None
    # transformers saves a config without these keys, but SGLang or vLLM cannot do without them.
    serving_keys: Sequence[str] = ()

    @property
    def class_stem(self) -> str:
        """What the names of all its classes begin with."""
        return re.split("For|LMHead", self.causal_class)[0]

    @cached_property
    def table(self) -> Table:
        return Table(*self.settings, _IN_EVERY_CLASS, Derived(self._read_heads, self._write_heads))

    def rules_for(self, a: Architecture) -> Sequence[Rule]:
        """`rules`, led by the name that this model's class gives to its score head."""
        name = self.classifiers.get(TOKEN if a.score_each_token else SEQUENCE, "score")
        return [Rule(f"{name}.*", "score"), *self.rules]

    def _read_heads(self, cfg: TypedConfig, features: Features) -> Values:
        classes = cfg.raw("architectures")
        kind = next((end for end in self.classifiers if classes == [self.class_stem + end]), None)
        values: Values = {"value_head": bool(cfg.raw(VALUE_HEAD))}
        if kind is None and not features["num_labels"]:
            bare = classes == [self.bare_class]
            return values | {"has_head": features["tie_word_embeddings"] or not bare}
        labels = len(cfg.get("id2label", dict[Any, Any], {})) or cfg.get("num_labels", Size, 2)
        return values | {
            "has_head": False,
            "tie_word_embeddings": False,  # there is no head to tie
            "num_labels": labels,
            "score_each_token": kind == TOKEN,
            "score_bias": kind == TOKEN and cfg.get(_TOKEN_BIAS, bool, True),
        }

    def _write_heads(self, a: Architecture) -> Values:
        name, values = self.causal_class if a.has_head else self.bare_class, Values()
        # Only the class for tokens has a bias. transformers 4 always gives it one.
        kind = TOKEN if a.score_each_token or a.score_bias else SEQUENCE
        if a.num_labels and kind in self.classifiers:
            name, values = self.class_stem + kind, {"num_labels": a.num_labels}
        if a.value_head:
            values[VALUE_HEAD] = True
        return values | {"model_type": self.model_type, "architectures": [name]}
