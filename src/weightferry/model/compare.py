"""Which differences between two architectures make two models compute different things."""

from collections.abc import Iterator
from functools import lru_cache
from math import isclose
from typing import Any

from weightferry.model.architecture import FEATURES, Architecture
from weightferry.model.blocks.base import Block

_ALWAYS_REAL = (
    *("num_hidden_layers", "num_nextn_predict_layers"),
    *("mixer_only_layers", "feed_forward_only_layers"),
)


def differences(first: Architecture, second: Architecture) -> list[str]:
    """The features whose values differ, whether or not that has any effect."""
    return [name for name in FEATURES if getattr(first, name) != getattr(second, name)]


def real_differences(first: Architecture, second: Architecture) -> list[str]:
    """The differences that change the output within the length that both declare."""
    length = min(first.max_position_embeddings, second.max_position_embeddings)
    return _compare(first, length, second, length)


def differences_in_use(first: Architecture, second: Architecture) -> list[str]:
    """Also a window or chunk that acts within one model's length, and that the other lacks."""
    ours, theirs = first.max_position_embeddings, second.max_position_embeddings
    at_longest = _compare(first, max(ours, theirs), second, max(ours, theirs))
    return [name for name in _compare(first, ours, second, theirs) if name in at_longest]


def paired_blocks(
    first: Architecture, second: Architecture
) -> set[tuple[Block | None, Block | None]]:
    """Each block beside the one that has its place in the other model, or beside None."""
    ours, theirs = (
        {(layer, block.slot()): block for layer, block in a.blocks} for a in (first, second)
    )
    depth = min(first.num_hidden_layers, second.num_hidden_layers)
    equally_deep = first.num_hidden_layers == second.num_hidden_layers
    return {
        (ours.get((layer, slot)), theirs.get((layer, slot)))
        for layer, slot in ours.keys() | theirs.keys()
        if equally_deep or layer is None or layer < depth
    }


def _compare(
    first: Architecture, our_length: int, second: Architecture, their_length: int
) -> list[str]:
    """Compares block with block, and names the features that are behind each difference."""
    differing = differences(first, second)
    if not differing:
        return []
    found = {*_ALWAYS_REAL}
    for ours, theirs in paired_blocks(first, second):
        if type(ours) is not type(theirs):
            causes = (name for block in (ours, theirs) if block for name in block.placed_by)
            found.add(next((name for name in causes if name in differing), ""))
        if ours and theirs:
            found.update(_causes(_in_effect(ours, our_length), _in_effect(theirs, their_length)))
    return [name for name in differing if name in found]


def _causes(ours: Block, theirs: Block) -> Iterator[str]:
    for field in ours.defaults().keys() & theirs.defaults().keys():
        if not _equal(getattr(ours, field), getattr(theirs, field)):
            yield field
            yield from ours.also_set_by.get(field, ())
            yield from (name for name, fields in ours.layer_lists.items() if field in fields)


def _equal(ours: Any, theirs: Any) -> bool:
    """Two formulas for one number, such as a square root, differ in their last digits."""
    if isinstance(ours, float) and isinstance(theirs, float):
        return isclose(ours, theirs, rel_tol=1e-9)
    return bool(ours == theirs)


@lru_cache(maxsize=256)
def _in_effect(block: Block, length: int) -> Block:
    return block.in_effect(length)
