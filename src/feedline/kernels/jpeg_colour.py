"""From rows of Y, Cb and Cr samples to rows of pixels, rounding as libjpeg does.

Each function works in whole runs, so it reads and writes up to `RUN` samples too many.
"""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.checked import reader, write
from feedline.kernels.jit import helper, inlined
from feedline.kernels.simd import clamp, converter

RUN = 32
_read = reader(RUN)
_to_bytes, _to_shorts, _to_words = converter(np.uint8), converter(np.int16), converter(np.int32)


@helper
def widen(planes: Array, near: int, far: int, count: int, out: int) -> None:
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
def blend(planes: Array, near: int, far: int, count: int, out: int, bias: int) -> None:
    """For chroma of full width and half height."""
    for x in range(0, count, RUN):
        write(planes, out + x, _to_bytes(_mix(planes, near + x, far + x) + bias >> 2))


@inlined
def _mix(planes: Array, near: int, far: int) -> Any:
    return _to_shorts(_read(planes, near)) * 3 + _to_shorts(_read(planes, far))


@helper
def convert(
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
def copy(planes: Array, luma: int, count: int, out: Array, at: int) -> None:
    for x in range(0, count, RUN):
        write(out, at + x, _read(planes, luma + x))
