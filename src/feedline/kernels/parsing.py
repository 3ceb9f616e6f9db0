"""Parsing the numbers and masks in annotation files."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined, kernel, no_alloc, with_gil

_LF, _CR, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _E = b"\n\r +-.09e"

_OPEN, _CLOSE, _COMMA = b"[],"
_LOWER_CASE = 32


@helper
def _digits(text: Array, at: int, value: float) -> tuple[int, float]:
    while _ZERO <= text[at] <= _NINE:
        at, value = at + 1, value * 10 + (text[at] - _ZERO)
    return at, value


@helper
def _sign(text: Array, at: int) -> tuple[int, int]:
    return at + (text[at] == _PLUS or text[at] == _MINUS), -1 if text[at] == _MINUS else 1


@helper
def _word(text: Array, at: int) -> tuple[int, float]:
    """Where it ends, and its value, or NaN."""
    first, sign = _sign(text, at)
    at, value = _digits(text, first, 0.0)
    digits, decimals = at - first, 0
    if text[at] == _POINT:
        first = at + 1
        at, value = _digits(text, first, value)
        decimals = at - first
    power = 0.0
    if text[at] | _SPACE == _E:
        first, direction = _sign(text, at + 1)
        at, power = _digits(text, first, 0.0)
        power = direction * min(power, 999.0) if at > first else np.nan
    if not digits + decimals or np.isnan(power) or text[at] > _SPACE:
        while text[at] > _SPACE:
            at += 1
        return at, np.nan
    return at, sign * value / 10.0 ** (decimals - int(power))


@kernel
def rows_of_numbers(text: Array, ends: Array, values: Array, rows: Array) -> tuple[int, int]:
    """Parse files that lie end to end, each closed by a line feed, and return the counts of values and rows.

    A row is (file, line, first value). Both outputs have room for half of the text's length.
    """
    at = count = made = 0
    for file in range(len(ends)):
        line, latest = 1, 0
        while at < ends[file]:
            if text[at] <= _SPACE:
                line += text[at] == _LF or (text[at] == _CR and text[at + 1] != _LF)
                at += 1
                continue
            if latest != line:
                rows[made, 0], rows[made, 1], rows[made, 2] = file, line, count
                made, latest = made + 1, line
            at, values[count] = _word(text, at)
            count += 1
    return count, made


@no_alloc
def polygons(numbers: Array, rings: Array, others: Array, text: Array, starts: Array) -> tuple[int, int]:
    """From values that are known to be JSON, and lie from `starts`. A parser would make an object of each number.

    Writes the numbers, the value and length of each list of them, and whether each value is no such list or list
    of those. Returns the counts of the first two, which are at most a half and a third of the text's length.
    """
    count = found = 0
    for value in range(len(others)):
        at, depth, first, before = starts[value], 0, count, (count, found)
        others[value], end = False, starts[value + 1]
        while at < end:
            character = text[np.uint64(at)]
            if depth and (_ZERO <= character <= _NINE or character == _MINUS):
                numbers[count], at = _number(text, at)
                count += 1
                continue
            if character == _OPEN and depth < 2 and count == first:
                depth += 1
            elif character == _CLOSE:
                if count > first:
                    rings[found, 0], rings[found, 1] = value, count - first
                    found += 1
                depth, first = depth - 1, count
            elif character != _COMMA and character > _SPACE:
                others[value], (count, found) = True, before
                break
            at += 1
    return count, found


@inlined
def _number(text: Array, at: int) -> tuple[float, int]:
    """One in a list, so that something follows it, and where it ends."""
    whole, _, sign, at = _parse_digits(text, at)
    if text[at] == _POINT:
        fraction, scale, _, at = _parse_digits(text, at + 1)
        whole += fraction / scale
    if text[at] | _LOWER_CASE == _E:
        power, _, direction, at = _parse_digits(text, at + 1)
        whole *= 10.0 ** (direction * power)
    return sign * whole, at


@inlined
def _parse_digits(text: Array, at: int) -> tuple[float, float, float, int]:
    """Their value, ten to their count, the sign before them and where they end."""
    value, scale, sign = 0.0, 1.0, -1.0 if text[at] == _MINUS else 1.0
    at += text[at] == _MINUS or text[at] == _PLUS
    while _ZERO <= text[np.uint64(at)] <= _NINE:
        value, scale, at = value * 10 + (text[np.uint64(at)] - _ZERO), scale * 10, at + 1
    return value, scale, sign, at


@with_gil
def run_lengths(text: Array, most: int) -> tuple[Array, int]:
    """From RLE's text: five bits a character from "0", lowest first, and a sixth that says that more follow.

    Also their sum, which is -1 unless every character is in the code and every count is from 0 to `most`.
    """
    counts = np.empty(len(text), np.int32)
    found = total = value = shift = 0
    for code in text.astype(np.int64) - 48:
        if not 0 <= code < 64 or shift > 30:
            return counts, -1
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            if code & 16:
                value -= 1 << shift
            if found > 2:  # from the fourth on, they are differences
                value += counts[found - 2]
            if not 0 <= value <= most:
                return counts, -1
            counts[found] = value
            found, total, value, shift = found + 1, total + value, 0, 0
    return counts[:found], -1 if shift else total
