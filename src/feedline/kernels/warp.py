"""Affine and perspective warps of a tile, sampled where Pillow samples.

Each row takes three loops, so that the two which calculate are vectorised: find every pixel's source,
fetch the bytes there, and interpolate. A pixel from outside is sent to a spot that holds the fill.
"""

import math
from typing import Any

import numpy as np

from feedline.kernels.blocks import copy_block
from feedline.kernels.color import level, planes_at
from feedline.kernels.edits import BILINEAR, NEAREST
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.simd import (
    bytes_at,
    copy_run,
    doubles_at,
    floats_at,
    ints_at,
    load_int32,
    set_bytes,
    store,
)

Size = tuple[int, int]


@helper
def warp(
    out: int, out_size: Size, tile: int, size: Size, stride: int, channels: int, edit: Record, scratch: int
) -> None:
    """`scratch` holds 64 bytes for each pixel of the result's height and width, then the tile with a rim."""
    (height, width), (tall, wide) = size, out_size
    across, down = doubles_at(scratch), doubles_at(scratch + 24 * wide)
    rest, rimmed = scratch + 24 * (wide + tall), scratch + 64 * (wide + tall)
    offsets, fractions, words = ints_at(rest), floats_at(rest + 4 * wide), ints_at(rest + 12 * wide)
    for axis in range(2):
        tabulate(down if axis else across, tall if axis else wide, edit, axis)
    matrix, rim = edit["matrix"], 0 if edit["filter"] == NEAREST else 4
    projective = matrix[6] != 0 or matrix[7] != 0
    row_step, plane_step = width + 4, (height + 8) * (width + 4)
    slides = is_slide(edit)
    for channel in range(channels):
        plane, fill = tile + channel * stride, np.uint8(edit["fill"][channel])
        if rim:
            _add_rim(rimmed + channel * plane_step, plane, size, fill)
        elif slides:
            set_bytes(out + channel * stride, fill, tall * wide)
        else:
            store(plane + height * width, fill)
    for y in range(tall):
        start = down[y], down[tall + y], down[2 * tall + y]
        if slides:
            _slide(
                out + y * wide,
                wide,
                tile,
                size,
                stride,
                channels,
                across[0] + start[0],
                across[wide] + start[1],
            )
            continue
        _locate(offsets, fractions, across, wide, start, size, projective, rim)
        if not rim:
            _nearest(out + y * wide, tile, stride if channels == 3 else 0, offsets, wide)
        for channel in range(channels if rim else 0):
            plane, row = rimmed + channel * plane_step, bytes_at(out + channel * stride + y * wide)
            if edit["filter"] == BILINEAR:
                _bilinear(row, plane, row_step, offsets, fractions, words, wide)
            else:
                _bicubic(row, plane, row_step, offsets, fractions, words, wide)


@inlined
def is_slide(edit: Record) -> bool:
    """Whether each row of the result is a run of the source."""
    matrix = edit["matrix"]
    return bool(edit["filter"] == NEAREST and matrix[0] == 1 and matrix[3] == matrix[6] == matrix[7] == 0)


@helper
def tabulate(table: Any, length: int, edit: Record, axis: int) -> None:
    """What each column (axis 0) or row (axis 1) adds to a source's x, y and divisor, in three runs.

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
            start, step = _fixed_point(corner) if axis else 0.0, _fixed_point(step)
        value = start
        for place in range(length):
            table[part * length + place] = value
            value = value + step if stepped else start + step * (place + 1)


@inlined
def _fixed_point(value: float) -> Any:
    return np.floor(value * 65536 + 0.5) / 65536


@helper
def _locate(
    offsets: Any, fractions: Any, across: Any, wide: int, start: Any, size: Size, projective: bool, rim: int
) -> None:
    """Where in a plane each pixel of a row reads. With a rim, that is the corner of its 4x4 neighbours."""
    height, width = size
    lead, outside = 0.5 if rim else 0.0, float((height + rim) * (width + rim))
    for place in range(wide):
        x, y = across[place] + start[0], across[wide + place] + start[1]
        if projective:
            x, y = x / (across[2 * wide + place] + start[2]), y / (across[2 * wide + place] + start[2])
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        left, top = np.floor(x + lead), np.floor(y + lead)
        offsets[place] = np.int32(top * (width + rim) + left if inside else outside)
        if rim:
            fractions[place] = x + lead - left if inside else 0.0
            fractions[wide + place] = y + lead - top if inside else 0.0


@inlined
def _slide(
    row: int, wide: int, tile: int, size: Size, stride: int, channels: int, x: float, y: float
) -> None:
    """A row that is a run of the source from (x, y) on, as in a shift or a shear along x. It holds the fill."""
    height, width = size
    if 0 <= y < height and -wide < x < width:
        left = math.floor(x)
        first, beyond = max(-left, 0), min(width - left, wide)
        copy_block(
            tile + int(y) * width + left + first, stride, 1, row + first, stride, channels, beyond - first
        )


@inlined
def _nearest(row: int, tile: int, stride: int, offsets: Any, wide: int) -> None:
    reds, greens, blues = planes_at(tile, stride)
    for x in range(wide):
        red, green, blue = reds[offsets[x]], greens[offsets[x]], blues[offsets[x]]
        store(row + x, red)
        store(row + stride + x, green)
        store(row + 2 * stride + x, blue)


@helper
def _add_rim(rimmed: int, plane: int, size: Size, fill: np.uint8) -> None:
    """Repeat the edges twice on each side, and put 4x4 pixels of fill below."""
    height, width = size
    for y in range(height + 4):
        row = bytes_at(rimmed + y * (width + 4))
        copy_run(rimmed + y * (width + 4) + 2, plane + min(max(y - 2, 0), height - 1) * width, width)
        row[0] = row[1] = row[2]
        row[width + 2] = row[width + 3] = row[width + 1]
    for y in range(height + 4, height + 8):
        store(rimmed + y * (width + 4), np.uint32(fill * 0x01010101))


@inlined
def _tap(word: np.int32, place: int) -> np.float32:
    """One of four neighbours in a row, which were fetched as one word."""
    return np.float32(np.int32((np.uint32(word) >> 8 * place) & 255))


@helper
def _bilinear(
    row: Any, plane: int, row_step: int, offsets: Any, fractions: Any, words: Any, wide: int
) -> None:
    for x in range(wide):
        source = plane + offsets[x]
        words[x], words[wide + x] = load_int32(source + row_step), load_int32(source + 2 * row_step)
    for x in range(wide):
        upper, lower = words[x], words[wide + x]
        above = _tap(upper, 1) + (_tap(upper, 2) - _tap(upper, 1)) * fractions[x]
        below = _tap(lower, 1) + (_tap(lower, 2) - _tap(lower, 1)) * fractions[x]
        row[x] = np.int32(above + (below - above) * fractions[wide + x])


@helper
def _bicubic(
    row: Any, plane: int, row_step: int, offsets: Any, fractions: Any, words: Any, wide: int
) -> None:
    for x in range(wide):
        source = plane + offsets[x]
        for tap in range(4):
            words[tap * wide + x] = load_int32(source + tap * row_step)
    for x in range(wide):
        right, down = fractions[x], fractions[wide + x]
        first, second = _cubic_along(words[x], right), _cubic_along(words[wide + x], right)
        third, fourth = _cubic_along(words[2 * wide + x], right), _cubic_along(words[3 * wide + x], right)
        row[x] = level(_cubic(first, second, third, fourth, down))


@inlined
def _cubic_along(word: np.int32, fraction: np.float32) -> np.float32:
    return _cubic(_tap(word, 0), _tap(word, 1), _tap(word, 2), _tap(word, 3), fraction)


@inlined
def _cubic(
    before: np.float32, start: np.float32, end: np.float32, after: np.float32, fraction: np.float32
) -> np.float32:
    """Keys's cubic with a = -1. Written with differences, it keeps a flat area exactly."""
    lead, bend = start - before, (start - before) + (after - end)
    return start + fraction * ((end - before) + fraction * (fraction * bend - bend - lead))
