"""Counter-based random numbers, permutations and orders. Golden tests pin every value.

A *stream* is the 64-bit key of one sample in one step. Its n-th number is SplitMix64's: a hash of the
stream plus n times an odd constant.
"""

import math

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined, with_gil

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_FEISTEL_ROUNDS = 8
_MIN_FEISTEL_BITS = 8  # narrower halves give visibly uneven permutations


@helper
def bits(stream: int, counter: int) -> np.uint64:
    value = np.uint64(stream) + np.uint64(counter + 1) * _GOLDEN_GAMMA
    value = (value ^ (value >> np.uint64(30))) * _MULTIPLIERS[0]
    value = (value ^ (value >> np.uint64(27))) * _MULTIPLIERS[1]
    return value ^ (value >> np.uint64(31))


@helper
def unit(stream: int, counter: int) -> float:
    """Uniform on [0, 1)."""
    return int(np.int64(bits(stream, counter) >> np.uint64(11))) * 2.0**-53


@helper
def below(stream: int, counter: int, bound: int) -> int:
    """A whole number from 0 to `bound - 1`."""
    return int(unit(stream, counter) * bound)


@helper
def gaussian(stream: int, counter: int) -> float:
    """Standard normal, by Box and Muller from the two halves of one number."""
    value = bits(stream, counter)
    radius = (int(np.int64(value >> np.uint64(32))) + 0.5) * 2.0**-32
    angle = int(np.int64(value & np.uint64(0xFFFFFFFF))) * 2.0**-32
    return math.sqrt(-2.0 * math.log(radius)) * math.cos(2.0 * math.pi * angle)


@with_gil
def fill_streams(out: Array, key: int, positions: Array) -> None:
    for row in range(len(out)):
        out[row] = bits(key, positions[row])


@with_gil
def fill_uniform(out: Array, streams: Array, counter: int, low: float, high: float) -> None:
    for row in range(len(out)):
        out[row] = low + (high - low) * unit(streams[row], counter)


@with_gil
def fill_chance(out: Array, streams: Array, counter: int, prob: float) -> None:
    for row in range(len(out)):
        out[row] = unit(streams[row], counter) < prob


@with_gil
def fill_integers(out: Array, streams: Array, counter: int, low: int, high: Array) -> None:
    """`high` has one bound for all rows, or one for each."""
    for row in range(len(out)):
        out[row] = low + below(streams[row], counter, high[row if len(high) > 1 else 0] - low)


@with_gil
def fill_normal(out: Array, streams: Array, counter: int) -> None:
    for row in range(len(out)):
        out[row] = gaussian(streams[row], counter)


@with_gil
def fill_permuted(out: Array, positions: Array, length: int, key: int) -> None:
    """Where a keyed permutation of `range(length)` sends each position.

    A Feistel network permutes the next power of two, and is applied again while the result is out of range.
    """
    width = _MIN_FEISTEL_BITS
    while (1 << width) < length:
        width += 1
    for row in range(len(out)):  # with no branch to mispredict, the rows overlap
        out[row] = _feistel(positions[row], width, key)
    for row in range(len(out)):
        while out[row] >= length:
            out[row] = _feistel(out[row], width, key)


@inlined
def _feistel(value: int, width: int, key: int) -> int:
    low_bits = width // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (width - low_bits)) - 1
    high, low = np.int64(value >> low_bits), np.int64(value & low_mask)
    for step in range(0, _FEISTEL_ROUNDS, 2):
        high ^= np.int64(bits(key, int(low) * _FEISTEL_ROUNDS + step)) & high_mask
        low ^= np.int64(bits(key, int(high) * _FEISTEL_ROUNDS + step + 1)) & low_mask
    return int((high << low_bits) | low)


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
