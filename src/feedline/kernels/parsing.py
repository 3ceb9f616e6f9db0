"""Parsing the numbers and masks in annotation files."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined, kernel, no_alloc, with_gil

_LF, _CR, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _E = b"\n\r +-.09e"
_OPEN, _CLOSE, _COMMA = b"[],"
_LOWER_CASE = 32  # the bit that makes an ASCII letter lower case


@helper
def _word(text: Array, at: int) -> tuple[float, int]:
    """Return the value of a word, or NaN if it is no number, and where the word ends."""
    sign, first = _parse_sign(text, at)
    value, _, at = _parse_digits(text, first, 0.0)
    digits, decimals = at - first, 0
    if text[at] == _POINT:
        first = at + 1
        value, _, at = _parse_digits(text, first, value)
        decimals = at - first
    power = 0.0
    if text[at] | _LOWER_CASE == _E:
        direction, first = _parse_sign(text, at + 1)
        power, _, at = _parse_digits(text, first, 0.0)
        power = direction * min(power, 999.0) if at > first else np.nan
    if not digits + decimals or np.isnan(power) or text[at] > _SPACE:
        while text[at] > _SPACE:
            at += 1
        return np.nan, at
    return sign * value / 10.0 ** (decimals - int(power)), at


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
            values[count], at = _word(text, at)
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
    """Return the value of a number in a JSON list, and where it ends. Being known to be valid, it needs no checks."""
    sign, at = _parse_sign(text, at)
    value, _, at = _parse_digits(text, at, 0.0)
    if text[at] == _POINT:
        fraction, scale, at = _parse_digits(text, at + 1, 0.0)
        value += fraction / scale
    if text[at] | _LOWER_CASE == _E:
        direction, at = _parse_sign(text, at + 1)
        power, _, at = _parse_digits(text, at, 0.0)
        value *= 10.0 ** (direction * power)
    return sign * value, at


@inlined
def _parse_sign(text: Array, at: int) -> tuple[float, int]:
    """Return -1 or 1 for an optional sign, and where it ends."""
    return -1.0 if text[at] == _MINUS else 1.0, at + (text[at] == _MINUS or text[at] == _PLUS)


@inlined
def _parse_digits(text: Array, at: int, value: float) -> tuple[float, float, int]:
    """Append a run of digits to `value`. Return the result, ten to the power of their count, and where they end."""
    scale = 1.0
    while _ZERO <= text[np.uint64(at)] <= _NINE:
        value, scale, at = value * 10 + (text[np.uint64(at)] - _ZERO), scale * 10, at + 1
    return value, scale, at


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
