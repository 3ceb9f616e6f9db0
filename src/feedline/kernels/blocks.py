"""Copy a rectangle of one channel, with any steps, into rows of consecutive bytes."""

from typing import Any

import numpy as np

from feedline.kernels.jit import helper
from feedline.kernels.simd import LANES, load_byte, load_bytes, loader, shuffler, store

_load_pair = loader(np.uint8, 2 * LANES)
_reverse = shuffler(range(LANES - 1, -1, -1))
# Sixteen pixels of one RGB channel span 46 bytes: two loads of 32 that overlap cover them and no more.
_SPAN = 3 * (LANES - 1)
_SECOND_LOAD = _SPAN + 1 - 2 * LANES
_THIRDS = [byte if byte < 2 * LANES else byte - _SECOND_LOAD + 2 * LANES for byte in range(0, _SPAN + 1, 3)]
_thirds, _thirds_reversed = shuffler(_THIRDS), shuffler(reversed(_THIRDS))


@helper
def is_quick(pixel_step: int) -> bool:
    """Whether pixels this far apart are loaded as vectors."""
    return abs(pixel_step) == 1 or abs(pixel_step) == 3


@helper
def _load_pixels(address: int, step: int) -> Any:
    """`LANES` pixels, `step` bytes apart. LLVM lifts the choice out of the caller's loops."""
    if step == 1:
        return load_bytes(address)
    if step == -1:
        pixels = load_bytes(address - (LANES - 1))
        return _reverse(pixels, pixels)
    if step == 3:
        return _thirds(_load_pair(address), _load_pair(address + _SECOND_LOAD))
    return _thirds_reversed(_load_pair(address - _SPAN), _load_pair(address - _SPAN + _SECOND_LOAD))


@helper
def copy_block(
    source: int, row_step: int, pixel_step: int, target: int, target_step: int, height: int, width: int
) -> None:
    if width < LANES or not is_quick(pixel_step):
        for y in range(height):
            for x in range(width):
                store(target + y * target_step + x, load_byte(source + y * row_step + x * pixel_step))
        return
    last = width - LANES  # the last vector of a row overlaps the one before it
    for y in range(height):
        row, target_row = source + y * row_step, target + y * target_step
        for x in range(0, last, LANES):
            store(target_row + x, _load_pixels(row + x * pixel_step, pixel_step))
        store(target_row + last, _load_pixels(row + last * pixel_step, pixel_step))
