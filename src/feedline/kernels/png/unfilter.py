"""Undoing PNG's filters.

Three of them make each pixel wait for the one to its left, which leaves a processor idle. So a band of eight
rows shares one vector, each row a pixel behind the one above, and eight pixels are made in the time of one.
A row has four lanes whatever the size of its pixels. Spare lanes write what the next pixel overwrites.
"""

from typing import Any

import numpy as np
from numba import int64, uint8, uint64

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined
from feedline.kernels.simd.checked import reader, write
from feedline.kernels.simd.lanes import excess, maximum, minimum, where_equal
from feedline.kernels.simd.vectors import LANES, first_equal, reinterpreter, shuffler, splat

NONE, SUB, UP, AVERAGE, PAETH = range(5)
BAND = 8
MARGIN = 128  # bytes between lines, which are read and written in vain

_BAND_LANES = 4 * BAND
_read_pixel, _read_run, _read_vector = reader(4), reader(LANES), reader(_BAND_LANES)
_as_words, _as_bytes = reinterpreter(np.uint32), reinterpreter(np.uint8)
_join_two, _join_four, _join_halves = shuffler(range(2)), shuffler(range(4)), shuffler(range(_BAND_LANES))
_upper, _lower = shuffler(range(4)), shuffler(range(4, 8))
_first, _second, _third, _fourth = (shuffler([row]) for row in range(4))
_first_of_each = shuffler(lane & -4 for lane in range(_BAND_LANES))
_move_down = shuffler(
    [*range(4), *range(_BAND_LANES, 2 * _BAND_LANES - 4)]
)  # one vector's first row above another's


@helper
def unfilter(
    filtered: Array, start: int, stride: int, lines: Array, length: int, pixel: int, is_flat: bool
) -> int:
    """Make the first `length` bytes of one row or of `BAND` rows, and return how many rows.

    `start` is the first one's filter byte. Line 0 holds the row above them, and they go to the next lines.
    Line `n` begins at `MARGIN + n * (length + MARGIN)`.
    """
    kind, pitch = filtered[start], length + MARGIN
    if kind in (NONE, UP):
        kept = uint8(255 * (kind == UP))
        row, above, out = filtered[start + 1 :], lines[MARGIN:], lines[MARGIN + pitch :]
        for at in range(uint64(length)):
            out[at] = row[at] + (above[at] & kept)
        return 1
    if is_flat and pixel == 1 and kind != AVERAGE:
        _flat_row(filtered[start + 1 :], lines[MARGIN:], lines[MARGIN + pitch :], length, kind == PAETH)
        return 1
    for first in range(pixel - 1 & 4, -1, -4):  # pixels of six or eight bytes take two passes
        _band(filtered, start, stride, lines, length, pixel, first)
    return BAND


@helper
def _flat_row(row: Array, above: Array, out: Array, length: int, is_paeth: bool) -> None:
    """Sub or Paeth for a mask, where nearly every residue is 0.

    Such a run repeats the byte on its left, or under Paeth the row above if it starts by matching that.
    """
    at = left = corner = int64(0)
    while at < length:
        if left == corner or not is_paeth:
            run = first_equal(minimum(_read_run(row, at), splat(uint8(1))), 1)
            write(out, at, _read_run(above, at) if is_paeth else splat(uint8(left)))
            at += run
            if is_paeth and run:
                left = corner = int64(above[uint64(at - 1)])
            if run == LANES:
                continue
        up, guess = int64(above[uint64(at)]), left
        if is_paeth:
            from_left, from_up, from_corner = (
                abs(up - corner),
                abs(left - corner),
                abs(left + up - 2 * corner),
            )
            if from_left > from_up or from_left > from_corner:
                guess = up if from_up <= from_corner else corner
        left, corner = guess + row[uint64(at)] & 255, up
        out[uint64(at)] = left
        at += 1


@inlined
def _band(
    filtered: Array, start: int, stride: int, lines: Array, length: int, pixel: int, first: int
) -> None:
    zero, ones, kinds = _all(0), _all(255), _gather(filtered, start, stride)
    kinds = _first_of_each(kinds, kinds)
    is_sub, is_up = _mask(kinds, SUB), _mask(kinds, UP)
    is_average, is_paeth = _mask(kinds, AVERAGE), _mask(kinds, PAETH)
    left = corner = begun = zero
    pitch = length + MARGIN
    for at in range(first, length + (BAND - 1) * pixel, pixel):
        up, begun = _move_down(_read_vector(lines, MARGIN + at), left), _move_down(ones, begun)
        average = minimum(left, up) + (maximum(left, up) - minimum(left, up) >> 1)
        others = left & is_sub | up & is_up | average & is_average
        residue = _gather(filtered, start + 1 + at, stride - pixel) & begun
        left, corner = residue + others + (_paeth(left, up, corner) & is_paeth), up
        _scatter(lines, MARGIN + pitch + at, pitch - pixel, left)


@inlined
def _paeth(left: Any, up: Any, corner: Any) -> Any:
    """Whichever is nearest to `left + up - corner`, without leaving bytes.

    That guess lies `under` below the higher neighbour, `over` above the lower, and their difference from the
    corner. Where the corner is not between the neighbours one of the two is cut to 0, and the choice holds.
    """
    low, high = minimum(left, up), maximum(left, up)
    over, under = excess(high, corner), excess(corner, low)
    unless_high = where_equal(minimum(over, excess(under, over)), over, low, corner)
    return where_equal(minimum(under, excess(over, under)), under, high, unless_high)


@inlined
def _all(value: int) -> Any:
    return _join_halves(splat(uint8(value)), splat(uint8(value)))


@inlined
def _mask(kinds: Any, kind: int) -> Any:
    return where_equal(kinds, _all(kind), _all(255), _all(0))


@inlined
def _gather(array: Array, at: int, step: int) -> Any:
    return _join_halves(_gather_four(array, at, step), _gather_four(array, at + 4 * step, step))


@inlined
def _gather_four(array: Array, at: int, step: int) -> Any:
    upper = _join_two(_as_words(_read_pixel(array, at)), _as_words(_read_pixel(array, at + step)))
    at += 2 * step
    lower = _join_two(_as_words(_read_pixel(array, at)), _as_words(_read_pixel(array, at + step)))
    return _as_bytes(_join_four(upper, lower))


@inlined
def _scatter(array: Array, at: int, step: int, vector: Any) -> None:
    words = _as_words(vector)
    _scatter_four(array, at, step, _upper(words, words))
    _scatter_four(array, at + 4 * step, step, _lower(words, words))


@inlined
def _scatter_four(array: Array, at: int, step: int, words: Any) -> None:
    write(array, at, _first(words, words))
    write(array, at + step, _second(words, words))
    write(array, at + 2 * step, _third(words, words))
    write(array, at + 3 * step, _fourth(words, words))
