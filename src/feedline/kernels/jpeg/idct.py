"""From coefficients to samples, with the arithmetic of libjpeg's accurate integer method.

Blocks are transformed in groups, one block to a vector lane, so nothing is transposed. In a group each
column of coefficients is four vectors, and a lane holds two coefficients that are multiplied and summed in
one step.
"""

from typing import Any

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined
from feedline.kernels.jpeg.headers import Record
from feedline.kernels.simd.checked import reader, write
from feedline.kernels.simd.vectors import LANES, any_set, clamp, dot_pairs, reinterpreter, shuffler, splat

BLOCKS = LANES
_PAIRS = 2 * BLOCKS  # int16 in a vector
GROUP = 64 * BLOCKS  # int16 in a group

_PAIRED = (0, 4, 2, 6, 1, 3, 5, 7)  # the order of the eight inputs to a transform
_ZIGZAG = sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[0] if sum(at) % 2 else at[1]))
_PLACES = np.array([8 * column + _PAIRED.index(row) for row, column in _ZIGZAG], np.uint16)
SLOTS = _PLACES // 2 * _PAIRS + _PLACES % 2
"""Where in a group each coefficient of its first block lies, in the order of the scan."""

# What libjpeg's butterflies come to, in units of 2**-13: the weights of a pair of inputs in a sum.
_WEIGHTS = np.array(
    [
        [8192, 8192, 8192, -8192, 10703, 4433, 4433, -10704],  # inputs 0 and 4 twice, then 2 and 6 twice
        [11363, 9633, 6437, 2260, 9633, -2259, -11362, -6436],  # the odd inputs, for outputs 0 and 1
        [6437, -11362, 2261, 9633, 2260, -6436, 9633, -11363],  # and for outputs 2 and 3
    ],
    np.int16,
).ravel()

IDCT = np.dtype(
    [
        ("between", np.int16, GROUP),  # the two passes
        ("scales", np.int16, 3 * 64),  # each component's quantisers
        ("weights", np.int16, 32),  # as constants, LLVM would turn some into shifts and do worse
    ]
)

_read_two, _read_pairs = reader(2), reader(_PAIRS)
_repeat = shuffler([0, 1] * BLOCKS)
_interleave = shuffler(lane + half for lane in range(BLOCKS) for half in (0, BLOCKS))
_odd_lanes = shuffler(lane + half for lane in range(1, _PAIRS, 2) for half in (0, _PAIRS))
_as_pairs, _as_words = reinterpreter(np.int16), reinterpreter(np.int32)


@helper
def read_scales(idct: Record, component: int, content: Array, at: int) -> None:
    """Take a component's quantisation table from a file."""
    wide = content[at] >> 4
    for step in range(64):
        scale = (
            content[at + 1 + 2 * step] << 8 | content[at + 2 + 2 * step] if wide else content[at + 1 + step]
        )
        idct.scales[64 * component + _PLACES[step]] = scale
    for weight in range(len(_WEIGHTS)):
        idct.weights[weight] = _WEIGHTS[weight]


@helper
def transform(
    idct: Record, coefficients: Array, group: int, component: int, planes: Array, at: int, stride: int
) -> bool:
    """Write the blocks of the group that starts at `group` side by side in `planes`, and zero the group.

    False if a value is so large that libjpeg-turbo's 16-bit sums might overflow. No picture encodes to such.
    """
    between, excess = idct.between, splat(np.int32(0))
    for pair in range(4):  # two columns at a time, whose results are a pair of inputs to each row
        left = _column(idct, coefficients, group, component, _PAIRED[2 * pair])
        right = _column(idct, coefficients, group, component, _PAIRED[2 * pair + 1])
        for row in range(8):
            excess = excess | left[row] + (1 << 25) | right[row] + (1 << 25)
            write(between, (4 * row + pair) * _PAIRS, _high_halves(left[row] << 5, right[row] << 5))

    for row in range(8):
        start = 4 * _PAIRS * row
        x0, x1, x2, x3, x4, x5, x6, x7 = _outputs(
            idct.weights,
            _read_pairs(between, start),
            _read_pairs(between, start + _PAIRS),
            _read_pairs(between, start + 2 * _PAIRS),
            _read_pairs(between, start + 3 * _PAIRS),
            int64((128 << 18) + (1 << 17)),
        )
        write(planes, at + row * stride, _interleave(_samples(x0, x1, x2, x3), _samples(x4, x5, x6, x7)))
    return not any_set(excess >> 26)


@inlined
def _column(idct: Record, coefficients: Array, group: int, component: int, column: int) -> Any:
    start, scale = group + 4 * _PAIRS * column, 64 * component + 8 * column
    return _outputs(
        idct.weights,
        _take(coefficients, start, idct.scales, scale),
        _take(coefficients, start + _PAIRS, idct.scales, scale + 2),
        _take(coefficients, start + 2 * _PAIRS, idct.scales, scale + 4),
        _take(coefficients, start + 3 * _PAIRS, idct.scales, scale + 6),
        int64(1 << 10),
    )


@inlined
def _take(coefficients: Array, at: int, scales: Array, scale: int) -> Any:
    pairs, two = _read_pairs(coefficients, at), _read_two(scales, scale)
    write(coefficients, at, pairs & 0)
    return pairs * _repeat(two, two)


@inlined
def _outputs(weights: Array, in04: Any, in26: Any, in13: Any, in57: Any, bias: int) -> Any:
    """The eight outputs of a transform."""
    total, difference = _weigh(in04, weights, 0) + bias, _weigh(in04, weights, 1) + bias
    outer, inner = _weigh(in26, weights, 2), _weigh(in26, weights, 3)
    e0, e1, e2, e3 = total + outer, difference + inner, difference - inner, total - outer
    o0 = _weigh(in13, weights, 4) + _weigh(in57, weights, 5)
    o1 = _weigh(in13, weights, 6) + _weigh(in57, weights, 7)
    o2 = _weigh(in13, weights, 8) + _weigh(in57, weights, 9)
    o3 = _weigh(in13, weights, 10) + _weigh(in57, weights, 11)
    return e0 + o0, e1 + o1, e2 + o2, e3 + o3, e3 - o3, e2 - o2, e1 - o1, e0 - o0


@inlined
def _weigh(pairs: Any, weights: Array, number: int) -> Any:
    two = _read_two(weights, 2 * number)
    return dot_pairs(pairs, _repeat(two, two))


@inlined
def _high_halves(first: Any, second: Any) -> Any:
    return _odd_lanes(_as_pairs(first), _as_pairs(second))


@inlined
def _samples(a: Any, b: Any, c: Any, d: Any) -> Any:
    """Four outputs of the second pass, as the four bytes of each lane."""
    return _as_words(clamp(_high_halves(a, c) >> 2, 0, 255) | clamp(_high_halves(b, d) >> 2, 0, 255) << 8)
