"""Moving and blurring contiguous NHWC arrays, of any dtype and number of channels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from feedline.core.spec import Array
from feedline.kernels.edits import BILINEAR, NEAREST, Kind
from feedline.kernels.jit import helper, inlined, kernel, no_alloc
from feedline.kernels.random import bits
from feedline.kernels.resize import FRACTION_BITS, fixed_point, most_taps, weigh
from feedline.kernels.warp import is_slide, tabulate

Taps = tuple[Array, Array, Array]
"""For each output its first input, how many it has, and their weights."""


def rounded(value: float, dtype: np.dtype[Any]) -> Any:
    """For integers, the nearest that the dtype holds. It exists only inside kernels."""
    raise NotImplementedError


@overload(rounded, strict=False)  # type: ignore[untyped-decorator]
def _by_dtype(value: Any, dtype: Any) -> Callable[..., Any]:
    if isinstance(dtype.dtype, types.Float):
        return lambda value, dtype: value
    least, most = float(dtype.dtype.minval), float(dtype.dtype.maxval)
    return lambda value, dtype: min(max(np.floor(value + 0.5), least), most)


@no_alloc
def gather(out: Array, images: Array, chosen: Array, rows: Array, columns: Array) -> None:
    """Images and results are flat. A chosen one is read at each sum of a row's offset and a column's."""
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
def resize(out: Array, images: Array, middle: Array, radius: int, coarse: bool) -> None:
    """`middle` is an image of the old height and the new width. `coarse` weights are those of uint8."""
    (count, height, width, _), (_, tall, wide, _) = images.shape, out.shape
    across, down = _taps(radius, width, wide, coarse), _taps(radius, height, tall, coarse)
    sums = np.empty(middle[0].size)
    for sample in range(count):
        _across(middle, images[sample], across)
        _down(out[sample].reshape(tall, -1), middle.reshape(height, -1), down, sums)


@helper
def _taps(radius: int, old: int, new: int, coarse: bool) -> Taps:
    starts, lengths = np.empty(new, np.int64), np.empty(new, np.int64)
    weights = np.empty((new, most_taps(radius, old, new)))
    for output in range(new):
        row = weights[output]
        if old == new:  # so that a NaN does not spread
            starts[output], lengths[output], row[0] = output, 1, 1.0
            continue
        starts[output], lengths[output], total = weigh(row, radius, old, old / new, output)
        for tap in range(lengths[output]):
            row[tap] = fixed_point(row[tap] / total) / (1 << FRACTION_BITS) if coarse else row[tap] / total
    return starts, lengths, weights


@helper
def _across(out: Array, image: Array, taps: Taps) -> None:
    """Four rows share each weight, and their sums do not wait for each other."""
    (height, wide, channels), (starts, lengths, weights) = out.shape, taps
    lines, results = image.reshape(height, -1), out.reshape(height, -1)
    for y in range(0, height, 4):
        a, b = np.uint64(y), np.uint64(min(y + 1, height - 1))
        c, d = np.uint64(min(y + 2, height - 1)), np.uint64(min(y + 3, height - 1))
        for x in range(wide):
            for channel in range(channels):
                first = second = third = fourth = 0.0
                for tap in range(lengths[x]):
                    at, weight = np.uint64((starts[x] + tap) * channels + channel), weights[x, tap]
                    first, second = first + lines[a, at] * weight, second + lines[b, at] * weight
                    third, fourth = third + lines[c, at] * weight, fourth + lines[d, at] * weight
                at = np.uint64(x * channels + channel)
                results[a, at], results[b, at] = rounded(first, out.dtype), rounded(second, out.dtype)
                results[c, at], results[d, at] = rounded(third, out.dtype), rounded(fourth, out.dtype)


@helper
def _down(out: Array, lines: Array, taps: Taps, sums: Array) -> None:
    starts, lengths, weights = taps
    for y in range(len(out)):
        sums[:] = 0
        for tap in range(lengths[y]):
            line, weight = lines[starts[y] + tap], weights[y, tap]
            for at in range(len(sums)):
                sums[at] += line[at] * weight
        for at in range(len(sums)):
            out[y, at] = rounded(sums[at], out.dtype)


@kernel
def warp(out: Array, images: Array, fill: Array, edits: Array) -> None:
    """Each image whose edit is a warp. The others' results are not written."""
    count, tall, wide, _ = out.shape
    across, down, xs, ys = np.empty((3, wide)), np.empty((3, tall)), np.empty(wide), np.empty(wide)
    for sample in range(count):
        edit = edits[sample]
        if edit["kind"] != Kind.WARP:
            continue
        tabulate(across.reshape(-1), wide, edit, 0)
        tabulate(down.reshape(-1), tall, edit, 1)
        for y in range(tall):
            right, below, further = down[0, y], down[1, y], down[2, y]
            for x in range(wide):
                divisor = across[2, x] + further
                xs[x], ys[x] = (across[0, x] + right) / divisor, (across[1, x] + below) / divisor
            for x in range(wide if is_slide(edit) else 0):
                xs[x] = np.floor(across[0, 0] + right) + x
            _sample(out[sample, y], images[sample], xs, ys, edit["filter"], fill)


@kernel
def displace(out: Array, images: Array, fill: Array, fields: Array, filter: int) -> None:
    """`fields` says how far right and how far down each pixel's source lies: (samples, 2, height, width)."""
    count, height, width, _ = out.shape
    xs, ys = np.empty(width), np.empty(width)
    for sample in range(count):
        for y in range(height):
            for x in range(width):
                xs[x], ys[x] = x + 0.5 + fields[sample, 0, y, x], y + 0.5 + fields[sample, 1, y, x]
            _sample(out[sample, y], images[sample], xs, ys, filter, fill)


@helper
def _sample(row: Array, image: Array, xs: Array, ys: Array, filter: int, fill: Array) -> None:
    height, width, channels = image.shape
    for place in range(len(row)):
        x, y = xs[place], ys[place]
        if not (0 <= x < width and 0 <= y < height):
            for channel in range(channels):
                row[place, channel] = fill[channel]
        elif filter == NEAREST:
            for channel in range(channels):
                row[place, channel] = image[np.uint64(int(y)), np.uint64(int(x)), channel]
        elif filter == BILINEAR:
            (_, left, right, _), across = _neighbours(x, width)
            (_, top, bottom, _), down = _neighbours(y, height)
            for channel in range(channels):
                above = image[top, left, channel] * (1 - across) + image[top, right, channel] * across
                below = image[bottom, left, channel] * (1 - across) + image[bottom, right, channel] * across
                row[place, channel] = rounded(above * (1 - down) + below * down, row.dtype)
        else:
            (columns, across), (rows, down) = _neighbours(x, width), _neighbours(y, height)
            wide, tall = _cubic(across), _cubic(down)
            for channel in range(channels):
                total = 0.0
                for step in range(4):
                    line = 0.0
                    for tap in range(4):
                        line += image[rows[step], columns[tap], channel] * wide[tap]
                    total += line * tall[step]
                row[place, channel] = rounded(total, row.dtype)


@inlined
def _neighbours(place: float, length: int) -> tuple[tuple[np.uint64, ...], float]:
    """The four pixels around a place inside the image, and how far it is past the second."""
    after, last = int(place + 0.5), length - 1
    before = np.uint64(max(after - 2, 0)), np.uint64(max(after - 1, 0))
    beyond = np.uint64(min(after, last)), np.uint64(min(after + 1, last))
    return before + beyond, place + 0.5 - after


@inlined
def _cubic(past: float) -> tuple[float, ...]:
    """Keys's weights with a = -1."""
    short = 1 - past
    bend = past * short
    return -bend * short, short + bend * short, past + bend * past, -bend * past


@kernel
def blur(out: Array, images: Array, sigmas: Array, across: Array, down: Array) -> None:
    """`across` and `down` are room for the weights from the middle outwards, in the dtype of the sums."""
    count, height, _, channels = images.shape
    lines, results = images.reshape(count, height, -1), out.reshape(count, height, -1)
    for sample in range(count):
        _gaussian(across, sigmas[sample])
        _gaussian(down, sigmas[sample])
        _convolve(results[sample], lines[sample], channels, across, down)


@kernel
def smooth_noise(out: Array, seeds: Array, sigma: tuple[float, float], radii: tuple[int, int]) -> None:
    """Two planes for each seed: uniform from -1 to 1, and blurred. `radii` has one for each plane."""
    noise = np.empty(out.shape[1:], np.float32)
    first, second = noise[0].reshape(-1), noise[1].reshape(-1)
    for sample in range(len(out)):
        for at in range(len(first)):
            drawn = bits(seeds[sample], at)
            first[at], second[at] = np.int32(drawn) * 2.0**-31, np.int32(drawn >> np.uint64(32)) * 2.0**-31
        for plane in range(2):
            across, down = np.empty(radii[plane] + 1, np.float32), np.empty(radii[plane] + 1, np.float32)
            _gaussian(across, sigma[0])
            _gaussian(down, sigma[1])
            _convolve(out[sample, plane], noise[plane], 1, across, down)


@helper
def _gaussian(weights: Array, sigma: float) -> None:
    total = 1.0
    for tap in range(1, len(weights)):
        total += 2 * math.exp(-0.5 * (tap / sigma) ** 2)
    weights[0] = 1 / total
    for tap in range(1, len(weights)):
        weights[tap] = math.exp(-0.5 * (tap / sigma) ** 2) / total


@inlined
def _reflected(place: int, length: int) -> int:
    period = max(2 * length - 2, 1)
    place = abs(place) if abs(place) < period else place % period
    return min(place, period - place)


@helper
def _convolve(out: Array, lines: Array, channels: int, across: Array, down: Array) -> None:
    """Each line is blurred down into the middle of `padded`, and from there across into `sums`."""
    (height, length), margin = lines.shape, (len(across) - 1) * channels
    padded, sums = np.empty(length + 2 * margin, across.dtype), np.empty(length, across.dtype)
    middle, width = padded[margin : margin + length], length // channels
    for y in range(height):
        _scale(middle, lines[y], down[0])
        for tap in range(1, len(down)):
            _add(middle, lines[_reflected(y - tap, height)], lines[_reflected(y + tap, height)], down[tap])
        for tap in range(1, len(across)):
            for x in (-tap, width - 1 + tap):
                for channel in range(channels):
                    source = _reflected(x, width) * channels + channel
                    padded[margin + x * channels + channel] = middle[source]
        _scale(sums, middle, across[0])
        for tap in range(1, len(across)):
            _add(sums, padded[margin - tap * channels :], padded[margin + tap * channels :], across[tap])
        for at in range(length):
            out[y, at] = rounded(sums[at], out.dtype)


@inlined
def _scale(sums: Array, line: Array, weight: float) -> None:
    for at in range(len(sums)):
        sums[at] = line[at] * weight


@inlined
def _add(sums: Array, one: Array, other: Array, weight: float) -> None:
    for at in range(len(sums)):
        sums[at] += one[at] * weight + other[at] * weight
