"""Affine and perspective warps of a tile, sampled where Pillow samples.

Each row takes three loops, so that the two which calculate are vectorised: find every pixel's source,
fetch the bytes there, and interpolate. A pixel from outside the image is sent to a spot that holds the fill.
"""

import math
from typing import Any

import numpy as np

from feedline.kernels.blocks import copy_block
from feedline.kernels.color import clip_to_byte, planes_at
from feedline.kernels.edits import BILINEAR, NEAREST
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.simd import bytes_at, doubles_at, floats_at, ints_at, load_int32, memcpy, memset, store

Size = tuple[int, int]


@helper
def warp(
    out: int, out_size: Size, tile: int, size: Size, stride: int, channels: int, edit: Record, scratch: int
) -> None:
    """Warp a tile into the tile `out`.

    `scratch` holds 64 bytes for each row and each column of the result, and then a padded copy of the tile.
    """
    (height, width), (out_height, out_width) = size, out_size
    by_column, by_row = doubles_at(scratch), doubles_at(scratch + 24 * out_width)
    rest, padded = scratch + 24 * (out_width + out_height), scratch + 64 * (out_width + out_height)
    offsets, fractions, words = ints_at(rest), floats_at(rest + 4 * out_width), ints_at(rest + 12 * out_width)
    for axis in range(2):
        tabulate_axis(by_row if axis else by_column, out_height if axis else out_width, edit, axis)
    matrix, border = edit["matrix"], 0 if edit["filter"] == NEAREST else 4
    projective = matrix[6] != 0 or matrix[7] != 0
    row_step, plane_step = width + 4, (height + 8) * (width + 4)
    is_shift = is_row_shift(edit)
    for channel in range(channels):
        plane, fill = tile + channel * stride, np.uint8(edit["fill"][channel])
        if border:
            _pad_plane(padded + channel * plane_step, plane, size, fill)
        elif is_shift:
            memset(out + channel * stride, fill, out_height * out_width)
        else:
            store(plane + height * width, fill)
    for y in range(out_height):
        start = by_row[y], by_row[out_height + y], by_row[2 * out_height + y]
        if is_shift:
            left, top = by_column[0] + start[0], by_column[out_width] + start[1]
            _copy_shifted_row(out + y * out_width, out_width, tile, size, stride, channels, left, top)
            continue
        _locate_sources(offsets, fractions, by_column, out_width, start, size, projective, border)
        if not border:
            _sample_nearest(out + y * out_width, tile, stride if channels == 3 else 0, offsets, out_width)
        for channel in range(channels if border else 0):
            plane, row = padded + channel * plane_step, bytes_at(out + channel * stride + y * out_width)
            if edit["filter"] == BILINEAR:
                _sample_bilinear(row, plane, row_step, offsets, fractions, words, out_width)
            else:
                _sample_bicubic(row, plane, row_step, offsets, fractions, words, out_width)


@inlined
def is_row_shift(edit: Record) -> bool:
    """Return whether each row of the result is a contiguous part of a row of the source."""
    matrix = edit["matrix"]
    return bool(edit["filter"] == NEAREST and matrix[0] == 1 and matrix[3] == matrix[6] == matrix[7] == 0)


@helper
def tabulate_axis(table: Any, length: int, edit: Record, axis: int) -> None:
    """Write what each column (axis 0) or row (axis 1) adds to a source's x, then to its y, then to its divisor.

    For the nearest pixel of an affine map, Pillow steps in 16 bits of fixed point, or by repeated sums when
    nothing turns. Ties fall as they do there only if this does the same.
    """
    matrix = edit["matrix"]
    stepped = edit["filter"] == NEAREST and matrix[6] == 0 and matrix[7] == 0
    for part in range(3):
        step, constant = matrix[3 * part + axis], matrix[3 * part + 2] if part < 2 else 1.0
        start = step / 2 + (constant if part % 2 == axis else 0.0)
        if stepped and part < 2 and (matrix[1] != 0 or matrix[3] != 0):
            corner = constant + matrix[3 * part] / 2 + matrix[3 * part + 1] / 2
            start, step = _round_to_fixed_point(corner) if axis else 0.0, _round_to_fixed_point(step)
        value = start
        for index in range(length):
            table[part * length + index] = value
            value = value + step if stepped else start + step * (index + 1)


@inlined
def _round_to_fixed_point(value: float) -> Any:
    return np.floor(value * 65536 + 0.5) / 65536


@helper
def _locate_sources(
    offsets: Any,
    fractions: Any,
    by_column: Any,
    count: int,
    start: Any,
    size: Size,
    projective: bool,
    border: int,
) -> None:
    """Find where in a plane each pixel of a row reads. With a border, that is the corner of its 4x4 neighbours."""
    height, width = size
    lead, outside = 0.5 if border else 0.0, float((height + border) * (width + border))
    for index in range(count):
        x, y = by_column[index] + start[0], by_column[count + index] + start[1]
        if projective:
            x = x / (by_column[2 * count + index] + start[2])
            y = y / (by_column[2 * count + index] + start[2])
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        left, top = np.floor(x + lead), np.floor(y + lead)
        offsets[index] = np.int32(top * (width + border) + left if inside else outside)
        if border:
            fractions[index] = x + lead - left if inside else 0.0
            fractions[count + index] = y + lead - top if inside else 0.0


@inlined
def _copy_shifted_row(
    row: int, out_width: int, tile: int, size: Size, stride: int, channels: int, x: float, y: float
) -> None:
    """Copy the source from (x, y) on into a row that already holds the fill, for a shift or a shear along x."""
    height, width = size
    if 0 <= y < height and -out_width < x < width:
        left = math.floor(x)
        first, stop = max(-left, 0), min(width - left, out_width)
        copy_block(
            tile + int(y) * width + left + first, stride, 1, row + first, stride, channels, stop - first
        )


@inlined
def _sample_nearest(row: int, tile: int, stride: int, offsets: Any, out_width: int) -> None:
    reds, greens, blues = planes_at(tile, stride)
    for x in range(out_width):
        red, green, blue = reds[offsets[x]], greens[offsets[x]], blues[offsets[x]]
        store(row + x, red)
        store(row + stride + x, green)
        store(row + 2 * stride + x, blue)


@helper
def _pad_plane(padded: int, plane: int, size: Size, fill: np.uint8) -> None:
    """Copy a plane with its edges repeated twice on each side, and put 4x4 pixels of fill below it."""
    height, width = size
    for y in range(height + 4):
        row = bytes_at(padded + y * (width + 4))
        memcpy(padded + y * (width + 4) + 2, plane + min(max(y - 2, 0), height - 1) * width, width)
        row[0] = row[1] = row[2]
        row[width + 2] = row[width + 3] = row[width + 1]
    for y in range(height + 4, height + 8):
        store(padded + y * (width + 4), np.uint32(fill * 0x01010101))


@inlined
def _tap(word: np.int32, index: int) -> np.float32:
    """Return one of four neighbours in a row, which were fetched as one word."""
    return np.float32(np.int32((np.uint32(word) >> 8 * index) & 255))


@helper
def _sample_bilinear(
    row: Any, plane: int, row_step: int, offsets: Any, fractions: Any, words: Any, out_width: int
) -> None:
    for x in range(out_width):
        source = plane + offsets[x]
        words[x], words[out_width + x] = load_int32(source + row_step), load_int32(source + 2 * row_step)
    for x in range(out_width):
        upper, lower = words[x], words[out_width + x]
        above = _tap(upper, 1) + (_tap(upper, 2) - _tap(upper, 1)) * fractions[x]
        below = _tap(lower, 1) + (_tap(lower, 2) - _tap(lower, 1)) * fractions[x]
        row[x] = np.int32(above + (below - above) * fractions[out_width + x])


@helper
def _sample_bicubic(
    row: Any, plane: int, row_step: int, offsets: Any, fractions: Any, words: Any, out_width: int
) -> None:
    for x in range(out_width):
        source = plane + offsets[x]
        for tap in range(4):
            words[tap * out_width + x] = load_int32(source + tap * row_step)
    for x in range(out_width):
        right, down = fractions[x], fractions[out_width + x]
        first, second = _cubic_along(words[x], right), _cubic_along(words[out_width + x], right)
        third = _cubic_along(words[2 * out_width + x], right)
        fourth = _cubic_along(words[3 * out_width + x], right)
        row[x] = clip_to_byte(_cubic(first, second, third, fourth, down))


@inlined
def _cubic_along(word: np.int32, fraction: np.float32) -> np.float32:
    return _cubic(_tap(word, 0), _tap(word, 1), _tap(word, 2), _tap(word, 3), fraction)


@inlined
def _cubic(
    before: np.float32, start: np.float32, end: np.float32, after: np.float32, fraction: np.float32
) -> np.float32:
    """Interpolate by Keys's cubic with a = -1. Written with differences, it keeps a flat area exactly."""
    lead, bend = start - before, (start - before) + (after - end)
    return start + fraction * ((end - before) + fraction * (fraction * bend - bend - lead))
