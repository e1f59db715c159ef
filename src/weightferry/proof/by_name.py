"""Compares two state dicts of one dialect by name, for a model that no family describes."""

import re
from collections.abc import Iterator
from typing import Any

from weightferry.engine import Progress
from weightferry.proof import tokens
from weightferry.proof.passes import Pass
from weightferry.proof.results import Comparison, SettingDifference, differing_weights, summary
from weightferry.proof.values import Tolerance, gaps, paired
from weightferry.state_dict import StateDict

# These say how a config was saved. Any other key may change what an unknown model computes.
_BOOKKEEPING = frozenset(
    {"transformers_version", "_name_or_path", "_commit_hash", "dtype", "torch_dtype", "use_cache"}
)
_LAYER = re.compile(r"\.(\d{1,9})\.")


def compare(
    a: StateDict, b: StateDict, tolerance: Tolerance, reading: Pass, progress: Progress | None
) -> Comparison:
    first, second = _config(a), _config(b)
    settings = list(config_differences(first, second))
    notes = ["There is no family for this model, so its configs and tensors were compared by name."]
    tokenizer = tokens.differences((a.files, first), (b.files, second), notes)
    pairs = paired(a.tensors, b.tensors)
    found = gaps(pairs, tolerance, reading, progress)
    reading.finish()
    weights = differing_weights(a.tensors, b.tensors, found, _role_and_layer)
    return summary((a.where, b.where), settings, tokenizer, weights, pairs, found, notes)


def config_differences(ours: Any, theirs: Any, name: str = "") -> Iterator[SettingDifference]:
    """A key that is absent counts as null."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in (key for key in ours | theirs if key not in _BOOKKEEPING):
            inner = f"{name}.{key}" if name else key
            yield from config_differences(ours.get(key), theirs.get(key), inner)
    elif ours != theirs and repr(ours) != repr(theirs):  # NaN is not equal to itself
        yield SettingDifference(name, ours, theirs)


def _config(state: StateDict) -> dict[str, Any]:
    return {key: value for file in state.configs.values() for key, value in file.values.items()}


def _role_and_layer(name: str) -> tuple[str, int | None]:
    number = _LAYER.search(name)
    return _LAYER.sub(".*.", name, count=1), int(number[1]) if number else None
