import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.lazy import Held, assert_same_values, box_of, boxes_in, evaluated

from weightferry.tensors import DType, low_rank
from weightferry.tensors.arithmetic import cast
from weightferry.tensors.low_rank import PlusLowRank

SHAPE = (75, 600)
RANKS = [1, 3, 16, 100, 700]


@functools.cache
def merged(rank):
    random = torch.Generator().manual_seed(rank)
    shapes = SHAPE, (SHAPE[0], rank), (rank, SHAPE[1])
    base, b, a = (torch.randn(shape, generator=random) for shape in shapes)
    lazy = PlusLowRank(Held(base.bfloat16()), Held(b), Held(a), 0.3)
    exact = base.bfloat16().double() + 0.3 * b.double() @ a.double()
    return lazy, evaluated(cast(lazy, DType.float32)), exact


@pytest.mark.parametrize("rank", RANKS)
def test_the_sum_is_taken_in_float32_and_rounded_once(rank):
    lazy, wide, exact = merged(rank)
    assert (wide - exact).abs().max() < 1e-6 * exact.abs().max()
    assert_same_values(evaluated(lazy), wide.bfloat16())
    assert_same_values(evaluated(cast(lazy, DType.float16)), wide.half())


@given(st.sampled_from(RANKS), boxes_in(SHAPE), st.booleans())
def test_the_bits_do_not_depend_on_the_box(rank, box, transposed):
    lazy, wide, _ = merged(rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(low_rank, "MOST_LOADED", 20_000)
        found = box_of(cast(lazy, DType.float32), box, transposed=transposed)
    assert_same_values(found, wide[box])
