"""4-bit codes against the same arithmetic in torch, for any box and through any view."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lazy import Held, assert_same_values, box_of, boxes_in, evaluated
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from weightferry import RefusedError
from weightferry.tensors import DType, arithmetic, four_bit, mxfp4
from weightferry.tensors.arithmetic import cast, scale
from weightferry.tensors.four_bit import E2M1, FourBit, Packing
from weightferry.tensors.quantised import Exponents, Quantised

SHAPE = (3, 10, 96)
VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.permute(2, 0, 1),
    "every second row": lambda t: t.permute(0, 2, 1).reshape((3, 96, 5, 2)).narrow(3, 1, 1),
    "one expert": lambda t: t.permute(2, 1, 0).narrow(2, 1, 1).reshape((96, 10)),
    "part of a group": lambda t: t.narrow(2, 5, 70).permute(1, 0, 2),
    "flat": lambda t: t.reshape((3 * 10 * 96,)),
}


@pytest.fixture(scope="module", autouse=True)
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        for module in (arithmetic, four_bit, mxfp4):
            patch.setattr(module, "BLOCK", 200)
            patch.setattr(module, "MOST_LOADED", 1500)
        yield


def random_codes(*shape):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def levels(codes):
    return torch.tensor(E2M1)[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]


def mxfp4_of(codes, scales):
    return FourBit(Held(codes), Exponents(Held(scales)), Packing("mxfp4", E2M1, 32))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize(("group", "distinct"), [(32, 2), (24, 2), (96, 256)])
@settings(max_examples=15)
@given(st.data(), st.booleans(), st.sampled_from([torch.bfloat16, torch.float32]))
def test_any_box_of_any_view(view, group, distinct, data, transposed, dtype):
    codes = random_codes(3, 10, 48)
    scales = (random_codes(3, 10, 96 // group).int() % distinct * 0.013 - 0.007).bfloat16()
    ours = view(FourBit(Held(codes.view(torch.int32)), Held(scales), Packing("", E2M1, group)))
    expected = view(levels(codes) * scales.float().repeat_interleave(group, -1))
    assert isinstance(ours, Quantised)
    box = data.draw(boxes_in(ours.shape))
    rounded = cast(ours, DType[str(dtype).removeprefix("torch.")])
    assert_same_values(box_of(rounded, box, transposed=transposed), expected[box].to(dtype))
    # An edit sees the values before they are rounded.
    assert_same_values(box_of(scale(rounded, 3), box), (expected[box] * 3).to(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_byte_under_every_exponent_is_as_in_transformers(dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(255, 1)
    scales = torch.arange(255, dtype=torch.uint8)[:, None].repeat(1, 16)
    expected = convert_moe_packed_tensors(codes.view(1, 255, 16, 16), scales[None], dtype=dtype)
    ours = cast(mxfp4_of(codes, scales), DType[str(dtype).removeprefix("torch.")])
    assert_same_values(evaluated(ours), expected[0].T)


def test_only_a_code_that_occurs_can_overflow():
    scales = torch.full((8, 2), 127 + 15, dtype=torch.uint8)
    ones, sixes = (torch.full((8, 32), byte, dtype=torch.uint8) for byte in (0x22, 0x77))
    assert evaluated(cast(mxfp4_of(ones, scales), DType.float16)).eq(2**15).all()
    with pytest.raises(RefusedError, match="overflows float16"):
        cast(mxfp4_of(sixes, scales), DType.float16).read()


def test_encoding_keeps_the_values_of_any_codes_and_scales():
    masks = torch.tensor([0x00, 0x88, 0x99, 0xAA, 0xBB, 0xCC, 0xDD, 0xFF], dtype=torch.uint8)
    codes = random_codes(253, 128) & masks.repeat_interleave(16)  # so that the peaks differ
    values = evaluated(mxfp4_of(codes, torch.arange(253, dtype=torch.uint8)[:, None].repeat(1, 8)))
    again = map(evaluated, mxfp4.quantise(Held(values.bfloat16())))
    assert_same_values(evaluated(mxfp4_of(*again)), values)


@given(boxes_in((3, 10, 48)), boxes_in((3, 10, 3)))
def test_any_box_is_encoded_to_the_nearest_value_with_ties_to_even(of_codes, of_scales):
    values = (random_codes(*SHAPE).float() - 128) * (1 + torch.arange(10.0))[:, None] / 64
    groups = values.unflatten(-1, (3, 32))
    exponents = (groups.abs().amax(-1) / 6).log2().ceil()
    scaled = (groups / exponents.exp2()[..., None]).flatten(-2)
    evens_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    nearest = (scaled.abs()[..., None] - torch.tensor(E2M1)[evens_first]).abs().argmin(-1)
    nibbles = evens_first[nearest] + 8 * scaled.signbit()

    codes, scales = mxfp4.quantise(Held(values))
    expected = (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).byte()
    assert torch.equal(box_of(codes, of_codes), expected[of_codes])
    assert torch.equal(box_of(scales, of_scales), (exponents + 127).byte()[of_scales])


@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_what_is_not_finite_cannot_be_encoded(value):
    for part in mxfp4.quantise(Held(torch.full((1, 32), value))):
        with pytest.raises(RefusedError, match="NaN or an infinity"):
            part.read()
