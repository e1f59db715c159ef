import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import fp8 as reference
from support.lazy import Held, assert_same_values, box_of, boxes_in, evaluated

from weightferry import RefusedError
from weightferry.tensors import DType, Zeros, arithmetic, fp8
from weightferry.tensors.arithmetic import cast

SHAPE = (23, 30)
BLOCKS = st.tuples(*(st.sampled_from([1, 4, 5, size]) for size in SHAPE))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", autouse=True)
def small_pieces():
    with pytest.MonkeyPatch.context() as patch:
        for module in (arithmetic, fp8):
            patch.setattr(module, "BLOCK", 70)
            patch.setattr(module, "MOST_LOADED", 200)
        yield


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_every_code_dequantises_as_in_torch(kind, dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(12, 1).view(kind)
    scales = noise(12, 1).sigmoid() * torch.logspace(-40, 0, 12)[:, None]
    found = cast(fp8.Dequantised(Held(codes), Held(scales), (1, 256)), DType[dtype])
    assert_same_values(evaluated(found), (codes.float() * scales).to(getattr(torch, dtype)))


@given(BLOCKS, boxes_in((3, *SHAPE)), st.booleans())
def test_any_box_of_a_stack_dequantises_as_in_torch(block, box, transposed):
    codes, scales = reference.quantised(noise(3, *SHAPE), block)
    lazy = fp8.Dequantised(Held(codes), Held(scales), (1, *block))
    expected = reference.dequantised(codes, scales, block)
    assert_same_values(box_of(lazy, box, transposed=transposed), expected[box])

    _, rows, columns = box
    view = lazy.unstack()[1].narrow(0, rows.start, rows.stop - rows.start)
    view = view.narrow(1, columns.start, columns.stop - columns.start)
    assert_same_values(evaluated(view), expected[1, rows, columns])


@given(st.sampled_from([(64, 64), (32, 150), (150, 150)]), boxes_in((150, 150)), st.booleans())
def test_any_box_of_large_blocks_is_looked_up_as_in_torch(block, box, transposed):
    _, scales = reference.quantised(noise(150, 150), block)
    codes = (noise(150, 150) * 1000).int().byte().view(torch.float8_e4m3fn)
    lazy = cast(fp8.Dequantised(Held(codes), Held(scales), block), DType.bfloat16)
    expected = reference.dequantised(codes, scales, block).bfloat16()
    assert_same_values(box_of(lazy, box, transposed=transposed), expected[box])


def test_only_a_code_that_occurs_can_overflow():
    def dequantised(code):
        codes = torch.full((64, 64), code).to(torch.float8_e4m3fn)
        lazy = fp8.Dequantised(Held(codes), Held(torch.tensor([[1000.0]])), (64, 64))
        return evaluated(cast(lazy, DType.float16))

    assert dequantised(2.0).eq(2000).all()
    with pytest.raises(RefusedError, match="overflows float16"):
        dequantised(128.0)


@given(BLOCKS, boxes_in(SHAPE), st.data())
def test_any_box_quantises_as_in_torch(block, box, data):
    values = noise(*SHAPE).bfloat16()
    values[:5, :5] = 0
    codes, scales = fp8.quantise(Held(values), block)
    expected_codes, expected_scales = reference.quantised(values, block)
    assert_same_values(box_of(codes, box), expected_codes[box])
    box = data.draw(boxes_in(scales.shape))
    assert_same_values(box_of(scales, box), expected_scales[box])


@pytest.mark.parametrize("size", [1e-44, 1e-38, 1e38])
def test_extreme_blocks_get_finite_codes(size):
    values = noise(4, 4).clamp(-3, 3) * size
    codes, scales = map(evaluated, fp8.quantise(Held(values), (4, 4)))
    assert (codes.float() * scales - values).abs().max() <= max(size / 5, 2e-41)


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_what_is_not_finite_cannot_be_quantised(value):
    values = noise(*SHAPE)
    values[7, 9] = float(value)
    for part in fp8.quantise(Held(values), (4, 4)):
        with pytest.raises(RefusedError, match="NaN or an infinity"):
            part.read()


def test_a_matrix_of_one_short_block_keeps_its_codes():
    codes, scales = Zeros((64, 200), DType.float8_e4m3fn), Zeros((1, 2), DType.float32)
    assert fp8.quantise(fp8.Dequantised(codes, scales, (64, 128)), (128, 128)) == (codes, scales)
