"""A family is a transformers model class: its config keys, its tensor names, its fixed features."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from weightferry.model import Architecture
from weightferry.model.rules import Rule
from weightferry.model.settings import Derived, Features, Setting, Switch, Table, Values
from weightferry.model.stated import Stated

# transformers 5 heeds these outside any class's own code.
_IN_EVERY_CLASS = Table(Switch("is_causal", True), Switch("per_layer_config", {}))


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    causal_class: str
    bare_class: str
    settings: Sequence[Setting]
    rules: Sequence[Rule]
    # What transformers assumes for an absent key. Sizes have none here: they must be stated.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    prefix: str = "model."  # of the tensor names, which the bare class leaves out
    buffers: Sequence[str] = ("*.inv_freq",)  # stored by old releases, and not weights
    # Each prediction layer stores these again: the name, and the role that it is a copy of.
    prediction_copies: Mapping[str, str] = field(default_factory=dict)
    # The `model_type` of the nested `text_config`, if the language model's settings are in one.
    text_type: str | None = None
    # Whether the class accepts these sizes, where its config would hold them but it would not load.
    admits: Callable[[Architecture], bool] = lambda architecture: True
    # Whether it is written only if the source or --model names it, however well it would fit.
    only_by_name: bool = False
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
        return Table(*self.settings, _IN_EVERY_CLASS, Derived(self._read_class, self._write_class))

    def _read_class(self, stated: Stated, features: Features) -> Values:
        bare = stated.raw("architectures") == [self.bare_class]
        return {"has_head": features["tie_word_embeddings"] or not bare}

    def _write_class(self, architecture: Architecture) -> Values:
        name = self.causal_class if architecture.has_head else self.bare_class
        return {"model_type": self.model_type, "architectures": [name]}
