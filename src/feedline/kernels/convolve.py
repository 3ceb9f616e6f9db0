"""Convolving one image of any dtype. It is an array of lines, in which each pixel's channels lie side by side."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from feedline.core.spec import Array
from feedline.kernels.edits import Kind
from feedline.kernels.jit import Record, helper, inlined


def round_to(value: float, dtype: np.dtype[Any]) -> Any:
    """Round and clip a value to an integer dtype, or leave it for a float dtype. Only kernels can call this."""
    raise NotImplementedError


@overload(round_to, strict=False)  # type: ignore[untyped-decorator]
def _overload_round_to(value: Any, dtype: Any) -> Callable[..., Any]:
    if isinstance(dtype.dtype, types.Float):
        return lambda value, dtype: value
    low, high = float(dtype.dtype.minval), float(dtype.dtype.maxval)
    return lambda value, dtype: min(max(np.floor(value + 0.5), low), high)


@helper
def fill_gaussian(weights: Array, sigma: float) -> None:
    """Write normalised weights, from the middle outwards."""
    total = 1.0
    for tap in range(1, len(weights)):
        total += 2 * math.exp(-0.5 * (tap / sigma) ** 2)
    weights[0] = 1 / total
    for tap in range(1, len(weights)):
        weights[tap] = math.exp(-0.5 * (tap / sigma) ** 2) / total


@inlined
def fold_index(index: int, length: int, reflects: bool) -> int:
    """Return the pixel that stands for one beyond the edge: its mirror image, or else the last."""
    if not reflects:
        return min(max(index, 0), length - 1)
    period = max(2 * length - 2, 1)
    index = abs(index) if abs(index) < period else index % period
    return min(index, period - index)


@helper
def convolve(
    out: Array, lines: Array, channels: int, x_weights: Array, y_weights: Array, reflects: bool
) -> None:
    """Blur each line vertically into the middle of `padded`, and from there horizontally into `sums`."""
    (height, length), margin = lines.shape, (len(x_weights) - 1) * channels
    padded, sums = np.empty(length + 2 * margin, x_weights.dtype), np.empty(length, x_weights.dtype)
    middle, width = padded[margin : margin + length], length // channels
    for y in range(height):
        _scale(middle, lines[y], y_weights[0])
        for tap in range(1, len(y_weights)):
            above, below = fold_index(y - tap, height, reflects), fold_index(y + tap, height, reflects)
            _add_pair(middle, lines[above], lines[below], y_weights[tap])
        for tap in range(1, len(x_weights)):
            for x in (-tap, width - 1 + tap):
                for channel in range(channels):
                    source = fold_index(x, width, reflects) * channels + channel
                    padded[margin + x * channels + channel] = middle[source]
        _scale(sums, middle, x_weights[0])
        for tap in range(1, len(x_weights)):
            _add_pair(
                sums, padded[margin - tap * channels :], padded[margin + tap * channels :], x_weights[tap]
            )
        for at in range(length):
            out[y, at] = round_to(sums[at], out.dtype)


@inlined
def _scale(sums: Array, line: Array, weight: float) -> None:
    for at in range(len(sums)):
        sums[at] = line[at] * weight


@inlined
def _add_pair(sums: Array, first: Array, second: Array, weight: float) -> None:
    for at in range(len(sums)):
        sums[at] += first[at] * weight + second[at] * weight


@helper
def filter_taps(out: Array, lines: Array, channels: int, edit: Record, sums: Array) -> None:
    """Apply a MOTION or LAPLACIAN edit, reflecting the image at its edges. `sums` is scratch for one line.

    Each is one weight times a sum of some neighbours, which for bytes is quick in 16 bits, and another times the pixel.
    """
    taps, (height, length) = _list_taps(edit), lines.shape
    is_motion, width = edit["kind"] == Kind.MOTION, length // channels
    weight = np.float32(1 / len(taps) if is_motion else edit["amount"])
    own_weight = np.float32(0.0 if is_motion else edit["matrix"][0])
    for y in range(height):
        sums[:] = 0
        for tap in range(len(taps)):
            source, shift = fold_index(y + taps[tap, 0], height, True), taps[tap, 1]
            start = min(max(-shift, 0), width)
            stop = max(min(width - shift, width), start)
            first, first_source = np.uint64(start * channels), np.uint64((start + shift) * channels)
            for at in range(np.uint64((stop - start) * channels)):
                sums[first + at] += lines[source, first_source + at]
            for x in range(start if shift < 0 else width - stop):
                column = x if shift < 0 else stop + x
                mirrored = fold_index(column + shift, width, True)
                for channel in range(channels):
                    sums[column * channels + channel] += lines[source, mirrored * channels + channel]
        for at in range(length):
            out[y, at] = _to_level(
                np.float32(sums[at]) * weight + np.float32(lines[y, at]) * own_weight, out.itemsize
            )


@inlined
def _to_level(value: np.float32, itemsize: int) -> np.float32:
    """Clip a value to the range of bytes and round it, or to that of floats."""
    white = np.float32(255 if itemsize == 1 else 1)
    value = value if value > 0 else np.float32(0)
    value = value if value < white else white
    return np.float32(np.rint(value)) if itemsize == 1 else value


@helper
def _list_taps(edit: Record) -> Array:
    """Return how far down and right each neighbour lies: all 3 x 3, or those on the line of a motion."""
    radius, options = edit["radius"][0], edit["matrix"]
    taps, count = np.empty((max(2 * radius + 1, 9), 2), np.int64), 0
    if edit["kind"] == Kind.LAPLACIAN:
        for tap in range(9):
            taps[tap, 0], taps[tap, 1] = tap // 3 - 1, tap % 3 - 1
        return taps[:9]
    start, stop = -radius * (1 - max(options[0], 0.0)), radius * (1 + min(options[0], 0.0))
    for tap in range(2 * radius + 1):
        along = start + (stop - start) * tap / max(2 * radius, 1)
        x = min(max(round(radius + math.cos(edit["amount"]) * along + options[1]), 0), 2 * radius) - radius
        y = min(max(round(radius + math.sin(edit["amount"]) * along + options[2]), 0), 2 * radius) - radius
        if not count or taps[count - 1, 0] != y or taps[count - 1, 1] != x:
            taps[count, 0], taps[count, 1] = y, x
            count += 1
    return taps[:count]
