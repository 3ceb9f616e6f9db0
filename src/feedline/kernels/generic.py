"""Resizing, warping and blurring contiguous NHWC arrays, of any dtype and number of channels."""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.convolve import convolve, fill_gaussian, round_to
from feedline.kernels.edits import BILINEAR, NEAREST, Border, Kind
from feedline.kernels.jit import helper, inlined, kernel, no_alloc
from feedline.kernels.maps import fold_row, is_row_shift, locate_row, tabulate_map
from feedline.kernels.random import random_bits
from feedline.kernels.resize import FRACTION_BITS, choose_filter, count_max_taps, fill_weights, to_fixed_point
from feedline.kernels.simd import address_of, load_float_pixel, memcpy, pointer_like, store

Taps = tuple[Array, Array, Array]
"""The filter along one axis: for each output, its first input, how many inputs it has, and their weights."""


@no_alloc
def gather(out: Array, images: Array, chosen: Array, rows: Array, columns: Array) -> None:
    """Rearrange the chosen flat images, by reading at each sum of an offset in `rows` and one in `columns`."""
    is_run = True
    for x in range(len(columns)):
        is_run &= columns[x] == x
    for sample in range(len(out)):
        if not chosen[sample]:
            for at in range(out.shape[1]):
                out[sample, at] = images[sample, at]
            continue
        for y in range(len(rows)):
            start, row = np.uint64(y * len(columns)), rows[y]
            if is_run:
                memcpy(
                    address_of(out[sample, start:]),
                    address_of(images[sample, row:]),
                    len(columns) * out.itemsize,
                )
            for x in range(0 if is_run else len(columns)):
                out[sample, start + np.uint64(x)] = images[sample, row + columns[x]]


@kernel
def resize(out: Array, images: Array, middle: Array, filter: int, fixed_weights: bool) -> None:
    """Resize images horizontally into `middle`, which has the old height and the new width, and then vertically.

    With `fixed_weights`, the weights are rounded as they are for uint8 pixels.
    """
    (count, height, width, _), (_, out_height, out_width, _) = images.shape, out.shape
    filter = choose_filter(filter, height, width, out_height, out_width)
    x_taps = make_taps(filter, width, out_width, fixed_weights)
    y_taps = make_taps(filter, height, out_height, fixed_weights)
    sums = np.empty(middle[0].size)
    for sample in range(count):
        _resize_width(middle, images[sample], x_taps)
        _resize_height(out[sample].reshape(out_height, -1), middle.reshape(height, -1), y_taps, sums)


@kernel
def warp(out: Array, images: Array, fill: Array, edits: Array) -> None:
    """Warp each image whose edit is a WARP. The others' rows of `out` are not written."""
    count, height, width, _ = out.shape
    by_column, by_row, points = np.empty(3 * width), np.empty(3 * height), np.empty(2 * width)
    for sample in range(count):
        edit = edits[sample]
        if edit["kind"] != Kind.WARP:
            continue
        field = tabulate_map(by_column, by_row, (height, width), edit)
        for y in range(height):
            locate_row(points, by_column, by_row, field, (height, width), y, edit)
            for x in range(width if is_row_shift(edit) else 0):
                points[x] = np.floor(by_column[0] + by_row[y]) + x
            _sample_row(out[sample, y], images[sample], points, edit["filter"], edit["border"], fill)


@kernel
def fill_shifts(out: Array, edits: Array) -> None:
    """Write the fields that `displace` takes, for a warp of each sample that keeps its size."""
    count, _, height, width = out.shape
    by_column, by_row, points = np.empty(3 * width), np.empty(3 * height), np.empty(2 * width)
    for sample in range(count):
        field = tabulate_map(by_column, by_row, (height, width), edits[sample])
        for y in range(height):
            locate_row(points, by_column, by_row, field, (height, width), y, edits[sample])
            for x in range(width):
                out[sample, 0, y, x], out[sample, 1, y, x] = points[x] - x - 0.5, points[width + x] - y - 0.5


@kernel
def displace(out: Array, images: Array, fill: Array, fields: Array, filter: int, border: int) -> None:
    """Move pixels by `fields`, of shape (samples, 2, height, width): how far right and down each one's source lies."""
    count, height, width, _ = out.shape
    points = np.empty(2 * width)
    for sample in range(count):
        for y in range(height):
            for x in range(width):
                points[x] = x + 0.5 + fields[sample, 0, y, x]
                points[width + x] = y + 0.5 + fields[sample, 1, y, x]
            _sample_row(out[sample, y], images[sample], points, filter, border, fill)


@kernel
def blur(out: Array, images: Array, edits: Array, like: Array) -> None:
    """Apply a BLUR edit to each image. The sums have the dtype of `like`."""
    count, height, _, channels = images.shape
    lines, results = images.reshape(count, height, -1), out.reshape(count, height, -1)
    for sample in range(count):
        sigma, (x_radius, y_radius) = edits[sample]["amount"], edits[sample]["radius"]
        x_weights, y_weights = np.empty(x_radius + 1, like.dtype), np.empty(y_radius + 1, like.dtype)
        fill_gaussian(x_weights, sigma)
        fill_gaussian(y_weights, sigma)
        convolve(results[sample], lines[sample], channels, x_weights, y_weights, True)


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
            fill_gaussian(x_weights, sigma[0])
            fill_gaussian(y_weights, sigma[1])
            convolve(out[sample, plane], noise[plane], 1, x_weights, y_weights, True)


@helper
def make_taps(filter: int, in_size: int, out_size: int, fixed_weights: bool) -> Taps:
    starts, lengths = np.empty(out_size, np.int64), np.empty(out_size, np.int64)
    weights = np.empty((out_size, count_max_taps(filter, in_size, out_size)))
    for output in range(out_size):
        row = weights[output]
        if in_size == out_size:  # so that a NaN does not spread
            starts[output], lengths[output], row[0] = output, 1, 1.0
            continue
        starts[output], lengths[output], total = fill_weights(
            row, filter, in_size, in_size / out_size, output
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
                results[a, at], results[b, at] = round_to(first, out.dtype), round_to(second, out.dtype)
                results[c, at], results[d, at] = round_to(third, out.dtype), round_to(fourth, out.dtype)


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
            out[y, at] = round_to(sums[at], out.dtype)


@helper
def _sample_row(row: Array, image: Array, points: Array, filter: int, border: int, fill: Array) -> None:
    """Fill a row with the image at some points, given as all their x and then all their y."""
    height, width, channels = image.shape
    fold_row(points, len(row), (height, width), border, filter)
    if filter == NEAREST:
        _sample_nearest(row.reshape(-1), image.reshape(-1), (height, width), points, fill)
        return
    fades = border == Border.FADING
    # A vector of four float32 holds a pixel, and overruns it by `spill` pixels.
    is_quick = filter == BILINEAR and channels <= 4 and row.itemsize == 4 and row.dtype.type(0.5) != 0
    spill, pixel_step, source, target = 3 // channels, 4 * channels, address_of(image), address_of(row)
    quick_size, quick_count = (height - 1, width - 1 - spill), len(row) - spill if is_quick else 0
    index = -1
    while True:
        index = _interpolate_floats(
            target, source, pixel_step, width, points, index + 1, quick_count, quick_size
        )
        if index >= len(row):
            return
        x, y = points[index], points[len(row) + index]
        cover = _measure_cover(x, width) * _measure_cover(y, height) if fades else 1.0
        if 0 < cover < 1:
            (_, left, right, _), dx = _find_neighbors(x, width)
            (_, top, bottom, _), dy = _find_neighbors(y, height)
            for channel in range(channels):
                inside = _interpolate(image, top, bottom, left, right, channel, dx, dy)
                row[index, channel] = round_to(inside * cover + fill[channel] * (1 - cover), row.dtype)
        elif not (0 <= x < width and 0 <= y < height):
            for channel in range(channels):
                row[index, channel] = fill[channel]
        elif filter == BILINEAR:
            (_, left, right, _), dx = _find_neighbors(x, width)
            (_, top, bottom, _), dy = _find_neighbors(y, height)
            for channel in range(channels):
                row[index, channel] = round_to(
                    _interpolate(image, top, bottom, left, right, channel, dx, dy), row.dtype
                )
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
                row[index, channel] = round_to(total, row.dtype)


@inlined
def _sample_nearest(row: Array, image: Array, size: tuple[int, int], points: Array, fill: Array) -> None:
    """Do as `_sample_row` does, for a flat row and image."""
    count, channels, word = len(points) // 2, len(fill), row.itemsize
    for index in range(count):
        x, y = points[np.uint64(index)], points[np.uint64(count + index)]
        is_inside = (x >= 0) & (x < size[1]) & (y >= 0) & (y < size[0])
        source = (
            address_of(image) + (int(y) * size[1] + int(x)) * channels * word
            if is_inside
            else address_of(fill)
        )
        if channels == 3:  # a constant, so that LLVM unrolls the loop
            for channel in range(3):
                row[np.uint64(3 * index + channel)] = pointer_like(row, source)[channel]
        else:
            for channel in range(channels):
                row[np.uint64(index * channels + channel)] = pointer_like(row, source)[channel]


@inlined
def _interpolate(
    image: Array, top: Any, bottom: Any, left: Any, right: Any, channel: int, dx: float, dy: float
) -> float:
    above = image[top, left, channel] * (1 - dx) + image[top, right, channel] * dx
    below = image[bottom, left, channel] * (1 - dx) + image[bottom, right, channel] * dx
    return float(above * (1 - dy) + below * dy)


@inlined
def _interpolate_floats(
    target: int,
    image: int,
    pixel_step: int,
    width: int,
    points: Array,
    first: int,
    stop: int,
    size: tuple[int, int],
) -> int:
    """Write pixels from `first` up to `stop`, while their points lie within `size`. Returns the first that is left."""
    row_step, half = width * pixel_step, np.uint64(len(points) // 2)
    for index in range(first, stop):
        x, y = points[np.uint64(index)] - 0.5, points[half + np.uint64(index)] - 0.5
        if not ((x >= 0) & (x < size[1]) & (y >= 0) & (y < size[0])):
            return index
        upper = image + int(y) * row_step + int(x) * pixel_step
        right, down = np.float32(x - np.floor(x)), np.float32(y - np.floor(y))
        above, below = load_float_pixel(upper), load_float_pixel(upper + row_step)
        above = above + (load_float_pixel(upper + pixel_step) - above) * right
        below = below + (load_float_pixel(upper + row_step + pixel_step) - below) * right
        store(target + index * pixel_step, above + (below - above) * down)
    return max(first, stop)


@inlined
def _measure_cover(position: float, length: int) -> float:
    """Return how much of a pixel that is centred at this coordinate lies on the image."""
    return max(min(position + 0.5, length + 0.5 - position, 1.0), 0.0)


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
