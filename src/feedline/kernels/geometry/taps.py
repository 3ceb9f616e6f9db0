"""The weights of a resize along one axis. The arithmetic is Pillow's, step for step, so the pixels are too."""

import math

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined

FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
"""A filter's number is also its radius."""
_NEAREST, _BILINEAR, _BICUBIC, _LANCZOS = range(4)
FRACTION_BITS, LOW_BITS = 22, 15
_LOW = (1 << LOW_BITS) - 1


@helper
def reach(radius: int, old: int, new: int, first: int, count: int) -> tuple[int, int]:
    """The start and length of a run of inputs that holds all those of `count` outputs from `first`."""
    scale = old / new
    support = radius * max(scale, 1.0) + 1
    start = max(int(first * scale - support), 0)
    return start, min(int((first + count) * scale + support) + 1, old) - start


@helper
def most_taps(radius: int, old: int, new: int) -> int:
    """Rounded up to pairs."""
    return 2 * math.ceil(radius * max(old / new, 1.0)) + 2


@helper
def fill_taps(taps: Array, exact: Array, radius: int, old: int, new: int, first: int, count: int) -> int:
    """For each of `count` outputs from `first`: its first input, then `most_taps` weights, the last of them 0.

    Each two weights are four int16, for `dot_pairs`: the `LOW_BITS` of both, then the rest of both.
    Returns how many weights are needed. That is 2 only if they always add up to 1, and otherwise 3 or more.
    For the nearest pixel there are only the inputs.
    """
    scale, needed = old / new, 2
    if radius == _NEAREST:
        centre = scale * 0.5
        for output in range(first + count):
            taps[np.uint64(max(output - first, 0))] = min(int(centre), old - 1)
            centre += scale  # a product would round differently
        return 1
    most = most_taps(radius, old, new)
    for output in range(count):
        start, length, total = weigh(exact, radius, old, scale, first + output)
        at = output * (1 + most)
        taps[np.uint64(at)] = start
        for tap in range(most - 2, -1, -2):
            one = fixed_point(exact[np.uint64(tap)] / total) if tap < length else 0
            other = fixed_point(exact[np.uint64(tap + 1)] / total) if tap + 1 < length else 0
            taps[np.uint64(at + 1 + tap)] = one & _LOW | (other & _LOW) << 16
            taps[np.uint64(at + 2 + tap)] = one >> LOW_BITS & 0xFFFF | other >> LOW_BITS << 16
        needed = max(needed, length, 2 if min(one, other) >= 0 and one + other == 1 << FRACTION_BITS else 3)
    return needed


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
