"""Edits of float images from 0 to 1, with torchvision's arithmetic."""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.convolve import filter_taps
from feedline.kernels.edits import CHANNEL_ORDERS, Kind
from feedline.kernels.jit import Record, helper, inlined, kernel
from feedline.kernels.layouts import join_channels, split_channels
from feedline.kernels.random import gaussian
from feedline.kernels.simd import address_of, memcpy

_RED, _GREEN, _BLUE = np.float32(0.2989), np.float32(0.587), np.float32(0.114)
_ZERO, _ONE, _TWO, _THREE, _FOUR, _SIX, _THIRTEEN = (np.float32(number) for number in (0, 1, 2, 3, 4, 6, 13))
_BLOCK = 1024  # values that are reduced side by side, since LLVM may not reorder a sum of floats
_POINTWISE = tuple(
    kind.value for kind in (Kind.NOTHING, Kind.BRIGHTNESS, Kind.GAMMA, Kind.INVERT, Kind.SOLARIZE)
)
_ORDERS = np.array(CHANNEL_ORDERS)
# How far values may lie outside 0 to 1. Lanczos overshoots an edge by a third, and normalised pixels by far more.
_TOLERANCE = np.float32(0.5)


@kernel
def edit(out: Array, images: Array, edits: Array, is_planar: bool, scratch: Array) -> int:
    """Run each image through its column of `edits`. Returns the first row that is out of range, or else -1.

    `out` and `images` have a flat row for each image. `scratch` is two CHW images. A GAMMA must be the
    last edit, since it only clips, and leaves the power to the caller.
    """
    planes, spare = scratch[0], scratch[1]
    for row in range(len(out)):
        needs_planes, is_checked = False, False
        for step in range(len(edits)):
            needs_planes |= not (is_planar or _is_pointwise(edits[step, row]))
        if needs_planes:
            split_channels(planes.reshape(len(planes), -1), images[row])
        else:
            memcpy(address_of(out[row]), address_of(images[row]), out.strides[0])
        image = planes if needs_planes else out[row].reshape(planes.shape)
        for step in range(len(edits)):
            if not is_checked and _clips(edits[step, row]):
                if not _is_in_range(image.reshape(-1)):
                    return row
                is_checked = True
            _run_edit(image, edits[step, row], spare)
        if needs_planes:
            join_channels(out[row], planes.reshape(len(planes), -1))
    return -1


@kernel
def to_bytes(out: Array, images: Array) -> int:
    """Round flat images to 8 bits. Returns the first row that is out of range, or else -1."""
    for row in range(len(out)):
        levels, values = out[row], images[row]
        if not _is_in_range(values):
            return row
        for at in range(len(values)):
            levels[at] = np.int32(np.rint(_clip(values[at]) * np.float32(255)))
    return -1


@inlined
def _is_pointwise(edit: Record) -> bool:
    """Whether an edit treats every value alike, so that the layout does not matter."""
    return edit["kind"] in _POINTWISE or (edit["kind"] == Kind.LINEAR and not edit["matrix"][1])


@inlined
def _clips(edit: Record) -> bool:
    kind = edit["kind"]
    if kind == Kind.NOISE or kind == Kind.SATURATION:
        return bool(edit["matrix"][2] if kind == Kind.NOISE else edit["amount"])
    return bool(kind != Kind.NOTHING and kind != Kind.PERMUTE)


@helper
def _is_in_range(values: Array) -> bool:
    """Return whether a flat image lies from about 0 to 1, which NaN does not."""
    is_inside = True
    for at in range(len(values)):
        is_inside &= (values[at] >= -_TOLERANCE) & (values[at] <= _ONE + _TOLERANCE)
    return is_inside


@helper
def _run_edit(image: Array, edit: Record, spare: Array) -> None:
    """Edit a CHW image in place."""
    kind, options, to_float = edit["kind"], edit["matrix"], image.dtype.type
    values, planes, amount = image.reshape(-1), image.reshape(len(image), -1), to_float(edit["amount"])
    if kind == Kind.BRIGHTNESS or kind == Kind.CONTRAST or kind == Kind.LINEAR:
        offset = options[0]
        if kind == Kind.CONTRAST or options[1]:
            join_channels(spare.reshape(-1), planes)
            mean = _measure_mean(spare.reshape(-1), kind == Kind.CONTRAST and len(planes) == 3)
            offset = mean * (1 - edit["amount"] if kind == Kind.CONTRAST else offset)
        _scale(values, amount, to_float(offset))
    elif kind == Kind.OFFSET:
        for channel in range(len(planes)):
            _scale(planes[channel], to_float(1), to_float(options[channel]))
    elif kind == Kind.INVERT or kind == Kind.GAMMA:
        _scale(values, to_float(-1 if kind == Kind.INVERT else 1), to_float(kind == Kind.INVERT))
    elif kind == Kind.SOLARIZE:
        for at in range(len(values)):
            values[at] = _clip(_ONE - values[at] if values[at] >= amount else values[at])
    elif kind == Kind.AUTOCONTRAST:
        for channel in range(len(planes)):
            _stretch(planes[channel])
    elif kind == Kind.NOISE:
        _add_noise(planes, edit)
    elif kind == Kind.SATURATION and len(planes) == 3:
        _blend_with_gray(planes[0], planes[1], planes[2], amount)
    elif kind == Kind.HUE and len(planes) == 3:
        _rotate_hue(planes[0], planes[1], planes[2], to_float(edit["amount"] % 1 * 6))
    elif kind == Kind.SHARPNESS or kind == Kind.MOTION or kind == Kind.LAPLACIAN or kind == Kind.PERMUTE:
        size = image.strides[0]
        memcpy(address_of(spare), address_of(image), len(image) * size)
        for channel in range(len(image)):
            if kind == Kind.SHARPNESS:
                _sharpen(image[channel], spare[channel], amount)
            elif kind != Kind.PERMUTE:
                filter_taps(image[channel], spare[channel], 1, edit, np.empty(image.shape[2], image.dtype))
            elif len(image) == 3:
                memcpy(address_of(image[channel]), address_of(spare[_ORDERS[int(amount), channel]]), size)


@inlined
def _clip(value: Any) -> Any:
    value = _ZERO if value < _ZERO else value
    return _ONE if value > _ONE else value


@inlined
def _luma(red: Any, green: Any, blue: Any) -> Any:
    return _RED * red + _GREEN * green + _BLUE * blue


@helper
def _scale(values: Array, gain: Any, shift: Any) -> None:
    for at in range(len(values)):
        values[at] = _clip(values[at] * gain + shift)


@helper
def _measure_mean(values: Array, of_luma: bool) -> float:
    """Return the mean of interleaved pixels."""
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
def _stretch(plane: Array) -> None:
    """Spread a flat plane's values from 0 to 1, unless they are all alike."""
    count = min(len(plane), _BLOCK // 8)
    lows, highs = np.empty(count, plane.dtype), np.empty(count, plane.dtype)
    for at in range(count):
        lows[at] = highs[at] = plane[at]
    for start in range(count, len(plane), count):
        block = plane[start : start + count]
        for at in range(len(block)):
            lows[at], highs[at] = min(lows[at], block[at]), max(highs[at], block[at])
    low = high = plane[0]
    for at in range(count):
        low, high = min(low, lows[at]), max(high, highs[at])
    for at in range(len(plane)):
        plane[at] = _clip((plane[at] - low) / (high - low) if high > low else low)


@helper
def _sharpen(out: Array, plane: Array, factor: Any) -> None:
    """Blend with Pillow's 3 x 3 smoothing filter, which leaves the outermost pixels. `out` begins as a copy."""
    height, width = plane.shape
    sums = np.empty(width, plane.dtype)
    for y in range(1, height - 1):
        above, line, below, result = plane[y - 1], plane[y], plane[y + 1], out[y, 1:]
        for x in range(width):
            sums[x] = above[x] + line[x] + below[x]
        middle, right, inner = sums[1:], sums[2:], line[1:]
        for x in range(width - 2):
            smooth = (sums[x] + middle[x] + right[x] + _FOUR * inner[x]) / _THIRTEEN
            result[x] = smooth + factor * (inner[x] - smooth)
    _scale(out.reshape(-1), out.dtype.type(1), out.dtype.type(0))


@helper
def _blend_with_gray(reds: Array, greens: Array, blues: Array, factor: Any) -> None:
    for at in range(len(reds)):
        red, green, blue = reds[at], greens[at], blues[at]
        gray = _luma(red, green, blue)
        reds[at] = _clip(gray + factor * (red - gray)) if factor else gray  # grey suits any range
        greens[at] = _clip(gray + factor * (green - gray)) if factor else gray
        blues[at] = _clip(gray + factor * (blue - gray)) if factor else gray


@helper
def _rotate_hue(reds: Array, greens: Array, blues: Array, sixths: Any) -> None:
    """Turn the hue by 0 to 6 sixths of the colour wheel. It is held times the channels' span, to save a division."""
    for at in range(len(reds)):
        red, green, blue = reds[at], greens[at], blues[at]
        high, low = (red, green) if red > green else (green, red)
        high, low = blue if blue > high else high, blue if blue < low else low
        span = high - low
        hue = blue - red + _TWO * span if green == high else red - green + _FOUR * span
        hue = (green - blue if red == high else hue) + sixths * span
        hue = hue - _SIX * span if hue > _SIX * span else hue
        reds[at] = _hue_to_channel(hue, high, span)
        greens[at] = _hue_to_channel(hue - _TWO * span, high, span)
        blues[at] = _hue_to_channel(hue - _FOUR * span, high, span)


@inlined
def _hue_to_channel(past_peak: Any, high: Any, span: Any) -> Any:
    """Return one channel, which is full within a span of its own hue, and fades over the next."""
    faded = _TWO * span - abs(abs(past_peak) - _THREE * span)
    faded = _ZERO if faded < _ZERO else faded
    return _clip(high - (span if faded > span else faded))


@helper
def _add_noise(planes: Array, edit: Record) -> None:
    sigma, mean, seed = np.float32(edit["amount"]), np.float32(edit["matrix"][0]), edit["seed"]
    noise, area = np.empty(_BLOCK, np.float32), planes.shape[1]
    for start in range(0, area, _BLOCK):
        for channel in range(len(planes)):
            block = planes[channel, start : start + _BLOCK]
            for at in range(len(block) if channel == 0 or edit["matrix"][1] else 0):
                noise[at] = np.float32(gaussian(seed, channel * area + start + at)) * sigma + mean
            for at in range(len(block)):
                block[at] += noise[at]
    if _clips(edit):
        _scale(planes.reshape(-1), planes.dtype.type(1), planes.dtype.type(0))
