"""Changing the colours of a tile in place, with Pillow's arithmetic.

A tile is the address of 1 or 3 planes of bytes, `stride` apart. LLVM vectorises the loops over a plane.
"""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined, kernel
from feedline.kernels.simd.pointers import bytes_at

_ZERO, _HALF, _ONE, _WHITE = np.float32(0), np.float32(0.5), np.float32(1), np.float32(255)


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
