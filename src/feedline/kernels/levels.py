"""Edits that are a look-up table for each plane of bytes."""

import numpy as np

from feedline.kernels.edits import Kind
from feedline.kernels.jit import helper, inlined
from feedline.kernels.simd import load_byte, loader, set_bytes, store

SCRATCH_BYTES = 256 + 4 * 1024
"""The table, then four histograms."""

_load_count = loader(np.int32)


@helper
def map_levels(plane: int, area: int, kind: int, amount: float, table: int) -> None:
    if kind == Kind.EQUALIZE:
        changes = _equalising(table, plane, area)
    elif kind == Kind.AUTOCONTRAST:
        changes = _stretching(table, plane, area)
    else:
        changes = _fixed(table, kind, amount)
    if changes:
        _look_up(plane, area, table)


@inlined
def _look_up(plane: int, area: int, table: int) -> None:
    """Four at a time, for which a tile has room. Unrolled, the loop is not turned into slow gathers."""
    for at in range(plane, plane + area, 4):
        first, second = load_byte(table + load_byte(at)), load_byte(table + load_byte(at + 1))
        third, fourth = load_byte(table + load_byte(at + 2)), load_byte(table + load_byte(at + 3))
        store(at, first)
        store(at + 1, second)
        store(at + 2, third)
        store(at + 3, fourth)


# Each of these fills the table, unless it returns False because the plane is to stay as it is.


@inlined
def _fixed(table: int, kind: int, amount: float) -> bool:
    mask = 255 << (8 - int(amount)) if kind == Kind.POSTERIZE else 255
    gain = int(amount) if kind == Kind.SOLARIZE_ADD else 0
    threshold = amount if kind == Kind.SOLARIZE else 0.0 if kind == Kind.INVERT else 256.0
    for level in range(256):
        kept = min(level + gain, 255) if level < 128 else level
        store(table + level, np.uint8((kept if level < threshold else 255 - level) & mask))
    return True


@inlined
def _stretching(table: int, plane: int, area: int) -> bool:
    least, most = np.uint8(255), np.uint8(0)
    for place in range(area):
        least, most = min(least, load_byte(plane + place)), max(most, load_byte(plane + place))
    span = np.int64(most) - np.int64(least)
    if span in (0, 255):
        return False
    scale = 255.0 / span
    for level in range(256):
        store(table + level, np.uint8(np.int32(level * scale - np.float64(least) * scale)))
    return True


@inlined
def _equalising(table: int, plane: int, area: int) -> bool:
    counts = table + 256
    set_bytes(counts, 0, 4 * 1024)
    for place in range(area):  # neighbours are often equal, and would wait for each other at one counter
        counter = counts + 16 * np.int64(load_byte(plane + place)) + 4 * (place & 3)
        store(counter, np.int32(_load_count(counter) + 1))
    brightest = 255
    while not _count(counts, brightest):
        brightest -= 1
    step = (area - _count(counts, brightest)) // 255
    if not step:
        return False
    darker, share = step // 2 + 0.5, 1 / step  # with the half, rounding never crosses a whole number
    for level in range(brightest + 1):
        store(table + level, np.uint8(min(int(darker * share), 255)))
        darker += _count(counts, level)
    return True


@inlined
def _count(counts: int, level: int) -> int:
    at = counts + 16 * level
    return int(_load_count(at) + _load_count(at + 4) + _load_count(at + 8) + _load_count(at + 12))
