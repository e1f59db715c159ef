"""Finds the parameters in the flat buffers of the distributed optimizer, which name none.

Parameters lie in the reverse of the order in which the model registers them. Each starts at a
multiple of 64 elements within its bucket. A frozen one is left out, and nothing says so. But a
master rounds to its weight, so the values tell which parameter comes next.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from weightferry.containers.torch_file import TorchFile
from weightferry.errors import RefusedError
from weightferry.formats.megatron.optimizer.stored import Slots, as_slots, rounds_to
from weightferry.tensors import DType, Tensor

_ALIGNMENT = 64
_DTYPES = "bfloat16", "float16", "float32"


class Buffer(NamedTuple):
    """The state of those parameters of one model chunk that have `dtype`."""

    dtype: DType
    buckets: list[Slots]
    is_joined: bool = False  # whether its one entry has all buckets, with no mark between them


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


class NoFitError(Exception):
    """The buffers do not hold these parameters in this order. The text says where."""


def of_buckets(dtype: str, buckets: Sequence[Mapping[str, Tensor]], where: object) -> Buffer:
    """`dtype` is Megatron's key for the buffer, which names that of the parameters first."""
    found = re.search(r"torch[.:](\w+)", dtype)
    if not found or found[1] not in _DTYPES:
        raise RefusedError(
            f"{where}: the optimizer has a buffer for parameters of the type {dtype}. weightferry "
            "cannot map the state of FP8 or other quantised parameter buffers."
        )
    slots = [as_slots(bucket, "a flat buffer", where) for bucket in buckets]
    if any(len(bucket["master"].shape) != 1 for bucket in slots):
        raise ValueError("a buffer is not flat")
    return Buffer(DType[found[1]], slots)


def joined(saved: Mapping[Any, Any], file: TorchFile) -> list[Buffer]:
    """From one optimizer's part of `distrib_optim.pt`, or the like in torch_dist."""
    if not saved.get("buckets_coalesced"):
        raise RefusedError(
            f"{file.file} has the padded buckets of Megatron 0.5 and older, whose optimizer state "
            "weightferry cannot map."
        )
    found = []
    for number in sorted(key for key in saved if isinstance(key, int)):
        for dtype, values in saved[number].items():
            name = dtype if isinstance(dtype, str) else f"torch.{dtype[0].name}"
            kinds = values.keys() - {"numel_unpadded", "step"}
            tensors = {kind: file.tensor(values[kind], kind) for kind in kinds}
            found.append(of_buckets(name, [tensors], file.file)._replace(is_joined=True))
    return found


def sizes(stages: Sequence[Sequence[Buffer]]) -> tuple[object, ...]:
    """Ranks that have the same parameters have equal sizes."""
    return tuple(
        tuple((buffer.dtype, *(b["master"].size for b in buffer.buckets)) for buffer in stage)
        for stage in stages
    )


def locate(
    stages: Sequence[Sequence[Buffer]],
    parameters: Sequence[Parameter],
    embedding: Parameter | None = None,
) -> dict[str, Place]:
    """`parameters` are those of all `stages`, in the order of registration.

    A stage takes as many layers as its buffers hold, so stages may be uneven in any way. The last
    one can have a copy of the `embedding`, which is therefore expected anywhere.
    """
    places = {}
    for dtype in {buffer.dtype for stage in stages for buffer in stage}:
        expected = [each for each in parameters if each.weight.dtype is dtype]
        shared = embedding if embedding and embedding.weight.dtype is dtype else None
        places |= _Walk(stages, dtype, expected, shared).places()
    return places


class _Walk:
    """Goes from the last chunk of the model to the first, through the buffers of one dtype."""

    def __init__(
        self,
        stages: Sequence[Sequence[Buffer]],
        dtype: DType,
        expected: list[Parameter],
        embedding: Parameter | None,
    ) -> None:
        self._stages, self._expected, self._embedding = stages, expected, embedding
        self._left = [[i for i, b in enumerate(stage) if b.dtype is dtype] for stage in stages]
        self._places: dict[str, Place] = {}
        self._last: tuple[Parameter, Place] | None = None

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
            for parameter, place in self._candidates(starts):
                if self._holds(place, parameter):
                    if parameter is not self._embedding:
                        self._expected.pop()
                    self._places[parameter.name], self._last = place, (parameter, place)
                    return place, parameter.weight.size
            if not self._expected:
                after = f"after {self._last[0].name}" if self._last else "at the start of a buffer"
                raise NoFitError(f"the masters {after} round to no weight that could be there")
            self._skip()

    def _candidates(self, starts: list[Place]) -> Iterator[tuple[Parameter, Place]]:
        for place in starts:
            if self._expected:
                yield self._expected[-1], place
            if self._embedding:
                yield self._embedding, place
        if len(self._expected) == 1 and self._stages[place.stage][place.buffer].is_joined:
            # Some releases leave more zeros before the bucket of a shared embedding, which is last.
            bucket, last = self._bucket(place), self._expected[0]
            start = bucket["master"].size - last.weight.size
            if 0 < start - place.start < 1 << 26 and _is_zero(bucket, place.start, start):
                yield last, place._replace(start=start)

    def _skip(self) -> None:
        """The next parameter is frozen, unless it is the one whose state was found last."""
        frozen = self._expected.pop()
        if self._last is None or self._last[0] is self._embedding:
            return
        trained, place = self._last
        if trained.weight.size == frozen.weight.size and self._holds(place, frozen):
            raise NoFitError(
                f"one of {frozen.name} and {trained.name} was frozen, and their values do not tell "
                "which"
            )

    def _bucket(self, place: Place) -> Slots:
        return self._stages[place.stage][place.buffer].buckets[place.bucket]

    def _holds(self, place: Place, parameter: Parameter) -> bool:
        masters, size = self._bucket(place)["master"], parameter.weight.size
        if place.start + size > masters.size:
            return False
        return rounds_to(masters.narrow(0, place.start, size), parameter.weight)


def _is_zero(bucket: Slots, start: int, end: int) -> bool:
    return not any(t.narrow(0, start, end - start).read().any() for t in bucket.values())
