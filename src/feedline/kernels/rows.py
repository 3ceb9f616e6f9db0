"""Indexing that keeps the GIL."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import with_gil


@with_gil
def take(out: Array, values: Array, indices: Array) -> None:
    for row in range(len(out)):
        out[row] = values[indices[row]]


@with_gil
def count_through(out: Array, bounds: Array) -> None:
    """The numbers from each start up to its stop, one run after another."""
    place = 0
    for run in range(len(bounds)):
        for number in range(bounds[run, 0], bounds[run, 1]):
            out[place] = number
            place += 1


@with_gil
def spread(starts: Array, groups: Array) -> tuple[Array, Array]:
    """Of items that lie in groups from `starts`: where some groups would start by themselves, and their items."""
    own = np.empty(len(groups) + 1, np.int64)
    own[0] = 0
    for place, group in enumerate(groups):
        own[place + 1] = own[place] + starts[group + 1] - starts[group]
    items = np.empty(own[-1], np.int64)
    for place, group in enumerate(groups):
        for item in range(own[place + 1] - own[place]):
            items[own[place] + item] = starts[group] + item
    return own, items
