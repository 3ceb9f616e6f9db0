"""The weights of a resize along one axis. The arithmetic is Pillow's, step for step, so the pixels are too."""

import math

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined

FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
"""A filter's number is also its radius."""
_NEAREST, _BILINEAR, _BICUBIC, _LANCZOS = range(4)
FRACTION_BITS = 22


@helper
def reach(radius: int, old: int, new: int, first: int, count: int) -> tuple[int, int]:
    """The start and length of a run of inputs that holds all those of `count` outputs from `first`."""
    scale = old / new
    support = radius * max(scale, 1.0) + 1
    start = max(int(first * scale - support), 0)
    return start, min(int((first + count) * scale + support) + 1, old) - start


@helper
def most_taps(radius: int, old: int, new: int) -> int:
    return 2 * math.ceil(radius * max(old / new, 1.0)) + 1


@helper
def fill_taps(taps: Array, exact: Array, radius: int, old: int, new: int, first: int, count: int) -> None:
    """For each of `count` outputs from `first`: its first input, how many inputs it has, and their weights."""
    scale = old / new
    if radius == _NEAREST:
        centre = scale * 0.5
        for output in range(first + count):
            place = np.uint64(3 * max(output - first, 0))
            taps[place], taps[place + np.uint64(1)] = min(int(centre), old - 1), 1
            taps[place + np.uint64(2)] = 1 << FRACTION_BITS
            centre += scale  # a product would round differently
        return
    at = 0
    for output in range(first, first + count):
        start, length, total = weigh(exact, radius, old, scale, output)
        taps[np.uint64(at)], taps[np.uint64(at + 1)] = start, length
        for tap in range(length):
            taps[np.uint64(at + 2 + tap)] = fixed_point(exact[np.uint64(tap)] / total)
        at += 2 + length


@inlined
def weigh(weights: Array, radius: int, old: int, scale: float, output: int) -> tuple[int, int, float]:
    """Write one output's weights. Returns its first input, how many it has, and the weights' sum."""
    support, narrowing = radius * max(scale, 1.0), 1.0 / max(scale, 1.0)
    centre = (output + 0.5) * scale
    start = max(int(centre - support + 0.5), 0)
    length = min(int(centre + support + 0.5), old) - start
    total = 0.0
    for tap in range(length):
        weights[np.uint64(tap)] = weight = _weight(radius, (tap + start - centre + 0.5) * narrowing)
        total += weight
    return start, length, total


@inlined
def fixed_point(weight: float) -> int:
    return int(weight * (1 << FRACTION_BITS) + math.copysign(0.5, weight))


@helper
def _weight(radius: int, offset: float) -> float:
    distance = abs(offset)
    if distance >= radius:
        return 0.0
    if radius == _BILINEAR:
        return 1.0 - distance
    if radius == _BICUBIC:
        if distance < 1.0:
            return (1.5 * distance - 2.5) * distance * distance + 1
        return (((distance - 5) * distance + 8) * distance - 4) * -0.5
    near, far = distance * math.pi, distance / 3 * math.pi
    return math.sin(near) / near * (math.sin(far) / far) if distance else 1.0
