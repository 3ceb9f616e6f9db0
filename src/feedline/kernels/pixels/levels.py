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
def map_by_table(plane: int, area: int, kind: int, scratch: int) -> None:
    """Equalize, or stretch the contrast."""
    pixels, table = bytes_at(plane), bytes_at(scratch)
    if kind == Kind.EQUALIZE:
        set_bytes(scratch + 256, 0, 4 * 1024)
        changes = _equalising(table, pixels, area, ints_at(scratch + 256))
    else:
        changes = _stretching(table, pixels, area)
    for at in range(plane, plane + area if changes else plane, 4):  # a tile has room for the last four
        first, second = table[load_byte(at)], table[load_byte(at + 1)]
        third, fourth = table[load_byte(at + 2)], table[load_byte(at + 3)]
        store(at, np.uint32(first | second << 8 | third << 16 | fourth << 24))


# Each of these fills the table, unless it returns False because the plane is to stay as it is.


@inlined
def _stretching(table: Any, pixels: Any, area: int) -> bool:
    least, most = np.uint8(255), np.uint8(0)
    for place in range(area):
        least, most = min(least, pixels[place]), max(most, pixels[place])
    span = np.int64(most) - np.int64(least)
    if span == 0 or span == 255:
        return False
    scale = 255.0 / span
    for level in range(256):
        table[level] = np.int32(level * scale - np.float64(least) * scale)
    return True


@inlined
def _equalising(table: Any, pixels: Any, area: int, counts: Any) -> bool:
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
