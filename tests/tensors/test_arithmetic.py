"""torch is the reference for every conversion between float types."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import models
from support.lazy import Held, assert_same_values, box_of, boxes_in, evaluated

import weightferry
from weightferry.tensors import DType, arithmetic
from weightferry.tensors.arithmetic import cast, narrow_floats, offset, scale, to_floats

HALVES = [DType.bfloat16, DType.float16]


def of(dtype):
    return getattr(torch, dtype.name)


def every_value(dtype):
    bits = np.arange(256**dtype.itemsize).astype(dtype.bits)
    return torch.from_numpy(bits.view(np.uint8)).view(of(dtype))


def rounding_edges(dtype):
    """Each finite value, each midpoint of two, and the float32 values on either side of those."""
    values = every_value(dtype).double()
    values = values[values.isfinite()].sort().values
    points = torch.cat([values, (values[1:] + values[:-1]) / 2]).float()
    return torch.cat([points, *(points.nextafter(torch.tensor(to)) for to in (-np.inf, np.inf))])


@pytest.mark.parametrize("dtype", [*HALVES, DType.float8_e4m3fn, DType.float8_e5m2], ids=str)
@pytest.mark.parametrize("keep", [torch.isfinite, torch.signbit, lambda v: ~v.signbit()])
def test_every_bit_pattern_widens_as_in_torch(dtype, keep):
    values = every_value(dtype)
    values = values[keep(values.float())]
    assert_same_values(torch.from_numpy(to_floats(Held(values).read(), dtype)), values.float())


@pytest.mark.parametrize(("old", "new"), list(itertools.product(HALVES, [*HALVES, DType.float32])))
def test_every_bit_pattern_casts_as_in_torch(old, new):
    values = every_value(old)
    values = values[values.isfinite() == values.to(of(new)).isfinite()]
    assert_same_values(evaluated(cast(Held(values), new)), values.to(of(new)))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("extra", [[], [np.nan, np.inf, -np.inf]], ids=["finite", "special"])
def test_every_rounding_edge_is_as_in_torch(dtype, extra):
    values = torch.cat([rounding_edges(dtype), torch.tensor(extra)])
    assert_same_values(evaluated(cast(Held(values), dtype)), values.to(of(dtype)))


def test_every_fp8_rounding_edge_is_as_in_torch():
    values = rounding_edges(DType.float8_e4m3fn)
    codes = np.empty(len(values), np.uint8)
    narrow_floats(values.numpy(), DType.float8_e4m3fn, codes)
    assert torch.equal(torch.from_numpy(codes), values.to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_no_nan_becomes_a_number(dtype):
    bits = np.array([0x7F800001, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF], np.uint32)
    assert evaluated(cast(Held(torch.from_numpy(bits.view(np.float32))), dtype)).isnan().all()


@pytest.mark.parametrize(
    ("old", "new", "least"),
    [
        (torch.float32, DType.float16, 65520.0),
        (torch.bfloat16, DType.float16, 65536.0),
        (torch.float32, DType.bfloat16, 2.0**128 - 2.0**119),
        (torch.float64, DType.float32, 2.0**128 - 2.0**103),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_overflow_begins_where_torch_gives_infinity(old, new, least, sign):
    value = torch.tensor([sign * least], dtype=old)
    below = value.nextafter(torch.zeros_like(value))
    assert value.to(of(new)).isinf()
    assert_same_values(evaluated(cast(Held(below), new)), below.to(of(new)))
    with pytest.raises(weightferry.RefusedError, match=f"overflows {new}"):
        cast(Held(value), new).read()


def test_an_overflow_stops_the_run_and_names_the_tensor(llama, out):
    name = "model.layers.2.mlp.up_proj.weight"
    tensor = models.weights(llama)[name]
    tensor[5, 7] = 1e5
    models.edit_weights(llama, {name: tensor})
    with pytest.raises(weightferry.RefusedError, match=f"{name}.*overflows float16"):
        weightferry.convert(llama, out, dtype="float16")
    assert not out.exists()


def test_a_chain_of_computations_rounds_once():
    values = torch.randn(50, 40, generator=torch.Generator().manual_seed(0)).bfloat16()
    chain = cast(scale(offset(Held(values), 1.0), 0.3), DType.float16)
    assert_same_values(evaluated(chain), ((values.float() + 1) * 0.3).half())


@given(boxes_in((3, 7, 11)), st.sampled_from([DType.float16, DType.float32]), st.booleans())
def test_any_box_in_any_order_has_the_same_values(box, dtype, transposed):
    values = torch.randn(3, 7, 11, generator=torch.Generator().manual_seed(0)).bfloat16()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arithmetic, "BLOCK", 4)
        patch.setattr(arithmetic, "MOST_LOADED", 30)
        found = box_of(cast(Held(values), dtype), box, transposed=transposed)
    assert_same_values(found, values.to(of(dtype))[box])
