"""Small convolutions from one plane of bytes to another. Both have room for a vector past their end."""

import math
from typing import Any

import numpy as np

from feedline.kernels.jit import helper, inlined
from feedline.kernels.pixels.colour import blended
from feedline.kernels.simd.pointers import bytes_at
from feedline.kernels.simd.vectors import converter, loader, store

_RUN = 32
_NEGLIGIBLE = 2e-5  # of the whole weight: dropping such tails moves a pixel by under 0.02 of a level

_load_pixels, _load_floats = loader(np.uint8, _RUN), loader(np.float32, _RUN)
_load_float = loader(np.float32)
_to_bytes, _to_ints, _to_floats = converter(np.uint8), converter(np.int32), converter(np.float32)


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
            total = _to_floats(_load_pixels(plane + y * width + x)) * _load_float(column_weights)
            for tap in range(1, down + 1):
                above, below = abs(y - tap), height - 1 - abs(height - 1 - y - tap)
                upper, lower = (
                    _load_pixels(plane + above * width + x),
                    _load_pixels(plane + below * width + x),
                )
                pair = _to_floats(_to_ints(upper) + _to_ints(lower))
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
            store(out + y * width + x, _to_bytes(_to_ints(total)))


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
