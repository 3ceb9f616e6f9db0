"""YOLO's jitter of hue, saturation and value, in 16-bit fixed point. It is within a level of exact arithmetic.

Hue is never made an angle. It is the way round the hexagon of colours, whose side is the span from a pixel's
least channel to its greatest, counted from red in sixteenths of a level.
"""

from typing import Any

import numpy as np

from feedline.kernels.jit import helper, inlined
from feedline.kernels.simd.pointers import copy_run
from feedline.kernels.simd.vectors import clamp, converter, loader, store

_RUN = 32
_load = loader(np.uint8, _RUN)
_to_bytes, _to_shorts = converter(np.uint8), converter(np.int16)
_to_words, _to_floats = converter(np.int32), converter(np.float32)
_LEAST, _MOST = -(2**15), 2**15 - 1


@helper
def jitter_hsv(tile: int, stride: int, channels: int, area: int, edit: Any, scratch: int) -> None:
    """One plane serves as all three."""
    turn, brightening = int(edit["amount"] * 6 * 2**13), int(edit["matrix"][1] * 2**13 + 0.5)
    paling = int(2**12 / max(edit["matrix"][0], 2.0**-11) + 0.5)
    apart, rest = stride if channels == 3 else 0, area % _RUN
    for channel in range(3):  # the last pixels are too few for a vector, so they take a turn in scratch
        copy_run(scratch + channel * _RUN, tile + channel * apart + area - rest, rest)
    for start in range(0, area, _RUN):
        is_whole = start + _RUN <= area
        _jitter_run(
            tile + start if is_whole else scratch, apart if is_whole else _RUN, turn, paling, brightening
        )
    for channel in range(3):
        copy_run(tile + channel * apart + area - rest, scratch + channel * _RUN, rest)


@inlined
def _jitter_run(at: int, apart: int, turn: int, paling: int, brightening: int) -> None:
    red, green, blue = _to_shorts(_load(at)), _to_shorts(_load(at + apart)), _to_shorts(_load(at + 2 * apart))
    most, least = clamp(red, clamp(green, blue, _MOST), _MOST), clamp(red, _LEAST, clamp(green, _LEAST, blue))
    span, zero = most - least, red & 0
    hue = (most - red + green + blue - least - least << 4) * (green - blue >> 15 | 1) + _high(
        span << 7, zero + turn
    )
    value = clamp(_high(most << 7, zero + brightening), _LEAST, 255 << 4)
    # The new span is the new value times the new saturation, which stops at 1.
    divisor = clamp(_to_words(most) * paling, (_to_words(span) << 12) + 1, 2**31 - 1)
    growth = _to_shorts(clamp(_to_words(_to_floats(value) * 2.0**21 / _to_floats(divisor)), 0, _MOST))
    store(at, _shade(hue, span << 4, value, growth))
    store(at + apart, _shade(hue - (span << 5), span << 4, value, growth))
    store(at + 2 * apart, _shade(hue + (span << 5), span << 4, value, growth))


@inlined
def _shade(hue: Any, side: Any, value: Any, growth: Any) -> Any:
    """A channel is full within one side of its own hue, and fades over the next."""
    distance = _size(hue)
    distance = clamp(distance, _LEAST, _size(side * 6 - distance))
    return _to_bytes(value + 8 - _high(clamp(distance - side, 0, side) << 3, growth) >> 4)


@inlined
def _size(signed: Any) -> Any:
    return clamp(signed, signed * -1, _MOST)


@inlined
def _high(one: Any, other: Any) -> Any:
    """The upper half of a product."""
    return _to_shorts(_to_words(one) * _to_words(other) >> 16)
