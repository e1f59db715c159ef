"""Gives stored tensors the names and the layout that transformers' model has in memory.

transformers renames and joins some tensors while it loads them. Its own table says which, and here
the same steps are taken on lazy tensors.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from weightferry.tensors import Tensor, concat, stack


def as_in_memory(model: Any, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A tensor that needs a step which we do not know is left out."""
    steps, held = get_model_conversion_mapping(model), model.state_dict()
    renamings = [step for step in steps if isinstance(step, loading.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    found = {}
    parts: dict[str, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(stored, key=_numbers_in_order):
        new, pattern = loading.rename_source_key(name, renamings, converters)
        if (prefixed := f"{model.base_model_prefix}.{new}") in held and new not in held:
            new = prefixed  # DeepSeek-V4 is stored without it
        if name in held and new not in held:
            found[name] = stored[name]
        elif pattern is None:
            found[new] = stored[name]
        else:
            parts[new][pattern].append(stored[name])
    for name, by_source in parts.items():
        converter = by_pattern[next(iter(by_source))]
        groups = [by_source[pattern] for pattern in converter.source_patterns]
        if joined := _joined(groups, converter.operations):
            found[name] = joined
    return found


def _numbers_in_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


def _joined(groups: list[list[Tensor]], operations: list[Any]) -> Tensor | None:
    for operation in operations:
        if isinstance(operation, loading.MergeModulelist):
            groups = [[stack(group, operation.dim)] for group in groups]
        elif isinstance(operation, loading.Concatenate):
            groups = [[concat([tensor for group in groups for tensor in group], operation.dim)]]
        else:
            return None
    return groups[0][0]
