"""Copies and cuts of batches, against NumPy."""

import itertools

import numpy as np
import pytest
from support import assert_same, noise

from feedline.batch.buffers import Buffers, aligned_empty, cut_aligned, get_address, is_aligned
from feedline.batch.copying import cast, to_contiguous


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int16])
def test_every_order_of_axes_is_made_contiguous(dtype):
    for shape, order in itertools.product([(2, 3, 31, 37), (3, 31, 37, 3)], itertools.permutations(range(4))):
        view = noise(*shape).astype(dtype).transpose(order)
        result = to_contiguous(view)
        assert result.flags.c_contiguous
        assert_same(result, view)


def test_float16_is_rounded_as_by_numpy():
    ties = np.arange(2**20, dtype=np.uint32) << 12
    values = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
    values = values[abs(values) < 65520]
    assert cast(values, np.dtype(np.float16)).tobytes() == values.astype(np.float16).tobytes()
    values[5] = 65520
    with pytest.warns(RuntimeWarning, match="overflow"):
        assert cast(values, np.dtype(np.float16))[5] == np.inf


@pytest.mark.parametrize("row_shape", [(), (3,), (8, 8), (0,)])
def test_cut_batches_are_aligned_and_apart(row_shape):
    values = aligned_empty((23, *row_shape), np.int64)
    values[...] = noise(*values.shape)
    sizes = [3, 3, 3, 0, 8, 5, 1]
    parts = cut_aligned(values, sizes)
    assert_same(parts, np.split(values, np.cumsum(sizes)[:-1]))
    assert all(is_aligned(part) for part in parts if part.size)
    assert not any(itertools.starmap(np.shares_memory, itertools.combinations(parts, 2)))


def test_a_larger_buffer_takes_the_place_of_one_that_it_has_outgrown():
    buffers = Buffers(8)
    small, medium = buffers.empty((300_000,), np.uint8), buffers.empty((3_000_000,), np.uint8)
    address = get_address(small)
    del small, medium
    buffers.empty((6_000_000,), np.uint8)
    assert sorted(map(len, buffers._spares)) == [2**19, 2**23]
    assert get_address(buffers.empty((300_000,), np.uint8)) == address
