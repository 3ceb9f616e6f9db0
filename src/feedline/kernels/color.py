"""Changing the colors, levels and sharpness of a tile, with Pillow's arithmetic.

A tile is the address of 1 or 3 planes of bytes, `stride` apart. LLVM vectorises the loops over a plane.

Hue is never made an angle. It is the way round the hexagon of colours, whose side is the span from a pixel's
least channel to its greatest, counted from red in sixteenths of a level.
"""

import math
from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.edits import Kind
from feedline.kernels.jit import Record, helper, inlined, kernel
from feedline.kernels.simd import (
    bytes_at,
    clamp,
    copy_run,
    ints_at,
    load_byte,
    loader,
    set_bytes,
    store,
    to_float32,
    to_int16,
    to_int32,
    to_uint8,
)

_ZERO, _HALF, _ONE, _WHITE = np.float32(0), np.float32(0.5), np.float32(1), np.float32(255)

_RUN = 32
_LEAST, _MOST = -(2**15), 2**15 - 1

SCRATCH_BYTES = 256 + 4 * 1024
"""The table, then four histograms."""

_NEGLIGIBLE = 2e-5  # of the whole weight: dropping such tails moves a pixel by under 0.02 of a level

_load_pixels, _load_floats = loader(np.uint8, _RUN), loader(np.float32, _RUN)
_load_float = loader(np.float32)


@helper
def recolor(tile: int, stride: int, channels: int, area: int, edit: Record, scratch: int) -> None:
    """Apply one edit to a tile in place. Each kind of edit that needs no second tile has a branch here."""
    kind, amount = edit["kind"], edit["amount"]
    if kind == Kind.BRIGHTNESS or kind == Kind.CONTRAST:
        base = mean_grey(tile, stride, channels, area) if kind == Kind.CONTRAST else 0
        for channel in range(channels):
            blend_with_level(tile + channel * stride, area, np.float32(base), np.float32(amount))
    elif kind == Kind.SATURATION and channels == 3:
        blend_with_grey(tile, stride, area, np.float32(amount))
    elif kind == Kind.HUE and channels == 3:
        turn_hue(tile, stride, area, amount)
    elif kind == Kind.HSV:
        jitter_hsv(tile, stride, channels, area, edit, scratch)
    elif kind == Kind.INVERT or kind == Kind.POSTERIZE or kind == Kind.SOLARIZE or kind == Kind.SOLARIZE_ADD:
        map_by_rule(tile, channels * stride, kind, amount)
    elif kind == Kind.AUTOCONTRAST:
        for channel in range(channels):
            stretch_contrast(tile + channel * stride, area)
    elif kind == Kind.EQUALIZE:
        for channel in range(channels):
            equalize(tile + channel * stride, area, scratch)


@inlined
def planes_at(tile: int, stride: int) -> tuple[Any, Any, Any]:
    return bytes_at(tile), bytes_at(tile + stride), bytes_at(tile + 2 * stride)


@inlined
def level(value: np.float32) -> np.uint8:
    """Clipped, then rounded down."""
    return np.uint8(np.int32(_smaller(_larger(value, _ZERO), _WHITE)))


@inlined
def blended(base: np.float32, pixel: np.uint8, factor: np.float32) -> np.uint8:
    return level(base + factor * (np.float32(pixel) - base))


@inlined
def _luma(red: int, green: int, blue: int) -> np.int32:
    """ITU-R 601, in 16 bits of fixed point."""
    return np.int32((red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16)


@kernel
def to_grey(out: int, views: Array) -> None:
    """The luma of RGB views of one size, one after another at `out`."""
    for sample in range(len(views)):
        view = views[sample]
        width, step, channel_step = view["width"], view["pixel_step"], view["channel_step"]
        for y in range(view["height"]):
            greys = bytes_at(out)
            reds, greens, blues = planes_at(view["address"] + y * view["row_step"], channel_step)
            if step == 3 and channel_step == 1:
                _interleaved_to_grey(greys, reds, width)
            else:
                for x in range(width):
                    greys[x] = _luma(reds[step * x], greens[step * x], blues[step * x])
            out += width


@helper
def _interleaved_to_grey(greys: Any, pixels: Any, count: int) -> None:
    for x in range(count):
        greys[x] = _luma(pixels[3 * x], pixels[3 * x + 1], pixels[3 * x + 2])


@helper
def mean_grey(tile: int, stride: int, channels: int, area: int) -> int:
    """One plane serves as all three: the luma's weights add up to 1."""
    reds, greens, blues = planes_at(tile, stride if channels == 3 else 0)
    total = 0
    for place in range(area):
        total += int(_luma(reds[place], greens[place], blues[place]))
    return int(total / area + 0.5)


@helper
def blend_with_level(plane: int, area: int, base: np.float32, factor: np.float32) -> None:
    pixels = bytes_at(plane)
    for place in range(area):
        pixels[place] = blended(base, pixels[place], factor)


@helper
def blend_with_grey(tile: int, stride: int, area: int, factor: np.float32) -> None:
    reds, greens, blues = planes_at(tile, stride)
    for place in range(area):
        red, green, blue = reds[place], greens[place], blues[place]
        grey = np.float32(_luma(red, green, blue))
        reds[place] = blended(grey, red, factor)
        greens[place] = blended(grey, green, factor)
        blues[place] = blended(grey, blue, factor)


@helper
def turn_hue(tile: int, stride: int, area: int, turns: float) -> None:
    """Through HSV of 8 bits and back. One step of hue is worth six levels, so each rounding is Pillow's."""
    (reds, greens, blues), steps = planes_at(tile, stride), np.int32(turns * 255)
    for place in range(area):
        red, green, blue = np.float32(reds[place]), np.float32(greens[place]), np.float32(blues[place])
        most, least = _larger(red, _larger(green, blue)), _smaller(red, _smaller(green, blue))
        hue = np.float32(np.uint8(_hue(red, green, blue, most, least) + steps)) * np.float32(6)
        saturation = np.int32(np.float64((most - least) / _larger(most, _ONE)) * 255.0)
        depth = most * np.float32(saturation)
        reds[place] = _primary(hue, np.float32(0), most, depth)
        greens[place] = _primary(hue, np.float32(510), most, depth)
        blues[place] = _primary(hue, np.float32(1020), most, depth)


@inlined
def _hue(
    red: np.float32, green: np.float32, blue: np.float32, most: np.float32, least: np.float32
) -> np.int32:
    """From 0 to 255."""
    middle = red + green + blue - most - least
    short = (most - middle) / _larger(most - least, _ONE)
    centre = _ZERO if red == most else np.float32(2) if green == most else np.float32(4)
    behind = blue if red == most else red if green == most else green
    sixths = (centre + _ONE) - short if behind == least else (centre - _ONE) + short
    turns = np.float32(np.float64(sixths) * (1 / 6) + (1.0 if sixths < _ZERO else 0.0))
    return np.int32(np.float64(turns) * 255.0)


@inlined
def _primary(hue: np.float32, own: np.float32, most: np.float32, depth: np.float32) -> np.int32:
    """A channel is full within a sixth of a turn of its own hue, and fades over the next. A sixth is 255."""
    distance = _smaller(abs(hue - own), np.float32(1530) - abs(hue - own))
    faded = _smaller(_larger(distance - _WHITE, _ZERO), _WHITE)
    return np.int32(most - depth * faded * np.float32(1 / 255**2) + _HALF)


@inlined
def _larger(first: np.float32, second: np.float32) -> np.float32:
    """`max` would also look for NaN."""
    return first if first > second else second


@inlined
def _smaller(first: np.float32, second: np.float32) -> np.float32:
    return first if first < second else second


@helper
def jitter_hsv(tile: int, stride: int, channels: int, area: int, edit: Record, scratch: int) -> None:
    """One plane serves as all three."""
    turn, brightening = int(edit["amount"] * 6 * 2**13), int(edit["matrix"][1] * 2**13 + 0.5)
    paling = int(2**12 / max(edit["matrix"][0], 2.0**-11) + 0.5)
    apart, rest = stride if channels == 3 else 0, area % _RUN
    for channel in range(3):  # the last pixels are too few for a vector, so they take a turn in scratch
        copy_run(scratch + channel * _RUN, tile + channel * apart + area - rest, rest)
    for start in range(0, area, _RUN):
        is_whole = start + _RUN <= area
        _jitter_run(
            tile + start if is_whole else scratch, apart if is_whole else _RUN, turn, paling, brightening
        )
    for channel in range(3):
        copy_run(tile + channel * apart + area - rest, scratch + channel * _RUN, rest)


@inlined
def _jitter_run(at: int, apart: int, turn: int, paling: int, brightening: int) -> None:
    red, green, blue = (
        to_int16(_load_pixels(at)),
        to_int16(_load_pixels(at + apart)),
        to_int16(_load_pixels(at + 2 * apart)),
    )
    most, least = clamp(red, clamp(green, blue, _MOST), _MOST), clamp(red, _LEAST, clamp(green, _LEAST, blue))
    span, zero = most - least, red & 0
    hue = (most - red + green + blue - least - least << 4) * (green - blue >> 15 | 1) + _high(
        span << 7, zero + turn
    )
    value = clamp(_high(most << 7, zero + brightening), _LEAST, 255 << 4)
    # The new span is the new value times the new saturation, which stops at 1.
    divisor = clamp(to_int32(most) * paling, (to_int32(span) << 12) + 1, 2**31 - 1)
    growth = to_int16(clamp(to_int32(to_float32(value) * 2.0**21 / to_float32(divisor)), 0, _MOST))
    store(at, _shade(hue, span << 4, value, growth))
    store(at + apart, _shade(hue - (span << 5), span << 4, value, growth))
    store(at + 2 * apart, _shade(hue + (span << 5), span << 4, value, growth))


@inlined
def _shade(hue: Any, side: Any, value: Any, growth: Any) -> Any:
    """A channel is full within one side of its own hue, and fades over the next."""
    distance = _size(hue)
    distance = clamp(distance, _LEAST, _size(side * 6 - distance))
    return to_uint8(value + 8 - _high(clamp(distance - side, 0, side) << 3, growth) >> 4)


@inlined
def _size(signed: Any) -> Any:
    return clamp(signed, signed * -1, _MOST)


@inlined
def _high(one: Any, other: Any) -> Any:
    """The upper half of a product."""
    return to_int16(to_int32(one) * to_int32(other) >> 16)


@helper
def map_by_rule(plane: int, area: int, kind: int, amount: float) -> None:
    """Invert, posterize or solarize, in arithmetic on bytes, which is faster than looking them up."""
    pixels = bytes_at(plane)
    mask = np.uint8(255 << (8 - int(amount)) if kind == Kind.POSTERIZE else 255)
    gain = np.uint8(int(amount) if kind == Kind.SOLARIZE_ADD else 0)
    flip = np.uint8(255 if kind == Kind.INVERT or (kind == Kind.SOLARIZE and amount <= 255) else 0)
    threshold = np.uint8(math.ceil(amount) if kind == Kind.SOLARIZE else 0)
    for place in range(area):
        pixel = pixels[place]
        gained = np.uint8(pixel + gain) if pixel < 128 else pixel
        pixels[place] = (np.uint8(gained ^ flip) if pixel >= threshold else gained) & mask


@helper
def stretch_contrast(plane: int, area: int) -> None:
    pixels, least, most = bytes_at(plane), np.uint8(255), np.uint8(0)
    for place in range(area):
        least, most = min(least, pixels[place]), max(most, pixels[place])
    span = np.int64(most) - np.int64(least)
    if 0 < span < 255:
        scale = 255.0 / span
        for place in range(area):
            pixels[place] = np.int32(np.float64(pixels[place]) * scale - np.float64(least) * scale)


@helper
def equalize(plane: int, area: int, scratch: int) -> None:
    table = bytes_at(scratch)
    set_bytes(scratch + 256, 0, 4 * 1024)
    if not _equalising(table, bytes_at(plane), area, ints_at(scratch + 256)):
        return
    for at in range(plane, plane + area, 4):  # a tile has room for the last four
        first, second = table[load_byte(at)], table[load_byte(at + 1)]
        third, fourth = table[load_byte(at + 2)], table[load_byte(at + 3)]
        store(at, np.uint32(first | second << 8 | third << 16 | fourth << 24))


@inlined
def _equalising(table: Any, pixels: Any, area: int, counts: Any) -> bool:
    """Fill the table, or return False because the plane is to stay as it is."""
    for place in range(area):  # neighbours are often equal, and would wait for each other at one counter
        counts[pixels[place] + 256 * (place & 3)] += 1
    for level in range(256):
        counts[level] += counts[level + 256] + counts[level + 512] + counts[level + 768]
    brightest = 255
    while not counts[brightest]:
        brightest -= 1
    step = (area - counts[brightest]) // 255
    if not step:
        return False
    darker, share = step // 2, 1 / step
    for level in range(brightest + 1):
        table[level] = min(int((darker + 0.5) * share), 255)  # with the half, rounding cannot fall short
        darker += counts[level]
    return True


@helper
def sharpen(out: int, plane: int, height: int, width: int, factor: np.float32) -> None:
    """Blend with Pillow's SMOOTH filter, which leaves the outermost pixels as they are."""
    pixels, results = bytes_at(plane), bytes_at(out)
    for at in range(width + 1, (height - 1) * width - 1):
        around = _three(pixels, at - width) + _three(pixels, at) + _three(pixels, at + width) + 4 * pixels[at]
        smooth = np.uint16(np.uint16(around + 6) * 5042 >> 16)  # divided by 13, and rounded
        results[at] = blended(np.float32(smooth), pixels[at], factor)
    for y in range(height):
        for x in range(0, width, 1 if y == 0 or y == height - 1 else max(width - 1, 1)):
            results[y * width + x] = pixels[y * width + x]


@inlined
def _three(pixels: Any, at: int) -> np.int64:
    return np.int64(pixels[at - 1] + pixels[at] + pixels[at + 1])


@helper
def blur(
    out: int, plane: int, height: int, width: int, sigma: float, across: int, down: int, scratch: int
) -> None:
    """A Gaussian that reflects, with radii under the sides. `scratch` is 4 * width + height + 64 floats."""
    row_weights, column_weights = scratch, scratch + 4 * width
    across, down = _gaussian(row_weights, sigma, across), _gaussian(column_weights, sigma, down)
    row = (column_weights + 4 * (height + width) + 63) & -64
    for y in range(height):
        for x in range(0, width, _RUN):
            total = to_float32(_load_pixels(plane + y * width + x)) * _load_float(column_weights)
            for tap in range(1, down + 1):
                above, below = abs(y - tap), height - 1 - abs(height - 1 - y - tap)
                upper, lower = (
                    _load_pixels(plane + above * width + x),
                    _load_pixels(plane + below * width + x),
                )
                pair = to_float32(to_int32(upper) + to_int32(lower))
                total = total + pair * _load_float(column_weights + 4 * tap)
            store(row + 4 * x, total)
        last = row + 4 * (width - 1)
        for tap in range(4, 4 * across + 1, 4):
            store(row - tap, _load_float(row + tap))
            store(last + tap, _load_float(last - tap))
        for x in range(0, width, _RUN):
            at = row + 4 * x
            total = _load_floats(at) * _load_float(row_weights) + 0.5
            for tap in range(4, 4 * across + 1, 4):
                total = total + (_load_floats(at - tap) + _load_floats(at + tap)) * _load_float(
                    row_weights + tap
                )
            store(out + y * width + x, to_uint8(to_int32(total)))


@helper
def _gaussian(weights: int, sigma: float, radius: int) -> int:
    """Write the weights from the middle outwards. Returns the radius beyond which they do not matter."""
    total = 1.0
    for tap in range(1, radius + 1):
        weight = math.exp(-0.5 * (tap / sigma) ** 2)
        if weight < _NEGLIGIBLE:
            radius = tap - 1
            break
        total += 2 * weight
    for tap in range(radius + 1):
        store(weights + 4 * tap, np.float32(math.exp(-0.5 * (tap / sigma) ** 2) / total))
    return radius
