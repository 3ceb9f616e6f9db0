"""Edits that map each level of a plane of bytes to another: by a rule, or by a look-up table."""

import math
from typing import Any

import numpy as np

from feedline.kernels.jit import helper, inlined
from feedline.kernels.pixels.edits import Kind
from feedline.kernels.simd.pointers import bytes_at, ints_at
from feedline.kernels.simd.vectors import load_byte, set_bytes, store

SCRATCH_BYTES = 256 + 4 * 1024
"""The table, then four histograms."""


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
