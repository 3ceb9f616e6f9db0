"""Counter-based random numbers, permutations and sampling orders. Golden tests pin every value.

A *stream* is the 64-bit key of one sample in one step. Its n-th number is SplitMix64's: a hash of the
stream plus n times an odd constant. The `fill_*` kernels write one value for each stream or position.
"""

import math

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined, with_gil

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_FEISTEL_ROUNDS = 8
_MIN_VECTORISED = 64  # rows
_MIN_FEISTEL_BITS = 8  # narrower halves give visibly uneven permutations
_SINE_SERIES = tuple((-1) ** term / math.factorial(2 * term + 1) for term in range(10))
_LOG_SERIES = tuple(2 / (2 * term + 1) for term in range(10))
_BITS_OF_ROOT_HALF = int(np.float64(0.5**0.5).view(np.int64))


@inlined
def random_bits(stream: int, counter: int) -> np.uint64:
    """Return the 64 bits at position `counter` of a stream."""
    value = np.uint64(stream) + np.uint64(counter + 1) * GOLDEN_GAMMA
    value = (value ^ (value >> np.uint64(30))) * MULTIPLIERS[0]
    value = (value ^ (value >> np.uint64(27))) * MULTIPLIERS[1]
    return value ^ (value >> np.uint64(31))


@helper
def uniform(stream: int, counter: int) -> float:
    """Return a uniform number on [0, 1)."""
    return int(np.int64(random_bits(stream, counter) >> np.uint64(11))) * 2.0**-53


@helper
def integer_below(stream: int, counter: int, bound: int) -> int:
    """Return a uniform integer from 0 to `bound - 1`."""
    return int(uniform(stream, counter) * bound)


@inlined
def gaussian(stream: int, counter: int) -> float:
    """Return a standard normal number, by Box and Muller from the two halves of 64 bits.

    The logarithm and the cosine are series that are right to 14 digits, so that a loop over it is vectorised.
    """
    value = random_bits(stream, counter)
    radius = (np.int32((value >> np.uint64(32)) ^ np.uint64(2**31)) + (2**31 + 0.5)) * 2.0**-32
    # The cosine of a fraction of a turn is the sine of what its magnitude lacks of a quarter.
    angle = (0.25 - abs(np.int32(value) * 2.0**-32)) * (2 * math.pi)
    return math.sqrt(-2.0 * _log(radius)) * angle * _sum_series(_SINE_SERIES, angle * angle)


@inlined
def _log(value: float) -> float:
    bits = np.float64(value).view(np.int64)
    exponent = (bits - _BITS_OF_ROOT_HALF) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    ratio = (mantissa - 1) / (mantissa + 1)
    return float(np.int32(exponent) * math.log(2) + ratio * _sum_series(_LOG_SERIES, ratio * ratio))


@inlined
def _sum_series(coefficients: tuple[float, ...], x: float) -> float:
    """Evaluate a polynomial of ten terms, in an order whose steps do not all wait for each other."""
    c, square = coefficients, x * x
    low = (c[0] + c[1] * x) + (c[2] + c[3] * x) * square
    high = (c[4] + c[5] * x) + (c[6] + c[7] * x) * square + (c[8] + c[9] * x) * (square * square)
    return low + high * (square * square)


@with_gil
def fill_streams(out: Array, key: int, positions: Array) -> None:
    for row in range(len(out)):
        out[row] = random_bits(key, positions[row])


@with_gil
def fill_uniform(out: Array, streams: Array, counter: int, low: float, high: float) -> None:
    for row in range(len(out)):
        out[row] = low + (high - low) * uniform(streams[row], counter)


@with_gil
def fill_chance(out: Array, streams: Array, counter: int, prob: float) -> None:
    for row in range(len(out)):
        out[row] = uniform(streams[row], counter) < prob


@with_gil
def fill_integers(out: Array, streams: Array, counter: int, low: int, high: Array) -> None:
    """Draw from `low` up to but not including `high`, which has one bound for all rows or one for each."""
    for row in range(len(out)):
        out[row] = low + integer_below(streams[row], counter, high[row if len(high) > 1 else 0] - low)


@with_gil
def fill_normal(out: Array, streams: Array, counter: int) -> None:
    for row in range(len(out)):
        out[row] = gaussian(streams[row], counter)


@with_gil
def fill_permuted(out: Array, positions: Array, length: int, key: int) -> None:
    """Write where a keyed permutation of `range(length)` sends each position.

    A Feistel network permutes the next power of two, and is applied again while the result is out of range.
    """
    width = _MIN_FEISTEL_BITS
    while (1 << width) < length:
        width += 1
    for row in range(len(out)):  # with no branch, it is vectorised
        out[row] = _feistel(positions[row], width, key)
    # Two more passes over all the rows leave few for the last loop, which is slow for each.
    for _ in range(2 if length < 1 << width and len(out) > _MIN_VECTORISED else 0):
        for row in range(len(out)):
            again = _feistel(out[row], width, key)
            out[row] = again if out[row] >= length else out[row]
    for row in range(len(out)):
        while out[row] >= length:
            out[row] = _feistel(out[row], width, key)


@with_gil
def fill_weighted(out: Array, positions: Array, totals: Array, key: int) -> None:
    """Draw an index for each position, with replacement. `totals` is the running sum of the weights."""
    for row in range(len(out)):
        out[row] = _find_first_above(totals, uniform(key, positions[row]) * totals[-1])


@with_gil
def fill_balanced(out: Array, turns: Array, classes: Array, starts: Array, members: Array, key: int) -> None:
    """Draw rows so that `classes` take turns. Each goes through its `members` in one random order after another."""
    for row in range(len(out)):
        count, slot = divmod(turns[row], len(classes))
        start, size = starts[classes[slot]], starts[classes[slot] + 1] - starts[classes[slot]]
        out[row] = count % size
        _permute_one(out, row, size, _derive_key(_derive_key(key, slot), count // size))
        out[row] = members[start + out[row]]


@with_gil
def fill_windowed(
    out: Array, positions: Array, windows: Array, starts: Array, firsts: Array, key: int
) -> None:
    """Write the row at each position of an order that is shuffled only within `windows`.

    Blocks of rows lie end to end at `starts`, and `firsts` has the first row of each.
    """
    for row in range(len(out)):
        window = _find_first_above(windows, positions[row]) - 1
        out[row] = positions[row] - windows[window]
        _permute_one(out, row, windows[window + 1] - windows[window], _derive_key(key, window))
        index = windows[window] + out[row]
        block = _find_first_above(starts, index) - 1
        out[row] = firsts[block] + index - starts[block]


@with_gil
def fill_wrapped(out: Array, positions: Array, period: int) -> None:
    for row in range(len(out)):
        out[row] = positions[row] % period


@inlined
def _feistel(value: int, width: int, key: int) -> int:
    low_bits = width // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (width - low_bits)) - 1
    high, low = np.int64(value >> low_bits), np.int64(value & low_mask)
    for step in range(0, _FEISTEL_ROUNDS, 2):
        high ^= np.int64(random_bits(key, int(low) * _FEISTEL_ROUNDS + step)) & high_mask
        low ^= np.int64(random_bits(key, int(high) * _FEISTEL_ROUNDS + step + 1)) & low_mask
    return int((high << low_bits) | low)


@helper
def _derive_key(key: int, number: int) -> int:
    return int(np.int64(random_bits(key, number)))


@helper
def _permute_one(values: Array, at: int, length: int, key: int) -> None:
    fill_permuted(values[at : at + 1], values[at : at + 1], length, key)


@helper
def _find_first_above(ascending: Array, value: float) -> int:
    """Return the index of the first element above `value`, or the last index if there is none."""
    low, high = 0, len(ascending) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if ascending[middle] > value else (middle + 1, high)
    return low
