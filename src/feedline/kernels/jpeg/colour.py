"""From rows of Y, Cb and Cr samples to rows of pixels, rounding as libjpeg does.

Each function works in whole runs, so it reads and writes up to `RUN` samples too many.
"""

from typing import Any

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined
from feedline.kernels.jpeg.headers import Record
from feedline.kernels.jpeg.read import ROWS
from feedline.kernels.simd.checked import reader, write
from feedline.kernels.simd.vectors import clamp, converter

RUN = 32
RING = 16 * (ROWS + 4)  # rows of each component's samples in scratch: those just read, and the ones before
MARGIN = 64  # bytes before each of those rows; twice as many follow it

_read = reader(RUN)
_to_bytes, _to_shorts, _to_words = converter(np.uint8), converter(np.int16), converter(np.int32)


@inlined
def row_start(job: Record, component: int, y: int) -> int:
    """Where in scratch a row of samples lies. Component 3 is two rows for upsampled chroma."""
    return (component * RING + y % RING) * job.stride + MARGIN  # type: ignore[no-any-return]


@helper
def write_rows(job: Record, header: Record, mcu_row: int, first: int, planes: Array, out: Array) -> int:
    """Write the window's rows from `first` on, as far as a row of MCUs allows. Returns the next row."""
    width, left = job.right - job.left, job.left - 8 * header.across * job.first_column
    if header.across == 2:  # beyond the picture's edge, the outermost sample repeats
        edge = min((header.width + 1) // 2 - 8 * job.first_column, 8 * job.columns)
        for row in range(16):
            start = row_start(job, 1 + row // 8, 8 * mcu_row + row % 8)
            planes[start - 1], planes[start + edge] = planes[start], planes[start + edge - 1]

    beyond = job.bottom
    if mcu_row < job.last_row:  # at half height, the last row needs chroma from the next MCUs
        beyond = min(beyond, 8 * header.down * (mcu_row + 1) + 1 - header.down)
    for y in range(first, beyond):
        luma, at = row_start(job, 0, y) + left, job.out + (y - job.top) * job.row_step
        if header.components == 1:
            _copy(planes, luma, width, out, at)
            continue
        blue = red = int64(0)
        for component in range(1, 3):
            near, far = row_start(job, component, y >> header.down - 1), -1
            if header.down == 2:
                neighbour = (y >> 1) + (1 if y & 1 else -1)
                far = row_start(job, component, min(max(neighbour, 0), (header.height - 1) // 2))
            line = row_start(job, 3, component - 1)
            if header.across == 2:
                _widen(planes, near + left // 2, far + left // 2 if far > 0 else -1, width // 2 + 1, line)
                line += left & 1
            elif header.down == 2:
                _blend(planes, near + left, far + left, width, line, 1 + (y & 1))
            else:
                line = near + left
            blue, red = red, line
        _convert(planes, luma, blue, red, width, out, at, job.channel_step)
    return max(first, beyond)


@helper
def _widen(planes: Array, near: int, far: int, count: int, out: int) -> None:
    """Two samples for each of `count`, mixed 3 to 1 with their neighbours and with the row `far`.

    `far` is -1 where chroma has the picture's full height.
    """
    left_bias, right_bias = (4, 8) if far < 0 else (8, 7)
    far = near if far < 0 else far
    for x in range(0, count, RUN):
        centre = _mix(planes, near + x, far + x) * 3
        left = centre + _mix(planes, near + x - 1, far + x - 1) + left_bias >> 4
        right = centre + _mix(planes, near + x + 1, far + x + 1) + right_bias >> 4
        write(planes, out + 2 * x, left | right << 8)


@helper
def _blend(planes: Array, near: int, far: int, count: int, out: int, bias: int) -> None:
    """For chroma of full width and half height."""
    for x in range(0, count, RUN):
        write(planes, out + x, _to_bytes(_mix(planes, near + x, far + x) + bias >> 2))


@inlined
def _mix(planes: Array, near: int, far: int) -> Any:
    return _to_shorts(_read(planes, near)) * 3 + _to_shorts(_read(planes, far))


@helper
def _convert(
    planes: Array, luma: int, blue: int, red: int, count: int, out: Array, at: int, step: int
) -> None:
    """Red, green and blue, `step` apart. For a step of 0, the grey that Pillow would make of them."""
    for x in range(0, count, RUN):
        y = _to_shorts(_read(planes, luma + x))
        cb, cr = _to_shorts(_read(planes, blue + x)) - 128, _to_shorts(_read(planes, red + x)) - 128
        # In 65536ths the weights are 91881, -22554 and -46802, and 116130: less whole numbers, they fit int16.
        r = clamp(y + cr + _rounded(cr, 26345), 0, 255)
        g = clamp(y - cr + _to_shorts(_to_words(cb) * -22554 + _to_words(cr) * 18734 + 32768 >> 16), 0, 255)
        b = clamp(y + cb + cb + _rounded(cb, -14942), 0, 255)
        if step:
            write(out, at + x, _to_bytes(r))
            write(out, at + step + x, _to_bytes(g))
            write(out, at + 2 * step + x, _to_bytes(b))
        else:
            grey = _to_words(r) * 19595 + _to_words(g) * 38470 + _to_words(b) * 7471 + 32768 >> 16
            write(out, at + x, _to_bytes(grey))


@inlined
def _rounded(chroma: Any, weight: int) -> Any:
    """`chroma * weight / 65536`, by way of the high half of a 16-bit product."""
    return _to_shorts(_to_words(chroma + chroma) * weight >> 16) + 1 >> 1


@helper
def _copy(planes: Array, luma: int, count: int, out: Array, at: int) -> None:
    for x in range(0, count, RUN):
        write(out, at + x, _read(planes, luma + x))
