"""A family is a transformers model class: its config keys, its tensor names, its fixed features."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from weightferry.dialects.hf.spelling import PRIVATE, TEXT_TYPE
from weightferry.mapping.rules import Rule, write_weights
from weightferry.mapping.settings import Derived, Features, Setting, Switch, Table, Values
from weightferry.mapping.typed_config import TypedConfig
from weightferry.model import Architecture, Model, Weight
from weightferry.model.features import Size
from weightferry.tensors import Tensor

VALUE_HEAD = PRIVATE + "value_head"  # only the tensors show it, so no real config has this key
SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"

_TOKEN_BIAS = "token_classification_bias"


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
    releases_have_copies: bool = True  # if not, they are written only for a source that had them
    # The `model_type` of the nested `text_config`, if the language model's settings are in one.
    text_type: str | None = None
    nests_text: bool = True  # false if the releases have those settings at the top all the same
    # The same class around other kinds of language model, each with its own `text_type`.
    variants: Sequence["Family"] = ()
    tower: tuple[str, ...] = ()  # the prefixes of the tensors of its opaque tower, after `model.`
    # The name that the releases give to such a tensor.
    released_name: Callable[[str], str] = lambda name: name
    # Whether the class accepts these sizes, where its config would hold them but it would not load.
    admits: Callable[[Architecture], bool] = lambda architecture: True
    # The module in which the family's releases ship a copy of the class, as `auto_map` names it.
    released_module: str | None = None
    in_transformers: bool = True  # if not, only that copy loads this `model_type`
    # transformers saves a config without these keys, but SGLang or vLLM cannot do without them.
    serving_keys: Sequence[str] = ()
    # transformers 4 rejects these keys as 5 saves them, so they are always written anew.
    respelt_keys: Sequence[str] = ()
    # Keys that its config lacks and that only the names of its tensors show.
    seen_in_names: Callable[[Collection[str]], Values] = lambda names: {}
    # For tensors that are stored apart from the rules' names, such as those under `mtp.`.
    from_stored: Callable[[str, Architecture], str] = lambda name, a: name
    # For a weight that is stored as several tensors, which no rule can name.
    joined: Callable[[dict[str, Tensor]], dict[str, Tensor]] = lambda tensors: tensors
    write_tensors: Callable[[Sequence[Rule], Mapping[Weight, Tensor], Model], dict[str, Tensor]] = (
        lambda rules, weights, model: write_weights(rules, weights, model.architecture)
    )
    # Rules that go first and depend on the stored tensors, of which there are none when writing.
    layout_rules: Callable[[Architecture, Mapping[str, Tensor]], Sequence[Rule]] = (
        lambda a, stored: ()
    )
    reads_per_layer_config: bool = False  # whether `settings` account for that key
    classifier_stem: str | None = None  # if its classes with a score head begin otherwise

    @property
    def class_stem(self) -> str:
        """What the names of all its classes begin with."""
        return re.split("For|LMHead", self.causal_class)[0]

    @cached_property
    def table(self) -> Table:
        # transformers 5 heeds these outside any class's own code.
        switches = [Switch("is_causal", True)]
        if not self.reads_per_layer_config:
            switches.append(Switch("per_layer_config", {}))
        return Table(*self.settings, *switches, Derived(self._read_heads, self._write_heads))

    def rules_for(self, a: Architecture) -> Sequence[Rule]:
        """`rules`, led by the name that this model's class gives to its score head."""
        name = self.classifiers.get(TOKEN if a.score_each_token else SEQUENCE, "score")
        return [Rule(f"{name}.*", "score"), *self.layout_rules(a, {}), *self.rules]

    def around(self, text_type: object) -> "Family":
        """The variant for the language model that a config names, or else this one."""
        return next((each for each in self.variants if each.text_type == text_type), self)

    def _classifier(self, ending: str) -> str:
        return (self.classifier_stem or self.class_stem) + ending

    def _read_heads(self, cfg: TypedConfig, features: Features) -> Values:
        classes = cfg.raw("architectures")
        kind = next((end for end in self.classifiers if classes == [self._classifier(end)]), None)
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
            name, values = self._classifier(kind), {"num_labels": a.num_labels}
        if a.value_head:
            values[VALUE_HEAD] = True
        if self.text_type not in (None, f"{self.model_type}_text"):
            values[TEXT_TYPE] = self.text_type
        return values | {"model_type": self.model_type, "architectures": [name]}
