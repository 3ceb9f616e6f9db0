"""Indexing that keeps the GIL, which NumPy's would release."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.calls import make_call
from feedline.kernels.jit import no_alloc, with_gil
from feedline.kernels.simd import address_of, fence


@with_gil
def take(out: Array, values: Array, indices: Array) -> None:
    for row in range(len(out)):
        out[row] = values[indices[row]]


@with_gil
def fill_ranges(out: Array, bounds: Array) -> None:
    """Write the numbers of each range (start, stop) in `bounds`, one range after another."""
    index = 0
    for run in range(len(bounds)):
        for number in range(bounds[run, 0], bounds[run, 1]):
            out[index] = number
            index += 1


@with_gil
def take_groups(starts: Array, groups: Array) -> tuple[Array, Array]:
    """Select some groups of items, and return their new `starts` and the indices of their items."""
    new_starts = np.empty(len(groups) + 1, np.int64)
    new_starts[0] = 0
    for index, group in enumerate(groups):
        new_starts[index + 1] = new_starts[index] + starts[group + 1] - starts[group]
    items = np.empty(new_starts[-1], np.int64)
    for index, group in enumerate(groups):
        for item in range(new_starts[index + 1] - new_starts[index]):
            items[new_starts[index] + item] = starts[group] + item
    return new_starts, items


@no_alloc
def run_calls(calls: Array, count: int, start: int, stop: int) -> None:
    """Make the first `count` calls for each row in turn, so that its pixels stay in the cache between them."""
    step = 1 if count > 1 else max(stop - start, 1)
    for row in range(start, stop, step):
        for number in range(count):
            make_call(calls[number, 0], address_of(calls[number, 1:]), row, row + step)
    fence()  # for the calls that stream their stores, which would wait for it in every row


@with_gil
def run_brief_call(call: Array, rows: int) -> None:
    make_call(call[0], address_of(call) + 8, 0, rows)
