"""Finds the parameters in the flat buffers of the distributed optimizer, which name none.

Parameters lie in the reverse of the order in which the model registers them. Each starts at a
multiple of 64 elements within its bucket. A frozen one is left out, and nothing says so. But a
master rounds to its weight, so the values tell which parameter comes next.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from weightferry.formats.megatron.optimizer.buffers import Buffer
from weightferry.formats.megatron.optimizer.stored import NoFitError, Slots, rounds_to, samples_of
from weightferry.tensors import DType, Tensor
from weightferry.tensors.arithmetic import cast

_ALIGNMENT = 64
_KEY_ELEMENTS = 2  # by which a parameter that may be anywhere is looked up
_MOST_PADDING = 1 << 22


class Parameter(NamedTuple):
    name: str
    weight: Tensor  # the shard of one rank


class Place(NamedTuple):
    """Where a parameter's state is."""

    stage: int
    buffer: int
    bucket: int
    start: int

    def slots(self, stages: Sequence[Sequence[Buffer]], size: int) -> Slots:
        bucket = stages[self.stage][self.buffer].buckets[self.bucket]
        return {slot: tensor.narrow(0, self.start, size) for slot, tensor in bucket.items()}


def locate(
    stages: Sequence[Sequence[Buffer]],
    in_order: Sequence[Parameter],
    anywhere: Sequence[Parameter] = (),
) -> dict[str, Place]:
    """The places of the trained parameters of all `stages` together.

    A stage takes as many of `in_order` as its buffers hold, so stages may be uneven in any way.
    One of `anywhere` is found only if its values are like those of no other.
    """
    places: dict[str, Place] = {}
    for dtype in dict.fromkeys(buffer.dtype for stage in stages for buffer in stage):
        of_dtype = ([p for p in each if p.weight.dtype is dtype] for each in (in_order, anywhere))
        places |= _Walk(stages, dtype, *of_dtype).places()
    return places


class _Walk:
    """Goes from the last chunk of the model to the first, through the buffers of one dtype."""

    def __init__(
        self,
        stages: Sequence[Sequence[Buffer]],
        dtype: DType,
        in_order: list[Parameter],
        anywhere: list[Parameter],
    ) -> None:
        self._stages, self._dtype, self._expected = stages, dtype, in_order
        self._left = [[i for i, b in enumerate(stage) if b.dtype is dtype] for stage in stages]
        self._places: dict[str, Place] = {}
        self._last: Parameter | None = None  # of those that were expected
        self._by_first_values: dict[bytes, list[Parameter]] = defaultdict(list)
        for parameter in anywhere:
            values = np.concatenate(list(samples_of(parameter.weight)))
            if (values != values[:1]).any():  # a constant, like a new norm, would prove nothing
                self._by_first_values[values[:_KEY_ELEMENTS].tobytes()].append(parameter)

    def places(self) -> dict[str, Place]:
        stage = 0
        while any(self._left):
            # Virtual stages take turns, but a chunk may lack a buffer, as for experts.
            turns = ((stage - n) % len(self._stages) for n in range(1, len(self._stages) + 1))
            starts = [Place(s, self._left[s][-1], 0, 0) for s in turns if self._left[s]]
            place, size = self._take(starts)
            stage = place.stage
            self._left[stage].pop()
            self._finish_buffer(place, size)
        while self._expected:
            self._skip()
        return self._places

    def _finish_buffer(self, place: Place, size: int) -> None:
        buffer, origin = self._stages[place.stage][place.buffer], 0
        while True:
            bucket, end = buffer.buckets[place.bucket], place.start + size
            length, start = bucket["master"].size, end + (origin - end) % _ALIGNMENT
            # Megatron fills the gaps of a joined buffer with zeros. Else a bucket starts here.
            if buffer.is_joined and not _is_zero(bucket, end, min(start, length)):
                origin = start = end
            if start < length:
                place = place._replace(start=start)
            elif place.bucket + 1 < len(buffer.buckets):
                place = place._replace(bucket=place.bucket + 1, start=0)
            else:
                return
            place, size = self._take([place])

    def _take(self, starts: list[Place]) -> tuple[Place, int]:
        """The first of `starts` that has the next trained parameter, and that parameter's size."""
        while True:
            for place in starts:
                if found := next(self._fitting(place), None):
                    parameter, at = found
                    self._places[parameter.name] = at
                    if self._expected and parameter is self._expected[-1]:
                        self._last = self._expected.pop()
                    return at, parameter.weight.size
            if not self._expected:
                after = f"after {self._last.name}" if self._last else "at the start of a buffer"
                raise NoFitError(f"the masters {after} round to no weight that could be there")
            self._skip()

    def _fitting(self, place: Place) -> Iterator[tuple[Parameter, Place]]:
        """The parameter that is at `place`, if it is the expected one or may be anywhere."""
        if self._expected and self._holds(place, self._expected[-1]):
            yield self._expected[-1], place
        bucket = self._bucket(place)
        masters = bucket["master"]
        if self._by_first_values and place.start + _KEY_ELEMENTS <= masters.size:
            key = cast(masters.narrow(0, place.start, _KEY_ELEMENTS), self._dtype).read().tobytes()
            alike = [p for p in self._by_first_values.get(key, ()) if self._holds(place, p)]
            if len(alike) > 1:
                raise NoFitError(f"one state fits both {alike[0].name} and {alike[1].name}")
            yield from ((parameter, place) for parameter in alike)
        if len(self._expected) == 1 and self._stages[place.stage][place.buffer].is_joined:
            # Some releases leave more zeros before the bucket of a shared embedding, which is last.
            last = place._replace(start=masters.size - self._expected[0].weight.size)
            if (
                0 < last.start - place.start < _MOST_PADDING
                and self._holds(last, self._expected[0])
                and _is_zero(bucket, place.start, last.start)
            ):
                yield self._expected[0], last

    def _skip(self) -> None:
        """The expected parameter is frozen, unless the state that was found last is its own."""
        frozen, last = self._expected.pop(), self._last
        is_alike = last is not None and last.weight.size == frozen.weight.size
        if last and is_alike and self._holds(self._places[last.name], frozen):
            raise NoFitError(f"one state fits both {frozen.name} and {last.name}")

    def _bucket(self, place: Place) -> Slots:
        return self._stages[place.stage][place.buffer].buckets[place.bucket]

    def _holds(self, place: Place, parameter: Parameter) -> bool:
        masters, size = self._bucket(place)["master"], parameter.weight.size
        if place.start + size > masters.size:
            return False
        return rounds_to(masters.narrow(0, place.start, size), parameter.weight)


def _is_zero(bucket: Slots, start: int, end: int) -> bool:
    return not any(t.narrow(0, start, end - start).read().any() for t in bucket.values())
