"""From positions to rows, for the samplers. Golden tests pin every value that comes out of here."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, with_gil
from feedline.kernels.random import bits, fill_permuted, unit


@with_gil
def weighted(out: Array, positions: Array, totals: Array, key: int) -> None:
    """`totals` is the running sum of the weights."""
    for row in range(len(out)):
        out[row] = _first_above(totals, unit(key, positions[row]) * totals[-1])


@with_gil
def balanced(out: Array, turns: Array, classes: Array, starts: Array, members: Array, key: int) -> None:
    """Classes take turns. Each goes through its members in a random order, and then through another."""
    for row in range(len(out)):
        count, which = divmod(turns[row], len(classes))
        start, size = starts[classes[which]], starts[classes[which] + 1] - starts[classes[which]]
        out[row] = count % size
        _permute(out, row, size, _subkey(_subkey(key, which), count // size))
        out[row] = members[start + out[row]]


@with_gil
def windowed(out: Array, positions: Array, windows: Array, starts: Array, firsts: Array, key: int) -> None:
    """Blocks lie end to end from `starts`, and hold the rows from `firsts`. Each window is shuffled."""
    for row in range(len(out)):
        window = _first_above(windows, positions[row]) - 1
        out[row] = positions[row] - windows[window]
        _permute(out, row, windows[window + 1] - windows[window], _subkey(key, window))
        place = windows[window] + out[row]
        block = _first_above(starts, place) - 1
        out[row] = firsts[block] + place - starts[block]


@with_gil
def wrapped(out: Array, positions: Array, period: int) -> None:
    for row in range(len(out)):
        out[row] = positions[row] % period


@helper
def _subkey(key: int, number: int) -> int:
    return int(np.int64(bits(key, number)))


@helper
def _permute(values: Array, at: int, length: int, key: int) -> None:
    fill_permuted(values[at : at + 1], values[at : at + 1], length, key)


@helper
def _first_above(ascending: Array, value: float) -> int:
    """The last place, if there is none."""
    low, high = 0, len(ascending) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if ascending[middle] > value else (middle + 1, high)
    return low
