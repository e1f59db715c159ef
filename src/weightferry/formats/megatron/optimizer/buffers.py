"""The flat buffers in which the distributed optimizer keeps its state."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from weightferry.containers.torch_file import TorchFile
from weightferry.errors import RefusedError
from weightferry.formats.megatron.optimizer.stored import Slots, as_slots
from weightferry.tensors import DType, Tensor

_DTYPES = "bfloat16", "float16", "float32"


class Buffer(NamedTuple):
    """The state of those parameters of one model chunk that have `dtype`."""

    dtype: DType
    buckets: list[Slots]
    is_joined: bool = False  # whether its one entry has all buckets, with no mark between them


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
            f"{file.file} has the padded buckets of an early Megatron, whose optimizer state "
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
