"""Finds the slips that turn the weights of A into those of B, from a few values of each."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from weightferry.model import Model, Weight
from weightferry.proof import slips
from weightferry.proof.slips import Slip
from weightferry.proof.undoings import count_of, moved, rank_axis
from weightferry.tensors import Reader, Tensor
from weightferry.tensors.arithmetic import Floats, to_floats

# A spot is a short run of values that is sampled from a weight. The spots lie along the diagonal,
# so that every shard of rows or of columns has one.
_SPOTS = 16
_SPOT_WIDTH = 32
_RANK_COUNTS = (2, 3, 4, 6, 8, 16, 32)
_CLOSE = 0.05  # a slip removes at least 95% of an error, and causes one of 5% of the values
_ENOUGH_FITS = 3  # once a slip fits so many weights of one role at every spot, one spot will do
_MOST_FAILURES = 8  # the search gives up on a role after so many weights that no slip explains


class Explanation(NamedTuple):
    slip: Slip  # confined to where it was found
    weights: list[Weight]
    exact: bool  # whether undoing `slip` changes these weights and no others


def explain(first: Model, second: Model, differing: Sequence[Weight]) -> list[Explanation]:
    """The slips in `second` that account for some of the `differing` weights."""
    search = _Search(first, second)
    found: dict[Slip, list[Weight]] = defaultdict(list)
    failures: Counter[str] = Counter()
    unexplained = []
    proven: Counter[tuple[str, Slip]] = Counter()
    for weight in differing:
        trusted = (slip for slip in found if proven[weight.role, slip] >= _ENOUGH_FITS)
        slip = next((slip for slip in trusted if search.fits_first_spot(weight, slip)), None)
        if not slip and failures[weight.role] < _MOST_FAILURES and search.is_far(weight):
            slip = search.first_fit(weight, chain(found, slips.usual(), search.orders(weight)))
        if slip:
            found[slip].append(weight)
            proven[weight.role, slip] += 1
        else:
            failures[weight.role] += 1
            unexplained.append(weight)
    for weight in unexplained if found else ():
        likely = (slip for slip in found if search.fits_first_spot(weight, slip))
        if slip := search.first_fit(weight, likely):
            found[slip].append(weight)
    return [_confined(slip, weights, second) for slip, weights in found.items()]


def _confined(slip: Slip, weights: list[Weight], model: Model) -> Explanation:
    """Limits the slip to the roles and layers of `weights`, if it would change others too."""
    mend, explained = slip.mender(model), set(weights)
    others = [weight for weight in model.weights if weight not in explained and mend(weight)]
    roles, layers = dict.fromkeys(w.role for w in weights), {w.layer for w in weights}
    if any(weight.role not in roles for weight in others):
        slip = slip._replace(roles=tuple(roles))
    if None not in layers and any(map(slip.covers, others)):
        slip = slip._replace(layers=tuple(sorted(n for n in layers if n is not None)))
    return Explanation(slip, weights, exact=not any(map(slip.covers, others)))


class _Search:
    """Tests whether undoing a slip in the second model gives the values of the first."""

    def __init__(self, first: Model, second: Model) -> None:
        self._ours, self._second = first.weights, second
        self._reader = Reader()
        self._mender = cache(lambda slip: slip.mender(second))
        self._sampled: tuple[Weight, list[Floats], float] | None = None

    def is_far(self, weight: Weight) -> bool:
        spots, error = self._sample(weight)
        return error > _CLOSE * _size(np.concatenate(spots))

    def first_fit(self, weight: Weight, candidates: Iterator[Slip]) -> Slip | None:
        for slip in candidates:
            if mended := self._mender(slip)(weight):
                spots, error = self._sample(weight)
                if all(
                    _size(ours - theirs) < _CLOSE * error
                    for ours, theirs in zip(spots, self._spots(mended), strict=True)
                ):
                    return slip
        return None

    def fits_first_spot(self, weight: Weight, slip: Slip) -> bool:
        """Looks only at the first spot that differs, since a model can have 100,000 weights."""
        if mended := self._mender(slip)(weight):
            tensors = self._ours[weight], self._second.weights[weight], mended
            for ours, theirs, undone in zip(*map(self._spots, tensors), strict=True):
                if error := _size(ours - theirs):
                    return _size(ours - undone) < _CLOSE * error
        return False

    def orders(self, weight: Weight) -> Iterator[Slip]:
        """Orders of ranks, experts and layers in which the weights' first values match up."""
        ours, theirs = self._ours, self._second.weights
        for field in ("expert", "layer"):
            count = count_of(field, self._second.architecture)
            if getattr(weight, field) is not None:
                others = (moved(weight, field, number) for number in range(count))
                pairs = [(ours.get(other), theirs.get(other)) for other in others]
                yield from self._matched(f"{field}-order", pairs)
        if (axis := rank_axis(weight)) is not None:
            for count in _RANK_COUNTS:
                if ours[weight].shape[axis] % count == 0:
                    shards = ours[weight].chunk(axis, count), theirs[weight].chunk(axis, count)
                    yield from self._matched("rank-order", list(zip(*shards, strict=True)))

    def _matched(
        self, name: str, pairs: Sequence[tuple[Tensor | None, Tensor | None]]
    ) -> Iterator[Slip]:
        order = list(range(len(pairs)))
        marks = {
            place: (next(self._spots(ours)), next(self._spots(theirs)))
            for place, (ours, theirs) in enumerate(pairs)
            if ours and theirs and ours.shape == theirs.shape
        }
        if len({len(mark) for mark, _ in marks.values()}) != 1:
            return
        places, theirs_all = list(marks), np.stack([mark for _, mark in marks.values()])
        for place, (mark, _) in marks.items():
            order[place] = places[np.abs(theirs_all - mark).sum(axis=1).argmin()]
        if order != sorted(order) and len(set(order)) == len(order):
            yield Slip(name, tuple(order))

    def _sample(self, weight: Weight) -> tuple[list[Floats], float]:
        """A's values at the spots, and how far B's are from them."""
        if self._sampled is None or self._sampled[0] != weight:
            ours = list(self._spots(self._ours[weight]))
            theirs = list(self._spots(self._second.weights[weight]))
            self._sampled = weight, ours, _size(np.concatenate(ours) - np.concatenate(theirs))
        return self._sampled[1:]

    def _spots(self, tensor: Tensor) -> Iterator[Floats]:
        *outer, columns = tensor.shape
        width = min(_SPOT_WIDTH, columns)
        for spot in range(_SPOTS):
            # The golden ratio keeps the rows out of step with heads and pairs.
            along = (spot + (spot + 1) * 0.618 % 1) / _SPOTS
            corner = *(int(size * along) for size in outer), int((columns - width + 1) * along)
            out = np.empty((*[1] * len(outer), width), tensor.dtype.bits)
            tensor.fill(corner, out, self._reader)
            with np.errstate(invalid="ignore"):  # a damaged weight may hold a signalling NaN
                values = to_floats(out.reshape(-1), tensor.dtype).astype(np.float64)
            yield np.where(np.isfinite(values), values, 0)


def _size(values: Floats) -> float:
    return float(np.abs(values).sum()) / len(values)
