"""COCO's masks, from their text."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import inlined, no_alloc, with_gil

_OPEN, _CLOSE, _COMMA, _SPACE, _MINUS, _PLUS, _POINT, _E, _ZERO, _NINE = b"[], -+.e09"
_LOWER_CASE = 32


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
