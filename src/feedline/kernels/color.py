"""Changing the colours, levels and sharpness of a tile, with Pillow's arithmetic.

A tile is the address of 1 or 3 planes of bytes, `stride` apart. LLVM vectorises the loops over a plane.
"""

import math
from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.edits import Kind, Rounding
from feedline.kernels.jit import Record, helper, inlined, kernel
from feedline.kernels.simd import (
    as_int16,
    bytes_at,
    clamp,
    ints_at,
    load_byte,
    make_loader,
    make_shuffler,
    memcpy,
    memset,
    store,
    to_float32,
    to_int16,
    to_int32,
    to_uint8,
)

_RUN = 32  # pixels in a vector
_load_pixels, _load_floats = make_loader(np.uint8, _RUN), make_loader(np.float32, _RUN)
_odd_lanes = make_shuffler(range(1, 2 * _RUN, 2))
_load_float = make_loader(np.float32)

_ZERO, _HALF, _ONE, _WHITE = np.float32(0), np.float32(0.5), np.float32(1), np.float32(255)
_INT16_MIN, _INT16_MAX = -(2**15), 2**15 - 1

Blend = tuple[np.float32, np.float32]
"""A factor, and what is added before rounding down."""

SCRATCH_BYTES = 256 + 4 * 1024
"""What equalising needs: a lookup table, then four histograms."""

_MIN_BLUR_WEIGHT = 2e-5  # of the whole weight: dropping such tails moves a pixel by under 0.02 of a level


@helper
def recolor(tile: int, stride: int, channels: int, area: int, edit: Record, scratch: int) -> None:
    """Apply one edit to a tile in place. Each kind of edit that needs no second tile has a branch here."""
    kind, amount = edit["kind"], edit["amount"]
    if kind == Kind.BRIGHTNESS or kind == Kind.CONTRAST:
        base = _measure_mean_luma(tile, stride, channels, area) if kind == Kind.CONTRAST else 0
        for channel in range(channels):
            _blend_with_level(tile + channel * stride, area, np.float32(base), get_blend(edit))
    elif kind == Kind.SATURATION and channels == 3:
        _blend_with_gray(tile, stride, area, get_blend(edit))
    elif kind == Kind.HUE and channels == 3:
        _rotate_hue(tile, stride, area, amount)
    elif kind == Kind.HSV:
        _jitter_hsv(tile, stride, channels, area, edit, scratch)
    elif kind == Kind.INVERT or kind == Kind.POSTERIZE or kind == Kind.SOLARIZE or kind == Kind.SOLARIZE_ADD:
        _map_levels(tile, channels * stride, kind, amount)
    elif kind == Kind.AUTOCONTRAST:
        for channel in range(channels):
            _autocontrast(tile + channel * stride, area)
    elif kind == Kind.EQUALIZE:
        for channel in range(channels):
            _equalize(tile + channel * stride, area, scratch)


@kernel
def to_gray(out: int, views: Array) -> None:
    """Write the luma of RGB views of one size, one image after another, at the address `out`."""
    for sample in range(len(views)):
        view = views[sample]
        width, step, channel_step = view["width"], view["pixel_step"], view["channel_step"]
        for y in range(view["height"]):
            grays = bytes_at(out)
            reds, greens, blues = planes_at(view["address"] + y * view["row_step"], channel_step)
            if step == 3 and channel_step == 1:
                _interleaved_to_gray(grays, reds, width)
            else:
                for x in range(width):
                    grays[x] = _luma(reds[step * x], greens[step * x], blues[step * x])
            out += width


@helper
def sharpen(out: int, plane: int, height: int, width: int, blend: Blend) -> None:
    """Blend with Pillow's SMOOTH filter, which leaves the outermost pixels as they are."""
    pixels, results, inner = bytes_at(plane), bytes_at(out), max((height - 2) * width - 2, 0)
    # It runs on to a whole number of vectors, which a padded plane has room for.
    for at in range(width + 1, width + 1 + (inner + 63 & -64)):
        around = (
            _sum_three(pixels, at - width)
            + _sum_three(pixels, at)
            + _sum_three(pixels, at + width)
            + 4 * pixels[at]
        )
        smooth = np.uint16(np.uint16(around + 6) * 5042 >> 16)  # divided by 13, and rounded
        results[at] = _blend(np.float32(smooth), pixels[at], blend)
    for y in range(height):
        results[y * width], results[y * width + width - 1] = pixels[y * width], pixels[y * width + width - 1]
    for first in (0, (height - 1) * width):
        memcpy(out + first, plane + first, width)


@helper
def blur(
    out: int, plane: int, height: int, width: int, sigma: float, x_radius: int, y_radius: int, scratch: int
) -> None:
    """Apply a Gaussian blur that reflects at the edges. The radii must be less than the sides.

    `scratch` holds `4 * width + height + 64` floats.
    """
    row_weights, column_weights = scratch, scratch + 4 * width
    x_radius = _fill_gaussian(row_weights, sigma, x_radius)
    y_radius = _fill_gaussian(column_weights, sigma, y_radius)
    row = (column_weights + 4 * (height + width) + 63) & -64
    for y in range(height):
        for x in range(0, width, _RUN):
            total = to_float32(_load_pixels(plane + y * width + x)) * _load_float(column_weights)
            for tap in range(1, y_radius + 1):
                above, below = abs(y - tap), height - 1 - abs(height - 1 - y - tap)
                upper = _load_pixels(plane + above * width + x)
                lower = _load_pixels(plane + below * width + x)
                pair = to_float32(to_int32(upper) + to_int32(lower))
                total = total + pair * _load_float(column_weights + 4 * tap)
            store(row + 4 * x, total)
        last = row + 4 * (width - 1)
        for tap in range(4, 4 * x_radius + 1, 4):
            store(row - tap, _load_float(row + tap))
            store(last + tap, _load_float(last - tap))
        for x in range(0, width, _RUN):
            at = row + 4 * x
            total = _load_floats(at) * _load_float(row_weights) + 0.5
            for tap in range(4, 4 * x_radius + 1, 4):
                total = total + (_load_floats(at - tap) + _load_floats(at + tap)) * _load_float(
                    row_weights + tap
                )
            store(out + y * width + x, to_uint8(to_int32(total)))


@inlined
def planes_at(tile: int, stride: int) -> tuple[Any, Any, Any]:
    """Return pointers to the three planes of a tile."""
    return bytes_at(tile), bytes_at(tile + stride), bytes_at(tile + 2 * stride)


@inlined
def clip_to_byte(value: np.float32) -> np.uint8:
    """Clip a value to the range from 0 to 255, and round it down."""
    return np.uint8(np.int32(lesser(greater(value, _ZERO), _WHITE)))


@inlined
def _blend(base: np.float32, pixel: np.uint8, blend: Blend) -> np.uint8:
    return clip_to_byte(base + blend[0] * (np.float32(pixel) - base) + blend[1])


@inlined
def get_blend(edit: Record) -> Blend:
    return np.float32(edit["amount"]), _HALF if edit["rounding"] == Rounding.NEAREST else _ZERO


@inlined
def _luma(red: int, green: int, blue: int) -> np.int32:
    """Return the luma by ITU-R 601, in 16 bits of fixed point."""
    return np.int32((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16)


@helper
def _interleaved_to_gray(grays: Any, pixels: Any, count: int) -> None:
    for x in range(count):
        grays[x] = _luma(pixels[3 * x], pixels[3 * x + 1], pixels[3 * x + 2])


@helper
def _measure_mean_luma(tile: int, stride: int, channels: int, area: int) -> int:
    """Return the mean luma, rounded. A single plane serves as all three, since the luma's weights add up to 1."""
    reds, greens, blues = planes_at(tile, stride if channels == 3 else 0)
    total = 0
    for index in range(area):
        total += int(_luma(reds[index], greens[index], blues[index]))
    return int(total / area + 0.5)


@helper
def _blend_with_level(plane: int, area: int, base: np.float32, blend: Blend) -> None:
    pixels = bytes_at(plane)
    for index in range(area):
        pixels[index] = _blend(base, pixels[index], blend)


@helper
def _blend_with_gray(tile: int, stride: int, area: int, blend: Blend) -> None:
    reds, greens, blues = planes_at(tile, stride)
    for index in range(area):
        red, green, blue = reds[index], greens[index], blues[index]
        gray = np.float32(_luma(red, green, blue))
        reds[index] = _blend(gray, red, blend)
        greens[index] = _blend(gray, green, blend)
        blues[index] = _blend(gray, blue, blend)


@helper
def _rotate_hue(tile: int, stride: int, area: int, turns: float) -> None:
    """Shift the hue by way of 8-bit HSV. One step of hue is worth six levels, so each rounding must be Pillow's."""
    (reds, greens, blues), steps = planes_at(tile, stride), np.int32(turns * 255)
    for index in range(area):
        red, green, blue = np.float32(reds[index]), np.float32(greens[index]), np.float32(blues[index])
        high, low = greater(red, greater(green, blue)), lesser(red, lesser(green, blue))
        hue = np.float32(np.uint8(_compute_hue(red, green, blue, high, low) + steps)) * np.float32(6)
        saturation = np.int32(np.float64((high - low) / greater(high, _ONE)) * 255.0)
        depth = high * np.float32(saturation)
        reds[index] = _hue_to_channel(hue, np.float32(0), high, depth)
        greens[index] = _hue_to_channel(hue, np.float32(510), high, depth)
        blues[index] = _hue_to_channel(hue, np.float32(1020), high, depth)


@inlined
def _compute_hue(
    red: np.float32, green: np.float32, blue: np.float32, high: np.float32, low: np.float32
) -> np.int32:
    """Return a pixel's hue from 0 to 255, given also its highest and lowest channel."""
    middle = red + green + blue - high - low
    gap = (high - middle) / greater(high - low, _ONE)
    center = _ZERO if red == high else np.float32(2) if green == high else np.float32(4)
    previous = blue if red == high else red if green == high else green
    sixths = (center + _ONE) - gap if previous == low else (center - _ONE) + gap
    turns = np.float32(np.float64(sixths) * (1 / 6) + (1.0 if sixths < _ZERO else 0.0))
    return np.int32(np.float64(turns) * 255.0)


@inlined
def _hue_to_channel(hue: np.float32, peak: np.float32, high: np.float32, depth: np.float32) -> np.int32:
    """Return one channel, which is full within a sixth of a turn (255) of its `peak`, and fades over the next."""
    distance = lesser(abs(hue - peak), np.float32(1530) - abs(hue - peak))
    faded = lesser(greater(distance - _WHITE, _ZERO), _WHITE)
    return np.int32(high - depth * faded * np.float32(1 / 255**2) + _HALF)


@inlined
def greater(first: np.float32, second: np.float32) -> np.float32:
    """Return the greater value, without the test for NaN that `max` makes."""
    return first if first > second else second


@inlined
def lesser(first: np.float32, second: np.float32) -> np.float32:
    return first if first < second else second


@helper
def _jitter_hsv(tile: int, stride: int, channels: int, area: int, edit: Record, scratch: int) -> None:
    """Shift the hue and scale the saturation and the value, in fixed point. A single plane serves as all three.

    Hue is never made an angle. It is the distance round the hexagon of colours, whose side is the span from a pixel's
    lowest channel to its highest, counted from red in sixteenths of a level.
    """
    turn, value_gain = int(edit["amount"] * 6 * 2**13), int(edit["matrix"][1] * 2**13 + 0.5)
    desaturation = int(2**12 / max(edit["matrix"][0], 2.0**-11) + 0.5)
    step, rest = stride if channels == 3 else 0, area % _RUN
    for channel in range(3):  # the last pixels are too few for a vector, so they go through scratch
        memcpy(scratch + channel * _RUN, tile + channel * step + area - rest, rest)
    for start in range(0, area, _RUN):
        is_whole = start + _RUN <= area
        _jitter_vector(
            tile + start if is_whole else scratch, step if is_whole else _RUN, turn, desaturation, value_gain
        )
    for channel in range(3):
        memcpy(tile + channel * step + area - rest, scratch + channel * _RUN, rest)


@inlined
def _jitter_vector(at: int, step: int, turn: int, desaturation: int, value_gain: int) -> None:
    red = to_int16(_load_pixels(at))
    green = to_int16(_load_pixels(at + step))
    blue = to_int16(_load_pixels(at + 2 * step))
    high = clamp(red, clamp(green, blue, _INT16_MAX), _INT16_MAX)
    low = clamp(red, _INT16_MIN, clamp(green, _INT16_MIN, blue))
    span, zero = high - low, red & 0
    hue = (high - red + green + blue - low - low << 4) * (green - blue >> 15 | 1) + _multiply_high(
        span << 7, zero + turn
    )
    value = clamp(_multiply_high(high << 7, zero + value_gain), _INT16_MIN, 255 << 4)
    # The new span is the new value times the new saturation, which stops at 1.
    divisor = clamp(to_int32(high) * desaturation, (to_int32(span) << 12) + 1, 2**31 - 1)
    quotient = clamp(to_int32(to_float32(value) * 2.0**21 / to_float32(divisor)), 0, _INT16_MAX)
    halves = as_int16(quotient << 16)  # LLVM would see through a cast, and go on to multiply in 32 bits
    growth = _odd_lanes(halves, halves)
    store(at, _hexagon_to_channel(hue, span << 4, value, growth))
    store(at + step, _hexagon_to_channel(hue - (span << 5), span << 4, value, growth))
    store(at + 2 * step, _hexagon_to_channel(hue + (span << 5), span << 4, value, growth))


@inlined
def _hexagon_to_channel(hue: Any, side: Any, value: Any, growth: Any) -> Any:
    """Return one channel, which is full within one `side` of its own hue, and fades over the next."""
    distance = _abs(hue)
    distance = clamp(distance, _INT16_MIN, _abs(side * 6 - distance))
    return to_uint8(value + 8 - _multiply_high(clamp(distance - side, 0, side) << 3, growth) >> 4)


@inlined
def _abs(signed: Any) -> Any:
    return clamp(signed, signed * -1, _INT16_MAX)


@inlined
def _multiply_high(left: Any, right: Any) -> Any:
    """Return the upper 16 bits of each product."""
    return to_int16(to_int32(left) * to_int32(right) >> 16)


@helper
def _map_levels(plane: int, area: int, kind: int, amount: float) -> None:
    """Invert, posterize or solarize, in arithmetic on bytes, which is faster than looking them up."""
    pixels = bytes_at(plane)
    mask = np.uint8(255 << (8 - int(amount)) if kind == Kind.POSTERIZE else 255)
    gain = np.uint8(int(amount) if kind == Kind.SOLARIZE_ADD else 0)
    flip = np.uint8(255 if kind == Kind.INVERT or (kind == Kind.SOLARIZE and amount <= 255) else 0)
    threshold = np.uint8(math.ceil(amount) if kind == Kind.SOLARIZE else 0)
    for index in range(area):
        pixel = pixels[index]
        gained = np.uint8(pixel + gain) if pixel < 128 else pixel
        pixels[index] = (np.uint8(gained ^ flip) if pixel >= threshold else gained) & mask


@helper
def _autocontrast(plane: int, area: int) -> None:
    pixels, low, high = bytes_at(plane), np.uint8(255), np.uint8(0)
    for index in range(area):
        low, high = min(low, pixels[index]), max(high, pixels[index])
    span = np.int64(high) - np.int64(low)
    if 0 < span < 255:
        scale = 255.0 / span
        for index in range(area):
            pixels[index] = np.int32(np.float64(pixels[index]) * scale - np.float64(low) * scale)


@helper
def _equalize(plane: int, area: int, scratch: int) -> None:
    table = bytes_at(scratch)
    memset(scratch + 256, 0, 4 * 1024)
    if not _fill_equalize_table(table, bytes_at(plane), area, ints_at(scratch + 256)):
        return
    for at in range(plane, plane + area, 4):  # a plane is padded, so the last four fit
        first, second = table[load_byte(at)], table[load_byte(at + 1)]
        third, fourth = table[load_byte(at + 2)], table[load_byte(at + 3)]
        store(at, np.uint32(first | second << 8 | third << 16 | fourth << 24))


@inlined
def _fill_equalize_table(table: Any, pixels: Any, area: int, counts: Any) -> bool:
    """Fill the lookup table, or return False if the plane is to stay as it is."""
    # Neighbours are often equal, and would wait for each other at one counter.
    for start in range(0, area - 3, 4):
        for lane in range(4):
            counts[256 * lane + np.int64(pixels[start + lane])] += 1
    for index in range(area - area % 4, area):
        counts[pixels[index]] += 1
    for level in range(256):
        counts[level] += counts[level + 256] + counts[level + 512] + counts[level + 768]
    brightest = 255
    while not counts[brightest]:
        brightest -= 1
    step = (area - counts[brightest]) // 255
    if not step:
        return False
    darker, share = step // 2, 1 / step
    for level in range(256):  # apart from the loop below, which is then vectorised
        darker, counts[level] = darker + counts[level], darker
    for level in range(256):
        # With the half, rounding cannot fall short.
        table[level] = np.int32(min((counts[level] + 0.5) * share, 255.0))
    return True


@inlined
def _sum_three(pixels: Any, at: int) -> np.int64:
    return np.int64(pixels[at - 1] + pixels[at] + pixels[at + 1])


@helper
def _fill_gaussian(weights: int, sigma: float, radius: int) -> int:
    """Write the weights from the middle outwards, and return the radius beyond which they do not matter."""
    total = 1.0
    for tap in range(1, radius + 1):
        weight = math.exp(-0.5 * (tap / sigma) ** 2)
        if weight < _MIN_BLUR_WEIGHT:
            radius = tap - 1
            break
        total += 2 * weight
    for tap in range(radius + 1):
        store(weights + 4 * tap, np.float32(math.exp(-0.5 * (tap / sigma) ** 2) / total))
    return radius
