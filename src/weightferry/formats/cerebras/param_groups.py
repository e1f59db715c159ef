"""Which parameter a number in the optimizer's state stands for.

The Model Zoo puts the parameters that decay into one group, and the others into a second. Biases
and layer norms never decay. RMS norms do up to release 2.7, and no longer from 2.8 on.
"""

from itertools import chain
from typing import Any

from weightferry.dialects.cerebras.releases import Release

RMS_NORMS_EXEMPT = Release(2, 8)

Groups = list[dict[str, Any]]


def _split(names: list[str], *, norms_exempt: bool) -> list[list[str]]:
    marks = ("bias", "norm", "ln_f") if norms_exempt else ("bias",)
    exempt = {name for name in names if any(mark in name for mark in marks)}
    return [[n for n in names if n not in exempt], [n for n in names if n in exempt]]


def numbers(names: list[str], groups: Groups) -> dict[str, int] | None:
    """`names` are in the model's order. None if the run has groups of its own, as muP does."""
    splits = [[names]]
    if len(groups) == 2 and not any("adjust_learning_rate" in group for group in groups):
        splits = [_split(names, norms_exempt=exempt) for exempt in (False, True)]
    saved = [group["params"] for group in groups]
    for split in splits:
        if list(map(len, split)) == list(map(len, saved)):
            return dict(zip(chain(*split), chain(*saved), strict=True))
    return None


def regrouped(names: list[str], groups: Groups, release: Release) -> Groups | None:
    """As a release groups a model with RMS norms. Each parameter keeps its number."""
    if (found := numbers(names, groups)) is None:
        return None
    split = _split(names, norms_exempt=release >= RMS_NORMS_EXEMPT)
    return [
        group | {"params": [found[name] for name in members]}
        for group, members in zip(groups, split, strict=True)
    ]
