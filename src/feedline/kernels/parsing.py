"""Parsing the numbers and masks in YOLO's and COCO's annotation files."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined, kernel, no_alloc, with_gil

_LF, _CR, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _E = b"\n\r +-.09e"
_OPEN, _CLOSE, _COMMA = b"[],"
_LOWER_CASE = 32  # the bit that makes an ASCII letter lower case


@kernel
def parse_number_rows(text: Array, ends: Array, values: Array, rows: Array) -> tuple[int, int]:
    """Parse text files that lie end to end, each closed by a line feed, and return the counts of values and rows.

    A row is (file, line, index of its first value). Both outputs must be half as long as the text.
    """
    at = count = row_count = 0
    for file in range(len(ends)):
        line, last_line = 1, 0
        while at < ends[file]:
            if text[at] <= _SPACE:
                line += text[at] == _LF or (text[at] == _CR and text[at + 1] != _LF)
                at += 1
                continue
            if last_line != line:
                rows[row_count, 0], rows[row_count, 1], rows[row_count, 2] = file, line, count
                row_count, last_line = row_count + 1, line
            values[count], at = _parse_word(text, at)
            count += 1
    return count, row_count


@no_alloc
def parse_polygons(
    numbers: Array, rings: Array, others: Array, text: Array, starts: Array
) -> tuple[int, int]:
    """Parse COCO's segmentations, which are valid JSON values at `starts`, without making an object of each number.

    Writes the numbers, and for each list of them its value's index and its length. `others` marks the values that are
    neither such a list nor a list of those. Returns the counts of numbers and of rings, which are at most a half and
    a third of the text's length.
    """
    count = ring_count = 0
    for value in range(len(others)):
        at, depth, first, before = starts[value], 0, count, (count, ring_count)
        others[value], end = False, starts[value + 1]
        while at < end:
            character = text[np.uint64(at)]
            if depth and (_ZERO <= character <= _NINE or character == _MINUS):
                numbers[count], at = _parse_json_number(text, at)
                count += 1
                continue
            if character == _OPEN and depth < 2 and count == first:
                depth += 1
            elif character == _CLOSE:
                if count > first:
                    rings[ring_count, 0], rings[ring_count, 1] = value, count - first
                    ring_count += 1
                depth, first = depth - 1, count
            elif character != _COMMA and character > _SPACE:
                others[value], (count, ring_count) = True, before
                break
            at += 1
    return count, ring_count


@with_gil
def decode_rle(text: Array, max_count: int) -> tuple[Array, int]:
    """Decode COCO's compressed RLE, and return the counts and their sum.

    Each character, counted from "0", holds five bits, lowest first, and a sixth that says that more follow.
    The sum is -1 unless every character is valid and every count is from 0 to `max_count`.
    """
    counts = np.empty(len(text), np.int32)
    length = total = value = shift = 0
    for code in text.astype(np.int64) - 48:
        if not 0 <= code < 64 or shift > 30:
            return counts, -1
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            if code & 16:
                value -= 1 << shift
            if length > 2:  # from the fourth on, they are differences
                value += counts[length - 2]
            if not 0 <= value <= max_count:
                return counts, -1
            counts[length] = value
            length, total, value, shift = length + 1, total + value, 0, 0
    return counts[:length], -1 if shift else total


@helper
def _parse_word(text: Array, at: int) -> tuple[float, int]:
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


@inlined
def _parse_json_number(text: Array, at: int) -> tuple[float, int]:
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
