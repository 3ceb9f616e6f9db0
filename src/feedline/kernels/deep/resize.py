"""Pillow's resize: across, then down, with sums in float64 and the image's own dtype in between."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.deep.rounding import rounded
from feedline.kernels.geometry.taps import FRACTION_BITS, fixed_point, most_taps, weigh
from feedline.kernels.jit import helper, kernel

Taps = tuple[Array, Array, Array]
"""For each output its first input, how many it has, and their weights."""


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
