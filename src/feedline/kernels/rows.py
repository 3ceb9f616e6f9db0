"""Indexing that keeps the GIL."""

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
