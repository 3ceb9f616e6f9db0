"""Edits of one float image from 0 to 1, which is a contiguous HWC array."""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.convolve import filter_taps
from feedline.kernels.edits import Kind
from feedline.kernels.jit import Record, helper, inlined, kernel
from feedline.kernels.random import gaussian

_RED, _GREEN, _BLUE = np.float32(0.2989), np.float32(0.587), np.float32(0.114)
_ZERO, _ONE, _TWO, _THREE, _SIX = (np.float32(number) for number in (0, 1, 2, 3, 6))
_BLOCK = 1024  # values that are summed in the image's own precision


@kernel
def recolor(image: Array, edits: Array, step: int) -> None:
    """Apply `edits[step]` in place. It is a blend other than SHARPNESS, or HUE, LINEAR, OFFSET or NOISE."""
    edit, values, channels, to_float = edits[step], image.reshape(-1), image.shape[2], image.dtype.type
    kind, amount, options = edit["kind"], edit["amount"], edit["matrix"]
    if kind == Kind.NOISE:
        _add_noise(values, channels, edit)
    elif kind == Kind.OFFSET:
        line = np.empty(image.shape[1] * channels, image.dtype)
        for at in range(len(line)):
            line[at] = options[at % channels]
        for start in range(0, len(values), len(line)):
            row = values[start : start + len(line)]
            for at in range(len(line)):
                row[at] = _clip(row[at] + line[at])
    elif kind == Kind.SATURATION and channels == 3:
        _blend_with_gray(values, to_float(amount))
    elif kind == Kind.HUE and channels == 3:
        _rotate_hue(values, to_float(amount % 1 * 6))
    elif kind == Kind.BRIGHTNESS or kind == Kind.CONTRAST or kind == Kind.LINEAR:
        offset = options[0]
        if kind == Kind.CONTRAST:
            offset = _measure_mean(values, channels == 3) * (1 - amount)
        elif options[1]:
            offset *= _measure_mean(values, False)
        gain, shift = to_float(amount), to_float(offset)
        for at in range(len(values)):
            values[at] = _clip(values[at] * gain + shift)


@kernel
def convolve(out: Array, image: Array, edits: Array, step: int) -> None:
    """Apply `edits[step]`, which is MOTION or LAPLACIAN."""
    height, width, channels = image.shape
    sums = np.empty(width * channels, image.dtype)
    filter_taps(out.reshape(height, -1), image.reshape(height, -1), channels, edits[step], sums)


@kernel
def is_within(values: Array, low: float, high: float) -> bool:
    """Return whether all of a flat array lies from `low` to `high`, which NaN does not."""
    least, most, is_inside = values.dtype.type(low), values.dtype.type(high), True
    for at in range(len(values)):
        is_inside &= (values[at] >= least) & (values[at] <= most)
    return is_inside


@kernel
def to_bytes(out: Array, values: Array) -> None:
    """Round flat floats from 0 to 1 to 8 bits."""
    for at in range(len(values)):
        out[at] = np.int32(np.rint(_clip(values[at]) * np.float32(255)))


@inlined
def _clip(value: Any) -> Any:
    value = _ZERO if value < _ZERO else value
    return _ONE if value > _ONE else value


@inlined
def _luma(red: Any, green: Any, blue: Any) -> Any:
    return _RED * red + _GREEN * green + _BLUE * blue


@helper
def _measure_mean(values: Array, of_luma: bool) -> float:
    sums = np.zeros(3 * _BLOCK)
    for start in range(0, len(values), len(sums)):
        block = values[start : start + len(sums)]
        for at in range(len(block)):
            sums[at] += block[at]
    red = green = blue = 0.0
    for at in range(0, len(sums), 3):
        red, green, blue = red + sums[at], green + sums[at + 1], blue + sums[at + 2]
    return float(3 * _luma(red, green, blue) if of_luma else red + green + blue) / len(values)


@helper
def _blend_with_gray(values: Array, factor: Any) -> None:
    for pixel in range(len(values) // 3):
        at = np.uint64(3 * pixel)
        red, green, blue = values[at], values[at + np.uint64(1)], values[at + np.uint64(2)]
        gray = _luma(red, green, blue)
        values[at] = _clip(gray + factor * (red - gray)) if factor else gray  # grey suits any range
        values[at + np.uint64(1)] = _clip(gray + factor * (green - gray)) if factor else gray
        values[at + np.uint64(2)] = _clip(gray + factor * (blue - gray)) if factor else gray


@helper
def _rotate_hue(values: Array, sixths: Any) -> None:
    """Turn the hue by 0 to 6 sixths of the colour wheel. It is held times the channels' span, to save a division."""
    for pixel in range(len(values) // 3):
        at = np.uint64(3 * pixel)
        red, green, blue = values[at], values[at + np.uint64(1)], values[at + np.uint64(2)]
        high, low = (red, green) if red > green else (green, red)
        high, low = blue if blue > high else high, blue if blue < low else low
        span = high - low
        hue = blue - red + _TWO * span if green == high else red - green + _TWO * _TWO * span
        hue = (green - blue if red == high else hue) + sixths * span
        hue = hue - _SIX * span if hue > _SIX * span else hue
        values[at] = _hue_to_channel(hue, high, span)
        values[at + np.uint64(1)] = _hue_to_channel(hue - _TWO * span, high, span)
        values[at + np.uint64(2)] = _hue_to_channel(hue - _TWO * _TWO * span, high, span)


@inlined
def _hue_to_channel(past_peak: Any, high: Any, span: Any) -> Any:
    """Return one channel, which is full within a span of its own hue, and fades over the next."""
    faded = _TWO * span - abs(abs(past_peak) - _THREE * span)
    faded = _ZERO if faded < _ZERO else faded
    return _clip(high - (span if faded > span else faded))


@helper
def _add_noise(values: Array, channels: int, edit: Record) -> None:
    area, seed, clips = len(values) // channels, edit["seed"], edit["matrix"][2] != 0
    sigma, mean, noise = (
        np.float32(edit["amount"]),
        np.float32(edit["matrix"][0]),
        np.empty(_BLOCK, np.float32),
    )
    for start in range(0, area, _BLOCK):
        count = min(area - start, _BLOCK)
        for channel in range(channels):
            for at in range(count if channel == 0 or edit["matrix"][1] else 0):
                noise[at] = np.float32(gaussian(seed, channel * area + start + at)) * sigma + mean
            for at in range(count):
                values[np.uint64((start + at) * channels + channel)] += noise[at]
    for at in range(len(values) if clips else 0):
        values[at] = _clip(values[at])
