"""Resizing, warping and blurring contiguous NHWC arrays, of any dtype and number of channels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from feedline.core.spec import Array
from feedline.kernels.edits import BILINEAR, NEAREST, Kind
from feedline.kernels.jit import helper, inlined, kernel, no_alloc
from feedline.kernels.random import random_bits
from feedline.kernels.resize import FRACTION_BITS, count_max_taps, fill_weights, to_fixed_point
from feedline.kernels.warp import is_row_shift, tabulate_axis

Taps = tuple[Array, Array, Array]
"""The filter along one axis: for each output, its first input, how many inputs it has, and their weights."""


@no_alloc
def gather(out: Array, images: Array, chosen: Array, rows: Array, columns: Array) -> None:
    """Rearrange the chosen flat images, by reading at each sum of an offset in `rows` and one in `columns`."""
    for sample in range(len(out)):
        if not chosen[sample]:
            for at in range(out.shape[1]):
                out[sample, at] = images[sample, at]
            continue
        for y in range(len(rows)):
            start, row = np.uint64(y * len(columns)), rows[y]
            for x in range(len(columns)):
                out[sample, start + np.uint64(x)] = images[sample, row + columns[x]]


@kernel
def resize(out: Array, images: Array, middle: Array, radius: int, fixed_weights: bool) -> None:
    """Resize images horizontally into `middle`, which has the old height and the new width, and then vertically.

    With `fixed_weights`, the weights are rounded as they are for uint8 pixels.
    """
    (count, height, width, _), (_, out_height, out_width, _) = images.shape, out.shape
    x_taps = _make_taps(radius, width, out_width, fixed_weights)
    y_taps = _make_taps(radius, height, out_height, fixed_weights)
    sums = np.empty(middle[0].size)
    for sample in range(count):
        _resize_width(middle, images[sample], x_taps)
        _resize_height(out[sample].reshape(out_height, -1), middle.reshape(height, -1), y_taps, sums)


@kernel
def warp(out: Array, images: Array, fill: Array, edits: Array) -> None:
    """Warp each image whose edit is a WARP. The others' rows of `out` are not written."""
    count, out_height, out_width, _ = out.shape
    by_column = np.empty((3, out_width))
    by_row = np.empty((3, out_height))
    xs = np.empty(out_width)
    ys = np.empty(out_width)
    for sample in range(count):
        edit = edits[sample]
        if edit["kind"] != Kind.WARP:
            continue
        tabulate_axis(by_column.reshape(-1), out_width, edit, 0)
        tabulate_axis(by_row.reshape(-1), out_height, edit, 1)
        for y in range(out_height):
            row_x, row_y, row_divisor = by_row[0, y], by_row[1, y], by_row[2, y]
            for x in range(out_width):
                divisor = by_column[2, x] + row_divisor
                xs[x], ys[x] = (by_column[0, x] + row_x) / divisor, (by_column[1, x] + row_y) / divisor
            for x in range(out_width if is_row_shift(edit) else 0):
                xs[x] = np.floor(by_column[0, 0] + row_x) + x
            _sample_row(out[sample, y], images[sample], xs, ys, edit["filter"], fill)


@kernel
def displace(out: Array, images: Array, fill: Array, fields: Array, filter: int) -> None:
    """Move pixels by `fields`, of shape (samples, 2, height, width): how far right and down each one's source lies."""
    count, height, width, _ = out.shape
    xs, ys = np.empty(width), np.empty(width)
    for sample in range(count):
        for y in range(height):
            for x in range(width):
                xs[x], ys[x] = x + 0.5 + fields[sample, 0, y, x], y + 0.5 + fields[sample, 1, y, x]
            _sample_row(out[sample, y], images[sample], xs, ys, filter, fill)


@kernel
def blur(out: Array, images: Array, sigmas: Array, x_weights: Array, y_weights: Array) -> None:
    """Apply a Gaussian blur. The last two arguments are scratch for `radius + 1` weights, in the dtype of the sums."""
    count, height, _, channels = images.shape
    lines, results = images.reshape(count, height, -1), out.reshape(count, height, -1)
    for sample in range(count):
        _fill_gaussian(x_weights, sigmas[sample])
        _fill_gaussian(y_weights, sigmas[sample])
        _convolve(results[sample], lines[sample], channels, x_weights, y_weights)


@kernel
def fill_smooth_noise(out: Array, seeds: Array, sigma: tuple[float, float], radii: tuple[int, int]) -> None:
    """Write two planes for each seed: uniform noise from -1 to 1, blurred. `radii` has one for each plane."""
    noise = np.empty(out.shape[1:], np.float32)
    first, second = noise[0].reshape(-1), noise[1].reshape(-1)
    for sample in range(len(out)):
        for at in range(len(first)):
            word = random_bits(seeds[sample], at)
            first[at], second[at] = np.int32(word) * 2.0**-31, np.int32(word >> np.uint64(32)) * 2.0**-31
        for plane in range(2):
            x_weights = np.empty(radii[plane] + 1, np.float32)
            y_weights = np.empty(radii[plane] + 1, np.float32)
            _fill_gaussian(x_weights, sigma[0])
            _fill_gaussian(y_weights, sigma[1])
            _convolve(out[sample, plane], noise[plane], 1, x_weights, y_weights)


def _round_to(value: float, dtype: np.dtype[Any]) -> Any:
    """Round and clip a value to an integer dtype, or leave it for a float dtype. Only kernels can call this."""
    raise NotImplementedError


@overload(_round_to, strict=False)  # type: ignore[untyped-decorator]
def _overload_round_to(value: Any, dtype: Any) -> Callable[..., Any]:
    if isinstance(dtype.dtype, types.Float):
        return lambda value, dtype: value
    low, high = float(dtype.dtype.minval), float(dtype.dtype.maxval)
    return lambda value, dtype: min(max(np.floor(value + 0.5), low), high)


@helper
def _make_taps(radius: int, in_size: int, out_size: int, fixed_weights: bool) -> Taps:
    starts, lengths = np.empty(out_size, np.int64), np.empty(out_size, np.int64)
    weights = np.empty((out_size, count_max_taps(radius, in_size, out_size)))
    for output in range(out_size):
        row = weights[output]
        if in_size == out_size:  # so that a NaN does not spread
            starts[output], lengths[output], row[0] = output, 1, 1.0
            continue
        starts[output], lengths[output], total = fill_weights(
            row, radius, in_size, in_size / out_size, output
        )
        for tap in range(lengths[output]):
            row[tap] = (
                to_fixed_point(row[tap] / total) / (1 << FRACTION_BITS) if fixed_weights else row[tap] / total
            )
    return starts, lengths, weights


@helper
def _resize_width(out: Array, image: Array, taps: Taps) -> None:
    """Resize four rows at a time: they share each weight, and their sums do not wait for each other."""
    (height, out_width, channels), (starts, lengths, weights) = out.shape, taps
    lines, results = image.reshape(height, -1), out.reshape(height, -1)
    for y in range(0, height, 4):
        a, b = np.uint64(y), np.uint64(min(y + 1, height - 1))
        c, d = np.uint64(min(y + 2, height - 1)), np.uint64(min(y + 3, height - 1))
        for x in range(out_width):
            for channel in range(channels):
                first = second = third = fourth = 0.0
                for tap in range(lengths[x]):
                    at, weight = np.uint64((starts[x] + tap) * channels + channel), weights[x, tap]
                    first, second = first + lines[a, at] * weight, second + lines[b, at] * weight
                    third, fourth = third + lines[c, at] * weight, fourth + lines[d, at] * weight
                at = np.uint64(x * channels + channel)
                results[a, at], results[b, at] = _round_to(first, out.dtype), _round_to(second, out.dtype)
                results[c, at], results[d, at] = _round_to(third, out.dtype), _round_to(fourth, out.dtype)


@helper
def _resize_height(out: Array, lines: Array, taps: Taps, sums: Array) -> None:
    starts, lengths, weights = taps
    for y in range(len(out)):
        sums[:] = 0
        for tap in range(lengths[y]):
            line, weight = lines[starts[y] + tap], weights[y, tap]
            for at in range(len(sums)):
                sums[at] += line[at] * weight
        for at in range(len(sums)):
            out[y, at] = _round_to(sums[at], out.dtype)


@helper
def _sample_row(row: Array, image: Array, xs: Array, ys: Array, filter: int, fill: Array) -> None:
    """Fill a row with the image at the points (`xs`, `ys`), and with `fill` where they lie outside."""
    height, width, channels = image.shape
    for index in range(len(row)):
        x, y = xs[index], ys[index]
        if not (0 <= x < width and 0 <= y < height):
            for channel in range(channels):
                row[index, channel] = fill[channel]
        elif filter == NEAREST:
            for channel in range(channels):
                row[index, channel] = image[np.uint64(int(y)), np.uint64(int(x)), channel]
        elif filter == BILINEAR:
            (_, left, right, _), dx = _find_neighbors(x, width)
            (_, top, bottom, _), dy = _find_neighbors(y, height)
            for channel in range(channels):
                above = image[top, left, channel] * (1 - dx) + image[top, right, channel] * dx
                below = image[bottom, left, channel] * (1 - dx) + image[bottom, right, channel] * dx
                row[index, channel] = _round_to(above * (1 - dy) + below * dy, row.dtype)
        else:
            (columns, dx), (rows, dy) = _find_neighbors(x, width), _find_neighbors(y, height)
            x_weights, y_weights = _cubic_weights(dx), _cubic_weights(dy)
            for channel in range(channels):
                total = 0.0
                for step in range(4):
                    line = 0.0
                    for tap in range(4):
                        line += image[rows[step], columns[tap], channel] * x_weights[tap]
                    total += line * y_weights[step]
                row[index, channel] = _round_to(total, row.dtype)


@inlined
def _find_neighbors(position: float, length: int) -> tuple[tuple[np.uint64, ...], float]:
    """Return the four pixels around a coordinate inside the image, and how far it is past the second."""
    after, last = int(position + 0.5), length - 1
    before = np.uint64(max(after - 2, 0)), np.uint64(max(after - 1, 0))
    beyond = np.uint64(min(after, last)), np.uint64(min(after + 1, last))
    return before + beyond, position + 0.5 - after


@inlined
def _cubic_weights(fraction: float) -> tuple[float, ...]:
    """Return the four weights of Keys's cubic with a = -1."""
    rest = 1 - fraction
    bend = fraction * rest
    return -bend * rest, rest + bend * rest, fraction + bend * fraction, -bend * fraction


@helper
def _fill_gaussian(weights: Array, sigma: float) -> None:
    """Write normalised weights, from the middle outwards."""
    total = 1.0
    for tap in range(1, len(weights)):
        total += 2 * math.exp(-0.5 * (tap / sigma) ** 2)
    weights[0] = 1 / total
    for tap in range(1, len(weights)):
        weights[tap] = math.exp(-0.5 * (tap / sigma) ** 2) / total


@inlined
def _reflect(index: int, length: int) -> int:
    period = max(2 * length - 2, 1)
    index = abs(index) if abs(index) < period else index % period
    return min(index, period - index)


@helper
def _convolve(out: Array, lines: Array, channels: int, x_weights: Array, y_weights: Array) -> None:
    """Blur each line vertically into the middle of `padded`, and from there horizontally into `sums`."""
    (height, length), margin = lines.shape, (len(x_weights) - 1) * channels
    padded, sums = np.empty(length + 2 * margin, x_weights.dtype), np.empty(length, x_weights.dtype)
    middle, width = padded[margin : margin + length], length // channels
    for y in range(height):
        _scale(middle, lines[y], y_weights[0])
        for tap in range(1, len(y_weights)):
            _add_pair(
                middle, lines[_reflect(y - tap, height)], lines[_reflect(y + tap, height)], y_weights[tap]
            )
        for tap in range(1, len(x_weights)):
            for x in (-tap, width - 1 + tap):
                for channel in range(channels):
                    source = _reflect(x, width) * channels + channel
                    padded[margin + x * channels + channel] = middle[source]
        _scale(sums, middle, x_weights[0])
        for tap in range(1, len(x_weights)):
            _add_pair(
                sums, padded[margin - tap * channels :], padded[margin + tap * channels :], x_weights[tap]
            )
        for at in range(length):
            out[y, at] = _round_to(sums[at], out.dtype)


@inlined
def _scale(sums: Array, line: Array, weight: float) -> None:
    for at in range(len(sums)):
        sums[at] = line[at] * weight


@inlined
def _add_pair(sums: Array, first: Array, second: Array, weight: float) -> None:
    for at in range(len(sums)):
        sums[at] += first[at] * weight + second[at] * weight
