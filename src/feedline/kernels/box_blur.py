"""Pillow's box blur, bit for bit. Three passes of it in each direction are Pillow's Gaussian blur.

A box's radius need not be whole: the pixel just beyond each end has a part of the weight. Edges repeat.
"""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined, no_alloc
from feedline.kernels.simd import address_of, load_byte, make_loader, store, to_int16, to_int32, to_uint8

MAX_RADIUS = 24
"""The time grows with the radius, while Pillow's running sum does not."""
MARGIN = 32
"""The bytes before and after each row, which hold its repeated edges and take what a vector overruns."""
_RUN = 32  # pixels in a vector
_load_run = make_loader(np.uint8, _RUN)


@no_alloc
def blur(planes: Array, spare: Array, x_radius: float, y_radius: float, passes: int) -> None:
    """Blur CHW planes in place. Their rows include both `MARGIN`s, and `spare` is one more such plane."""
    channels, height, step = planes.shape
    width = step - 2 * MARGIN
    for channel in range(channels):
        source, target = address_of(planes[channel]) + MARGIN, address_of(spare) + MARGIN
        for number in range(2 * passes):
            is_across = number < passes
            _blur_once(target, source, height, width, step, x_radius if is_across else y_radius, is_across)
            source, target = target, source


@helper
def _blur_once(
    target: int, source: int, height: int, width: int, step: int, radius: float, is_across: bool
) -> None:
    whole = int(radius)
    weight = int(np.float32(1 << 24) / (np.float32(radius) * np.float32(2) + np.float32(1)))
    end_weight = ((1 << 24) - (2 * whole + 1) * weight) // 2
    if is_across:
        for row in range(source, source + height * step, step):
            for tap in range(1, whole + 2):
                store(row - tap, load_byte(row))
                store(row + width - 1 + tap, load_byte(row + width - 1))
    for y in range(height):
        row = source + y * step
        # The steps to a pixel's neighbours, and how many there are before the edge repeats.
        stride, before, after = (1, MARGIN, MARGIN) if is_across else (step, y, height - 1 - y)
        first, last = row - min(whole + 1, before) * stride, row + min(whole + 1, after) * stride
        for x in range(0, width, _RUN):
            total = to_int16(_load_run(row + x))
            for tap in range(1, whole + 1):
                total = total + _sum_two(
                    row + x - min(tap, before) * stride, row + x + min(tap, after) * stride
                )
            weighted = to_int32(total) * weight + to_int32(_sum_two(first + x, last + x)) * end_weight
            store(target + y * step + x, to_uint8(weighted + (1 << 23) >> 24))


@inlined
def _sum_two(first: int, second: int) -> Any:
    return to_int16(_load_run(first)) + to_int16(_load_run(second))
