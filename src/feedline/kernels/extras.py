"""The edits of a tile that follow OpenCV's arithmetic, and noise. `pixels.extended_run` has them."""

import math

import numpy as np
from numba import carray

from feedline.kernels.clahe import equalize_tiles
from feedline.kernels.color import clip_to_byte, greater, lesser, planes_at
from feedline.kernels.convolve import filter_taps
from feedline.kernels.edits import Kind, Rounding
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.maps import Size
from feedline.kernels.random import gaussian
from feedline.kernels.simd import bytes_at, make_median_loader, memcpy, store

_RUN = 32  # pixels in a vector
_median_3, _median_5, _median_7, _median_9 = (make_median_loader(side, _RUN) for side in (3, 5, 7, 9))
_ZERO, _HALF, _ONE, _WHITE = np.float32(0), np.float32(0.5), np.float32(1), np.float32(255)
_FIRST_KIND = Kind.LINEAR.value


@inlined
def is_extra(edit: Record) -> bool:
    return bool(edit["kind"] >= _FIRST_KIND or edit["rounding"] == Rounding.OPENCV)


@helper
def run_edit(
    spare: int, tile: int, stride: int, channels: int, size: Size, edit: Record, scratch: int
) -> bool:
    """Apply one edit to a tile. Returns whether the result is in `spare`, and not in place."""
    kind, amount, options, area = edit["kind"], edit["amount"], edit["matrix"], size[0] * size[1]
    if kind == Kind.CLAHE:
        equalize_tiles(tile, stride, channels, size, edit, scratch)
    elif kind == Kind.SATURATION and channels == 3:
        _blend_with_gray(tile, stride, area, amount)
    elif (kind == Kind.HUE or kind == Kind.SHIFT_HSV) and channels == 3:
        _shift_hsv(
            tile,
            stride,
            area,
            math.floor(np.float32(amount * 180)),
            _to_levels(options[0]),
            _to_levels(options[1]),
        )
    elif kind == Kind.GAMMA:
        _apply_gamma(tile, stride, channels, area, amount, scratch)
    offset = options[0] * 255
    if kind == Kind.CONTRAST or (kind == Kind.LINEAR and options[1]):
        mean = _measure_mean(tile, stride, channels, area, kind == Kind.CONTRAST)
        offset = mean * (1 - amount if kind == Kind.CONTRAST else options[0])
    for channel in range(channels):
        plane, result = tile + channel * stride, spare + channel * stride
        if kind == Kind.LINEAR or kind == Kind.BRIGHTNESS or kind == Kind.CONTRAST:
            _scale_levels(plane, area, np.float32(amount), np.float32(offset))
        elif kind == Kind.OFFSET or (kind == Kind.SHIFT_HSV and channels == 1):
            _scale_levels(plane, area, _ONE, _to_levels(options[channel if kind == Kind.OFFSET else 1]))
        elif kind == Kind.NOISE:
            _add_noise(plane, area, edit, (edit["channel"] + channel) * area if options[1] else 0)
        elif kind == Kind.MEDIAN:
            _filter_median(result, plane, size, edit["radius"][0], scratch)
        elif kind == Kind.MOTION or kind == Kind.LAPLACIAN:
            sums = np.empty(size[1], np.uint16)
            filter_taps(carray(bytes_at(result), size), carray(bytes_at(plane), size), 1, edit, sums)
    return bool(kind == Kind.MEDIAN or kind == Kind.MOTION or kind == Kind.LAPLACIAN)


@inlined
def _to_levels(fraction: float) -> np.float32:
    """Return a fraction of white as whole levels, rounded towards 0. One that was divided by 255 gets its own back."""
    return np.float32(np.trunc(np.float32(fraction * 255)))


@inlined
def _luma(red: int, green: int, blue: int) -> np.int32:
    return np.int32((red * 9798 + green * 19235 + blue * 3735 + 0x4000) >> 15)


@helper
def _measure_mean(tile: int, stride: int, channels: int, area: int, of_luma: bool) -> float:
    """Return the mean of the luma, or else of all values. A single plane serves as all three."""
    (reds, greens, blues), total = planes_at(tile, stride if channels == 3 else 0), 0
    for at in range(area):
        red, green, blue = reds[at], greens[at], blues[at]
        total += int(_luma(red, green, blue) if of_luma else np.int32(red + green + blue))
    return total / (area if of_luma else 3 * area)


@helper
def _scale_levels(plane: int, area: int, gain: np.float32, offset: np.float32) -> None:
    pixels = bytes_at(plane)
    for at in range(area):
        pixels[at] = clip_to_byte(np.float32(pixels[at]) * gain + offset)


@helper
def _apply_gamma(tile: int, stride: int, channels: int, area: int, gamma: float, scratch: int) -> None:
    table = bytes_at(scratch)
    for level in range(256):
        table[level] = int((level * (1 / 255)) ** gamma * 255)
    for channel in range(channels):
        pixels = bytes_at(tile + channel * stride)
        for at in range(0, area - 7, 8):
            word = np.uint64(0)
            for index in range(8):
                word |= np.uint64(table[pixels[at + index]]) << np.uint64(8 * index)
            store(tile + channel * stride + at, word)
        for at in range(area - area % 8, area):
            pixels[at] = table[pixels[at]]


@helper
def _blend_with_gray(tile: int, stride: int, area: int, amount: float) -> None:
    (reds, greens, blues), factor, rest = planes_at(tile, stride), np.float32(amount), np.float32(1 - amount)
    for at in range(area):
        red, green, blue = reds[at], greens[at], blues[at]
        gray = np.float32(_luma(red, green, blue)) * rest
        reds[at] = clip_to_byte(np.rint(np.float32(red) * factor + gray))
        greens[at] = clip_to_byte(np.rint(np.float32(green) * factor + gray))
        blues[at] = clip_to_byte(np.rint(np.float32(blue) * factor + gray))


@helper
def _shift_hsv(
    tile: int, stride: int, area: int, hue_steps: int, to_saturation: np.float32, to_value: np.float32
) -> None:
    """Add to the channels of 8-bit HSV, whose hue has 180 steps. Grey pixels stay grey.

    The whole numbers on the way, with their 12 bits of fixed point, are exact in float32.
    """
    (reds, greens, blues), turn = planes_at(tile, stride), np.float32(hue_steps % 180)
    for at in range(area):
        red, green, blue = np.float32(reds[at]), np.float32(greens[at]), np.float32(blues[at])
        high = greater(red, greater(green, blue))
        span = high - lesser(red, lesser(green, blue))
        along = blue - red + span + span if green == high else red - green + np.float32(4) * span
        hue = _divide(green - blue if red == high else along, 30, span) + turn
        hue = hue - np.float32(180) if hue >= np.float32(180) else hue
        saturation = _divide(span, 255, high)
        saturation = lesser(greater(saturation + to_saturation, _ZERO), _WHITE) if span else _ZERO
        value = lesser(greater(high + to_value, _ZERO), _WHITE)
        depth = value * saturation * np.float32(1 / (255 * 30))
        reds[at] = _hue_to_channel(hue, np.float32(0), value, depth)
        greens[at] = _hue_to_channel(hue, np.float32(60), value, depth)
        blues[at] = _hue_to_channel(hue, np.float32(120), value, depth)


@inlined
def _divide(dividend: np.float32, factor: int, divisor: np.float32) -> np.float32:
    """Return `dividend * factor / divisor`, rounded, by way of a reciprocal with 12 bits of fixed point."""
    reciprocal = np.rint(np.float32(factor << 12) / greater(divisor, _ONE))
    return np.float32(np.floor(dividend * reciprocal * np.float32(2**-12) + _HALF))


@inlined
def _hue_to_channel(hue: np.float32, peak: np.float32, value: np.float32, depth: np.float32) -> np.int32:
    """Return one channel, which is full within 30 steps of its `peak`, and fades over the next 30."""
    distance = lesser(abs(hue - peak), abs(np.float32(180) - abs(hue - peak)))
    return np.int32(value - depth * lesser(greater(distance - np.float32(30), _ZERO), np.float32(30)))


@helper
def _add_noise(plane: int, area: int, edit: Record, first: int) -> None:
    """Add the normal numbers from `first` on, rounded towards 0. Unless it clips, a sum wraps around."""
    pixels, seed, clips = bytes_at(plane), edit["seed"], edit["matrix"][2] != 0
    sigma, mean = np.float32(edit["amount"]), np.float32(edit["matrix"][0])
    for at in range(area):
        noise = (np.float32(gaussian(seed, first + at)) * sigma + mean) * _WHITE
        total = np.int32(pixels[at] + np.int32(lesser(greater(noise, np.float32(-2e9)), np.float32(2e9))))
        pixels[at] = min(max(total, np.int32(0)), np.int32(255)) if clips else total


@helper
def _filter_median(out: int, plane: int, size: Size, radius: int, padded: int) -> None:
    """Take the median of each square of up to 9 x 9, in a copy whose edges are repeated."""
    (height, width), step = size, size[1] + 2 * radius
    for y in range(height + 2 * radius):
        source, row = plane + min(max(y - radius, 0), height - 1) * width, padded + y * step
        memcpy(row + radius, source, width)
        for x in range(radius):
            bytes_at(row)[x], bytes_at(row)[radius + width + x] = (
                bytes_at(source)[0],
                bytes_at(source)[width - 1],
            )
    for y in range(height):
        # What overruns a row is overwritten by the next, or is the plane's padding.
        for x in range(0, width, _RUN):
            source, target = padded + y * step + x, out + y * width + x
            if radius == 1:
                store(target, _median_3(source, step))
            elif radius == 2:
                store(target, _median_5(source, step))
            elif radius == 3:
                store(target, _median_7(source, step))
            else:
                store(target, _median_9(source, step))
