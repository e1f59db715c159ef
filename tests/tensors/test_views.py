"""Any chain of views gives what NumPy gives, for any box, into a buffer of any strides."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import numbered, stored

from weightferry.tensors import Deferred, Reader, concat, stack
from weightferry.tensors.copying import copy
from weightferry.tensors.tiling import CoverageError, assemble

shapes = st.lists(st.integers(1, 6), max_size=4).map(tuple)


def a_range(draw, size):
    start = draw(st.integers(0, size - 1))
    return start, draw(st.integers(1, size - start))


def a_factoring(draw, size):
    sizes = []
    for _ in range(draw(st.integers(0, 3))):
        sizes.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= sizes[-1]
    return (*sizes, size)


@st.composite
def views(draw):
    array = numbered(draw(shapes))
    tensor = stored(array)
    for step in range(1, draw(st.integers(1, 7))):
        kind = draw(st.sampled_from(["narrow", "permute", "reshape", "concat", "stack", "defer"]))
        axis = draw(st.integers(0, max(0, array.ndim - 1)))
        other = numbered(array.shape, step * 100_000)
        if kind == "defer":  # hides the strides, so the general views do the work
            tensor = Deferred(tensor.shape, tensor.dtype, lambda found=tensor: found)
        elif kind == "reshape":
            shape = a_factoring(draw, array.size)
            array, tensor = array.reshape(shape), tensor.reshape(shape)
        elif kind == "stack" and array.ndim < 5:
            array, tensor = np.stack([array, other], axis), stack([tensor, stored(other)], axis)
        elif kind == "permute":
            order = draw(st.permutations(range(array.ndim)))
            array, tensor = array.transpose(order), tensor.permute(*order)
        elif kind == "concat" and array.ndim:
            array, tensor = (
                np.concatenate([other, array], axis),
                concat([stored(other), tensor], axis),
            )
        elif kind == "narrow" and array.ndim:
            start, length = a_range(draw, array.shape[axis])
            array = array.take(range(start, start + length), axis)
            tensor = tensor.narrow(axis, start, length)
    return array, tensor


@settings(max_examples=600)
@given(views(), st.data())
def test_any_box_of_any_view_equals_numpy(view, data):
    array, tensor = view
    assert np.array_equal(tensor.read(), array)

    box = [a_range(data.draw, size) for size in array.shape]
    order = data.draw(st.permutations(range(array.ndim)))
    memory = np.zeros([box[axis][1] + 1 for axis in order], np.uint32)
    out = memory[(*(slice(1, None) for _ in order), ...)].transpose(np.argsort(order))
    tensor.fill(tuple(start for start, _ in box), out, Reader())
    assert np.array_equal(out, array[tuple(slice(start, start + n) for start, n in box)])
    assert np.count_nonzero(memory) == np.count_nonzero(out)  # nothing beside the box was touched


@settings(max_examples=600)
@given(views(), st.data())
def test_a_stored_run_has_the_bytes_of_its_elements(view, data):
    array, tensor = view
    first, count = a_range(data.draw, array.size)
    with mock.patch("weightferry.tensors.tensor.LEAST_RUN", 0):
        runs = list(tensor.stored_runs(first, count))
    reached = first
    for start, (file, offset, size, _) in runs:
        assert start >= reached
        reached = start + size // array.itemsize
        assert file.read(offset, size) == array.reshape(-1)[start:reached].tobytes()
    assert reached <= first + count


@pytest.mark.parametrize("shape", [(513, 1030), (3, 700, 65), (64, 64), (1, 5000)])
def test_the_tiled_transpose_equals_numpy(shape):
    source = numbered(shape).swapaxes(-1, -2)
    out = np.empty(source.shape, source.dtype)
    copy(source, out)
    assert np.array_equal(out, source)


def test_large_pieces_with_gaps_are_read_without_the_gaps():
    array = numbered((8, 3, 20_000))
    source = stored(array)
    hidden = Deferred((24, 20_000), source.dtype, lambda: source.reshape((24, 20_000)))
    assert np.array_equal(hidden.reshape(array.shape).narrow(1, 1, 1).read(), array[:, 1:2])
    assert sum(source._region.file.reads) == array[:, 1].nbytes


@st.composite
def tilings(draw):
    """An array cut in two, again and again, along any axes."""
    array = numbered(draw(st.lists(st.integers(1, 8), min_size=1, max_size=3)))
    chunks = [((0,) * array.ndim, array)]
    for _ in range(draw(st.integers(0, 10))):
        corner, part = chunks.pop(draw(st.integers(0, len(chunks) - 1)))
        axis = draw(st.integers(0, array.ndim - 1))
        cut = draw(st.integers(0, part.shape[axis]))
        first, second = np.split(part, [cut], axis)
        later = (*corner[:axis], corner[axis] + cut, *corner[axis + 1 :])
        chunks += [chunk for chunk in ((corner, first), (later, second)) if chunk[1].size]
    return array, [(corner, stored(part)) for corner, part in draw(st.permutations(chunks))]


@given(tilings())
def test_chunks_in_any_order_assemble_to_the_whole(tiling):
    array, chunks = tiling
    assert np.array_equal(assemble(array.shape, chunks).read(), array)


@given(tilings())
def test_a_missing_repeated_or_stray_chunk_is_named(tiling):
    array, chunks = tiling
    with pytest.raises(CoverageError, match="no chunk covers"):
        assemble(array.shape, chunks[1:])
    with pytest.raises(CoverageError, match="overlap"):
        assemble(array.shape, [*chunks, chunks[0]])
    with pytest.raises(CoverageError, match="outside"):
        assemble(array.shape, [*chunks, (array.shape, chunks[0][1])])
