"""Warps of a tile, sampled as Pillow or OpenCV samples.

Each row takes three loops, so that the two which calculate are vectorised: find every pixel's source,
fetch the bytes there, and interpolate. A pixel from outside the image is sent to a spot that holds the fill.
"""

import math
from typing import Any

import numpy as np

from feedline.kernels.blocks import copy_block
from feedline.kernels.color import clip_to_byte, planes_at
from feedline.kernels.edits import BICUBIC, BILINEAR, NEAREST, Border
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.maps import (
    Size,
    fold_row,
    is_plain_warp,
    is_row_shift,
    locate_row,
    tabulate_axis,
    tabulate_map,
)
from feedline.kernels.simd import (
    bytes_at,
    doubles_at,
    floats_at,
    ints_at,
    load_byte,
    load_int32,
    make_loader,
    memcpy,
    memset,
    store,
)

SCRATCH_PER_LINE = 96
_load_int64 = make_loader(np.int64)


@helper
def warp(
    out: int,
    out_size: Size,
    tile: int,
    size: Size,
    stride: int,
    channels: int,
    edit: Record,
    scratch: int,
    extras: bool | None,
) -> None:
    """Warp a tile into the tile `out`. Without `extras`, it must be a plain warp.

    `scratch` holds `SCRATCH_PER_LINE` bytes for each row and column of the result, and then a padded copy of the tile
    and the result, each with four bytes to a pixel.
    """
    (height, width), (out_height, out_width) = size, out_size
    by_column, by_row = doubles_at(scratch), doubles_at(scratch + 24 * out_width)
    rest, padded = (
        scratch + 24 * (out_width + out_height),
        scratch + SCRATCH_PER_LINE * (out_width + out_height),
    )
    points, offsets = doubles_at(rest), ints_at(rest + 16 * out_width)
    fractions, words = floats_at(rest + 20 * out_width), rest + 28 * out_width
    if extras is None:
        for axis in range(2):
            tabulate_axis(by_row if axis else by_column, out_height if axis else out_width, edit, axis)
    else:
        field = tabulate_map(by_column, by_row, out_size, edit)
    matrix, border = edit["matrix"], 0 if edit["filter"] == NEAREST else 4
    projective = is_plain_warp(edit) and (matrix[6] != 0 or matrix[7] != 0)
    row_step, plane_step = width + 4, (height + 8) * (width + 4)
    is_shift = is_row_shift(edit)
    is_packed = channels == 3 and edit["filter"] != BICUBIC and not is_shift
    fades, rounding = edit["border"] == Border.FADING, np.float32(0 if edit["border"] == Border.HARD else 0.5)
    fetched = padded + 4 * height * width + 4
    if is_packed and border:
        _pack_planes(padded, tile, stride, size, _pack_color(edit["fill"]), fades)
    elif is_packed:
        _pack_run(padded, tile, stride, height * width)
        store(padded + 4 * height * width, _pack_color(edit["fill"]))
    for channel in range(0 if is_packed else channels):
        plane, fill = tile + channel * stride, np.uint8(edit["fill"][channel])
        if border:
            _pad_plane(padded + channel * plane_step, plane, size, fill, fades)
        elif is_shift:
            memset(out + channel * stride, fill, out_height * out_width)
        else:
            store(plane + height * width, fill)
    for y in range(out_height):
        columns, start = by_column, (by_row[y], by_row[out_height + y], by_row[2 * out_height + y])
        row = out + y * out_width
        if is_shift:
            left, top = by_column[0] + start[0], by_column[out_width] + start[1]
            _copy_shifted_row(row, out_width, tile, size, stride, channels, left, top)
            continue
        if extras is not None and not is_plain_warp(edit):
            locate_row(points, by_column, by_row, field, out_size, y, edit)
            fold_row(points, out_width, size, edit["border"], edit["filter"])
            columns, start = points, (0.0, 0.0, 1.0)
        _locate_sources(offsets, fractions, columns, out_width, start, size, projective, border, fades)
        if is_packed and not border:
            for x in range(out_width):
                store(fetched + 4 * (y * out_width + x), load_int32(padded + 4 * offsets[x]))
        elif not border:
            for x in range(out_width):
                store(row + x, load_byte(tile + offsets[x]))
        elif is_packed:
            _sample_packed(row, stride, padded, row_step, offsets, fractions, words, out_width, rounding)
        elif edit["filter"] == BILINEAR:
            _sample_bilinear(
                bytes_at(row), padded, row_step, offsets, fractions, ints_at(words), out_width, rounding
            )
        else:
            for channel in range(channels):
                plane, result = padded + channel * plane_step, bytes_at(row + channel * stride)
                _sample_bicubic(
                    result, plane, row_step, offsets, fractions, ints_at(words), out_width, rounding
                )
    if is_packed and not border:  # only now, since a vector would wait for the stores of words just before it
        _unpack_run(out, stride, fetched, out_height * out_width)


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
    fades: bool,
) -> None:
    """Find where in a plane each pixel of a row reads. With a border, that is the corner of its 4x4 neighbours."""
    height, width = size
    lead, outside = 0.5 if border else 0.0, float((height + border) * (width + border))
    reach = lead if fades else 0.0
    for index in range(count):
        x, y = by_column[index] + start[0], by_column[count + index] + start[1]
        if projective:
            x = x / (by_column[2 * count + index] + start[2])
            y = y / (by_column[2 * count + index] + start[2])
        inside = (x >= -reach) & (x < width + reach) & (y >= -reach) & (y < height + reach)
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


@helper
def _pad_plane(padded: int, plane: int, size: Size, fill: np.uint8, fades: bool) -> None:
    """Copy a plane with two pixels on each side, of fill if it `fades` and else of its edge. 4x4 of fill go below."""
    height, width = size
    for y in range(height + 4):
        row = bytes_at(padded + y * (width + 4))
        memcpy(padded + y * (width + 4) + 2, plane + min(max(y - 2, 0), height - 1) * width, width)
        _pad_row(row, width, fill, fades, 2 <= y < height + 2)
    for y in range(height + 4, height + 8):
        store(padded + y * (width + 4), np.uint32(fill * 0x01010101))


@helper
def _pack_planes(padded: int, tile: int, stride: int, size: Size, fill: np.int32, fades: bool) -> None:
    """Do as `_pad_plane` does, with packed pixels. Two neighbours are then one fetch."""
    height, width = size
    for y in range(height + 4):
        at = padded + 4 * y * (width + 4)
        _pack_run(at + 8, tile + min(max(y - 2, 0), height - 1) * width, stride, width)
        row = ints_at(at)
        _pad_row(row, width, fill, fades, 2 <= y < height + 2)
    for y in range(height + 4, height + 8):
        row = ints_at(padded + 4 * y * (width + 4))
        row[1] = row[2] = fill


@helper
def _pack_run(packed: int, tile: int, stride: int, count: int) -> None:
    """Write each pixel of three planes as one word."""
    words, (reds, greens, blues) = ints_at(packed), planes_at(tile, stride)
    for x in range(count):
        words[x] = reds[x] | greens[x] << 8 | blues[x] << 16


@helper
def _unpack_run(tile: int, stride: int, packed: int, count: int) -> None:
    words, (reds, greens, blues) = ints_at(packed), planes_at(tile, stride)
    for x in range(count):
        word = words[x]
        reds[x], greens[x], blues[x] = word, word >> 8, word >> 16


@inlined
def _pack_color(color: Any) -> np.int32:
    return np.int32(int(color[0]) | int(color[1]) << 8 | int(color[2]) << 16)


@inlined
def _pad_row(row: Any, width: int, fill: Any, fades: bool, is_inside: bool) -> None:
    for x in range(width if fades and not is_inside else 0):
        row[x + 2] = fill
    row[0] = row[1] = fill if fades else row[2]
    row[width + 2] = row[width + 3] = fill if fades else row[width + 1]


@inlined
def _tap(word: np.int32, index: int) -> np.float32:
    """Return one of the four bytes that were fetched as a word: neighbours in a row, or a pixel's channels."""
    return np.float32(np.int32((np.uint32(word) >> 8 * index) & 255))


@inlined
def _blend_four(corners: tuple[np.float32, ...], right: np.float32, down: np.float32) -> np.float32:
    above = corners[0] + (corners[1] - corners[0]) * right
    below = corners[2] + (corners[3] - corners[2]) * right
    return above + (below - above) * down


@helper
def _sample_bilinear(
    row: Any,
    plane: int,
    row_step: int,
    offsets: Any,
    fractions: Any,
    words: Any,
    out_width: int,
    rounding: np.float32,
) -> None:
    for x in range(out_width):
        source = plane + offsets[x]
        words[x], words[out_width + x] = load_int32(source + row_step), load_int32(source + 2 * row_step)
    for x in range(out_width):
        upper, lower = words[x], words[out_width + x]
        corners = _tap(upper, 1), _tap(upper, 2), _tap(lower, 1), _tap(lower, 2)
        row[x] = np.int32(_blend_four(corners, fractions[x], fractions[out_width + x]) + rounding)


@helper
def _sample_packed(
    row: int,
    stride: int,
    padded: int,
    row_step: int,
    offsets: Any,
    fractions: Any,
    words: int,
    out_width: int,
    rounding: np.float32,
) -> None:
    """Interpolate a row of three planes bilinearly, from what `_pack_planes` wrote."""
    uppers, lowers = words, words + 8 * out_width
    for x in range(out_width):
        source = padded + 4 * (offsets[x] + row_step + 1)
        store(uppers + 8 * x, _load_int64(source))
        store(lowers + 8 * x, _load_int64(source + 4 * row_step))
    upper, lower, (reds, greens, blues) = ints_at(uppers), ints_at(lowers), planes_at(row, stride)
    for x in range(out_width):
        pixels = upper[2 * x], upper[2 * x + 1], lower[2 * x], lower[2 * x + 1]
        right, down = fractions[x], fractions[out_width + x]
        reds[x] = np.int32(_blend_four(_take_channel(pixels, 0), right, down) + rounding)
        greens[x] = np.int32(_blend_four(_take_channel(pixels, 1), right, down) + rounding)
        blues[x] = np.int32(_blend_four(_take_channel(pixels, 2), right, down) + rounding)


@inlined
def _take_channel(pixels: tuple[np.int32, ...], channel: int) -> tuple[np.float32, ...]:
    return (
        _tap(pixels[0], channel),
        _tap(pixels[1], channel),
        _tap(pixels[2], channel),
        _tap(pixels[3], channel),
    )


@helper
def _sample_bicubic(
    row: Any,
    plane: int,
    row_step: int,
    offsets: Any,
    fractions: Any,
    words: Any,
    out_width: int,
    rounding: np.float32,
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
        row[x] = clip_to_byte(_cubic(first, second, third, fourth, down) + rounding)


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
