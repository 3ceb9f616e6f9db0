"""Changing the colours of a tile in place, with Pillow's arithmetic.

A tile is the address of 1 or 3 planes of bytes, `stride` apart. LLVM vectorises the loops over a plane.
"""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined, kernel
from feedline.kernels.simd import load_byte, store

_ZERO, _HALF, _ONE, _WHITE = np.float32(0), np.float32(0.5), np.float32(1), np.float32(255)


@inlined
def level(value: np.float32) -> np.uint8:
    """Clipped, then rounded down."""
    value = value if value > _ZERO else _ZERO
    return np.uint8(np.int32(value if value < _WHITE else _WHITE))


@inlined
def blended(base: np.float32, pixel: np.uint8, factor: np.float32) -> np.uint8:
    return level(base + factor * (np.float32(pixel) - base))


@inlined
def _luma(red: int, stride: int) -> np.int32:
    """ITU-R 601, in 16 bits of fixed point."""
    total = load_byte(red) * 19595 + load_byte(red + stride) * 38470 + load_byte(red + 2 * stride) * 7471
    return np.int32((total + 0x8000) >> 16)


@kernel
def to_grey(out: int, views: Array) -> None:
    """The luma of RGB views of one size, one after another at `out`."""
    for sample in range(len(views)):
        view = views[sample]
        width, pixel_step, channel_step = view["width"], view["pixel_step"], view["channel_step"]
        for y in range(view["height"]):
            row = view["address"] + y * view["row_step"]
            if pixel_step == 3 and channel_step == 1:  # constant steps let the loop vectorise
                for x in range(width):
                    store(out + x, np.uint8(_luma(row + 3 * x, 1)))
            else:
                for x in range(width):
                    store(out + x, np.uint8(_luma(row + x * pixel_step, channel_step)))
            out += width


@helper
def mean_grey(tile: int, stride: int, channels: int, area: int) -> int:
    total = 0
    if channels == 3:
        for place in range(area):
            total += int(_luma(tile + place, stride))
    else:
        for place in range(area):
            total += np.int64(load_byte(tile + place))
    return int(total / area + 0.5)


@helper
def blend_with_level(plane: int, area: int, base: np.float32, factor: np.float32) -> None:
    for place in range(area):
        store(plane + place, blended(base, load_byte(plane + place), factor))


@helper
def blend_with_grey(tile: int, stride: int, area: int, factor: np.float32) -> None:
    for place in range(area):
        red, green, blue = tile + place, tile + stride + place, tile + 2 * stride + place
        grey, pixel = np.float32(_luma(red, stride)), (load_byte(red), load_byte(green), load_byte(blue))
        store(red, blended(grey, pixel[0], factor))
        store(green, blended(grey, pixel[1], factor))
        store(blue, blended(grey, pixel[2], factor))


@helper
def turn_hue(tile: int, stride: int, area: int, turns: float) -> None:
    """Through HSV of 8 bits and back. One step of hue is worth six levels, so each rounding is Pillow's."""
    steps = np.int32(turns * 255)
    for place in range(area):
        red = np.float32(load_byte(tile + place))
        green = np.float32(load_byte(tile + stride + place))
        blue = np.float32(load_byte(tile + 2 * stride + place))
        most, least = _larger(red, _larger(green, blue)), _smaller(red, _smaller(green, blue))
        hue = np.float32(np.int32((_hue(red, green, blue, most, least) + steps) & 255)) * np.float32(6)
        saturation = np.int32(np.float64((most - least) / _larger(most, _ONE)) * 255.0)
        depth = most * np.float32(saturation)
        store(tile + place, _primary(hue, np.float32(0), most, depth))
        store(tile + stride + place, _primary(hue, np.float32(510), most, depth))
        store(tile + 2 * stride + place, _primary(hue, np.float32(1020), most, depth))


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
def _primary(hue: np.float32, own: np.float32, most: np.float32, depth: np.float32) -> np.uint8:
    """A channel is full within a sixth of a turn of its own hue, and fades over the next. A sixth is 255."""
    distance = _smaller(abs(hue - own), np.float32(1530) - abs(hue - own))
    faded = _smaller(_larger(distance - _WHITE, _ZERO), _WHITE)
    return np.uint8(np.int32(most - depth * faded * np.float32(1 / 255**2) + _HALF))


@inlined
def _larger(first: np.float32, second: np.float32) -> np.float32:
    """`max` would also look for NaN."""
    return first if first > second else second


@inlined
def _smaller(first: np.float32, second: np.float32) -> np.float32:
    return first if first < second else second
