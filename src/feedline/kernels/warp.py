"""Affine and perspective warps of a tile, sampled where Pillow samples.

Each row takes three loops, so that the two which calculate are vectorised: find every pixel's source,
fetch the bytes there, and interpolate. A pixel from outside is sent to a spot that holds the fill.
"""

from typing import Any

import numpy as np

from feedline.kernels.blocks import copy_block
from feedline.kernels.colour import level
from feedline.kernels.edits import BILINEAR, NEAREST
from feedline.kernels.jit import helper, inlined
from feedline.kernels.simd import load_byte, loader, store

Size = tuple[int, int]

_load_int, _load_float, _load_double = loader(np.int32), loader(np.float32), loader(np.float64)


@helper
def warp(
    out: int, out_size: Size, tile: int, size: Size, stride: int, channels: int, edit: Any, scratch: int
) -> None:
    """`scratch` holds 64 bytes for each pixel of the result's height and width, then the tile with a rim."""
    (height, width), (tall, wide) = size, out_size
    across, down = scratch, scratch + 24 * wide
    offsets = down + 24 * tall
    fractions, words, rimmed = offsets + 4 * wide, offsets + 12 * wide, scratch + 64 * (tall + wide)
    _tabulate(across, wide, edit, 0)
    _tabulate(down, tall, edit, 1)
    projective = edit["matrix"][6] != 0 or edit["matrix"][7] != 0
    if edit["filter"] == NEAREST:
        for channel in range(channels):
            store(tile + channel * stride + height * width, np.uint8(edit["fill"][channel]))
        for y in range(tall):
            _locate(offsets, fractions, across, wide, down + 8 * y, tall, size, projective, 0)
            _pick(out + y * wide, tile, stride, channels, offsets, wide)
        return
    row_step, plane_step = width + 4, (height + 8) * (width + 4)
    for channel in range(channels):
        _add_rim(
            rimmed + channel * plane_step, tile + channel * stride, size, np.uint8(edit["fill"][channel])
        )
    for y in range(tall):
        _locate(offsets, fractions, across, wide, down + 8 * y, tall, size, projective, 4)
        for channel in range(channels):
            plane, row = rimmed + channel * plane_step, out + channel * stride + y * wide
            if edit["filter"] == BILINEAR:
                _bilinear(row, plane, row_step, offsets, fractions, words, wide)
            else:
                _bicubic(row, plane, row_step, offsets, fractions, words, wide)


@helper
def _tabulate(table: int, length: int, edit: Any, axis: int) -> None:
    """What each column (axis 0) or row (axis 1) adds to a source's x, y and divisor: three runs of doubles.

    For the nearest pixel of an affine map, Pillow steps in 16 bits of fixed point, or by repeated sums when
    nothing turns. Ties fall as they do there only if this does the same.
    """
    matrix = edit["matrix"]
    stepped = edit["filter"] == NEAREST and matrix[6] == 0 and matrix[7] == 0
    for part in range(3):
        step, constant = matrix[3 * part + axis], matrix[3 * part + 2] if part < 2 else 1.0
        start = step / 2 + (constant if part == axis or (part, axis) == (2, 0) else 0.0)
        if stepped and part < 2 and (matrix[1] != 0 or matrix[3] != 0):
            corner = constant + matrix[3 * part] / 2 + matrix[3 * part + 1] / 2
            start, step = _fixed_point(corner) if axis else 0.0, _fixed_point(step)
        value = start
        for place in range(length):
            store(table + 8 * (part * length + place), value)
            value = value + step if stepped else start + step * (place + 1)


@inlined
def _fixed_point(value: float) -> float:
    return float(np.floor(value * 65536 + 0.5) / 65536)


@helper
def _locate(
    offsets: int,
    fractions: int,
    across: int,
    wide: int,
    down: int,
    tall: int,
    size: Size,
    projective: bool,
    rim: int,
) -> None:
    """Where in a plane each pixel of a row reads. With a rim, that is the corner of its 4x4 neighbours."""
    height, width = size
    row_x, row_y, row_divisor = (
        _load_double(down),
        _load_double(down + 8 * tall),
        _load_double(down + 16 * tall),
    )
    lead, outside = 0.5 if rim else 0.0, float((height + rim) * (width + rim))
    for place in range(wide):
        x = _load_double(across + 8 * place) + row_x
        y = _load_double(across + 8 * (wide + place)) + row_y
        if projective:
            divisor = _load_double(across + 8 * (2 * wide + place)) + row_divisor
            x, y = x / divisor, y / divisor
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        left, top = np.floor(x + lead), np.floor(y + lead)
        store(offsets + 4 * place, np.int32(top * (width + rim) + left if inside else outside))
        if rim:
            store(fractions + 4 * place, np.float32(x + lead - left if inside else 0.0))
            store(fractions + 4 * (wide + place), np.float32(y + lead - top if inside else 0.0))


@inlined
def _pick(row: int, tile: int, stride: int, channels: int, offsets: int, wide: int) -> None:
    for x in range(wide):
        source = tile + _load_int(offsets + 4 * x)
        store(row + x, load_byte(source))
        if channels == 3:
            store(row + stride + x, load_byte(source + stride))
            store(row + 2 * stride + x, load_byte(source + 2 * stride))


@helper
def _add_rim(rimmed: int, plane: int, size: Size, fill: np.uint8) -> None:
    """Repeat the edges twice on each side, and put 4x4 pixels of fill below."""
    height, width = size
    for y in range(height + 4):
        row, source = rimmed + y * (width + 4), plane + min(max(y - 2, 0), height - 1) * width
        copy_block(source, width, np.int64(1), row + 2, width, np.int64(1), width)
        store(row, np.uint16(load_byte(source) * 0x0101))
        store(row + 2 + width, np.uint16(load_byte(source + width - 1) * 0x0101))
    for y in range(height + 4, height + 8):
        store(rimmed + y * (width + 4), np.uint32(fill * 0x01010101))


@inlined
def _tap(word: np.int32, place: int) -> np.float32:
    """One of four neighbours in a row, which were fetched together."""
    return np.float32(np.int32((word >> 8 * place) & 255))


@helper
def _bilinear(
    row: int, plane: int, row_step: int, offsets: int, fractions: int, words: int, wide: int
) -> None:
    for x in range(wide):
        source = plane + _load_int(offsets + 4 * x)
        store(words + 4 * x, _load_int(source + row_step))
        store(words + 4 * (wide + x), _load_int(source + 2 * row_step))
    for x in range(wide):
        right, down = _load_float(fractions + 4 * x), _load_float(fractions + 4 * (wide + x))
        upper, lower = _load_int(words + 4 * x), _load_int(words + 4 * (wide + x))
        above = _tap(upper, 1) + (_tap(upper, 2) - _tap(upper, 1)) * right
        below = _tap(lower, 1) + (_tap(lower, 2) - _tap(lower, 1)) * right
        store(row + x, np.uint8(np.int32(above + (below - above) * down)))


@helper
def _bicubic(
    row: int, plane: int, row_step: int, offsets: int, fractions: int, words: int, wide: int
) -> None:
    for x in range(wide):
        source = plane + _load_int(offsets + 4 * x)
        for tap in range(4):
            store(words + 4 * (tap * wide + x), _load_int(source + tap * row_step))
    for x in range(wide):
        right, down = _load_float(fractions + 4 * x), _load_float(fractions + 4 * (wide + x))
        first, second = _cubic_at(words + 4 * x, right), _cubic_at(words + 4 * (wide + x), right)
        third, fourth = (
            _cubic_at(words + 4 * (2 * wide + x), right),
            _cubic_at(words + 4 * (3 * wide + x), right),
        )
        store(row + x, level(_cubic(first, second, third, fourth, down)))


@inlined
def _cubic_at(address: int, fraction: np.float32) -> np.float32:
    word = _load_int(address)
    return _cubic(_tap(word, 0), _tap(word, 1), _tap(word, 2), _tap(word, 3), fraction)


@inlined
def _cubic(
    before: np.float32, start: np.float32, end: np.float32, after: np.float32, fraction: np.float32
) -> np.float32:
    """Keys's cubic with a = -1. Written with differences, it keeps a flat area exactly."""
    lead, bend = start - before, (start - before) + (after - end)
    return start + fraction * ((end - before) + fraction * (fraction * bend - bend - lead))
