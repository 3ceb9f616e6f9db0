"""Rows of decimal numbers. Polygons for COCO's images are 40 million, which NumPy takes many seconds to parse."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, kernel

_LF, _CR, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _E = b"\n\r +-.09e"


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
