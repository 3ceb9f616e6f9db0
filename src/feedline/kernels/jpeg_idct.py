"""From coefficients to samples, with the arithmetic of libjpeg's accurate integer method.

Blocks are transformed in groups, one block to a vector lane, so nothing is transposed. In a group each
column of coefficients is four vectors, and a lane holds two coefficients that are multiplied and summed in
one step.
"""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.checked import reader, write
from feedline.kernels.jit import helper, inlined
from feedline.kernels.simd import LANES, any_set, clamp, dot_pairs, reinterpreter, shuffler, splat

BLOCKS = LANES
_PAIRS = 2 * BLOCKS  # int16 in a vector
GROUP = 33 * _PAIRS  # int16 in a group. The last vector takes what the walk writes beyond a block.
BETWEEN_PASSES = 64 * BLOCKS  # int32

_PAIRED = [0, 4, 2, 6, 1, 3, 5, 7]  # the order of the eight inputs to a transform
_ZIGZAG = sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[0] if sum(at) % 2 else at[1]))
_PLACES = np.array([8 * column + _PAIRED.index(row) for row, column in _ZIGZAG] + [64] * 128, np.uint16)
SLOTS = _PLACES // 2 * _PAIRS + _PLACES % 2
"""Where in a group each coefficient of its first block lies, in the order of the scan."""

# What libjpeg's butterflies come to, in units of 2**-13: the weight of each paired input in outputs 0 to 3.
# Outputs 7 to 4 have the same weights, but subtract the odd inputs.
_WEIGHTS = np.array(
    [
        [8192, 8192, 10703, 4433, 11363, 9633, 6437, 2260],
        [8192, -8192, 4433, -10704, 9633, -2259, -11362, -6436],
        [8192, -8192, -4433, 10704, 6437, -11362, 2261, 9633],
        [8192, 8192, -10703, -4433, 2260, -6436, 9633, -11363],
    ],
    np.int16,
).ravel()
SCALES = 3 * 64 + len(_WEIGHTS)  # int16: each component's quantisers, then the weights

_read_two, _read_pairs, _read_sums = reader(2), reader(_PAIRS), reader(BLOCKS)
_repeat = shuffler([0, 1] * BLOCKS)
_interleave = shuffler(lane + half for lane in range(BLOCKS) for half in (0, BLOCKS))
_as_pairs, _as_words = reinterpreter(np.int16), reinterpreter(np.int32)


@helper
def read_scales(scales: Array, component: int, content: Array, at: int) -> None:
    """Take a component's quantisation table from a file."""
    wide = content[at] >> 4
    for step in range(64):
        scale = (
            content[at + 1 + 2 * step] << 8 | content[at + 2 + 2 * step] if wide else content[at + 1 + step]
        )
        scales[64 * component + _PLACES[step]] = scale
    for weight in range(len(_WEIGHTS)):  # as constants, LLVM would turn some into shifts and do worse
        scales[3 * 64 + weight] = _WEIGHTS[weight]


@helper
def transform(
    coefficients: Array,
    group: int,
    scales: Array,
    component: int,
    between: Array,
    planes: Array,
    at: int,
    stride: int,
) -> bool:
    """Write a group's blocks side by side in `planes`, and zero the group.

    False if a value is so large that libjpeg-turbo's 16-bit sums might overflow. No picture encodes to such.
    """
    excess = splat(np.int32(0))
    for column in range(8):
        start, scale = group * GROUP + 4 * _PAIRS * column, 64 * component + 8 * column
        inputs = (
            _take(coefficients, start, scales, scale),
            _take(coefficients, start + _PAIRS, scales, scale + 2),
            _take(coefficients, start + 2 * _PAIRS, scales, scale + 4),
            _take(coefficients, start + 3 * _PAIRS, scales, scale + 6),
        )
        for row in range(4):
            upper, lower = _outputs(inputs, scales, row, 1 << 10)
            excess = excess | upper + (1 << 25) | lower + (1 << 25)
            write(between, (8 * row + column) * BLOCKS, upper << 5)
            write(between, (8 * (7 - row) + column) * BLOCKS, lower << 5)

    for row in range(8):
        start = 8 * BLOCKS * row
        inputs = (
            _high_halves(_read_sums(between, start), _read_sums(between, start + 4 * BLOCKS)),
            _high_halves(_read_sums(between, start + 2 * BLOCKS), _read_sums(between, start + 6 * BLOCKS)),
            _high_halves(_read_sums(between, start + BLOCKS), _read_sums(between, start + 3 * BLOCKS)),
            _high_halves(_read_sums(between, start + 5 * BLOCKS), _read_sums(between, start + 7 * BLOCKS)),
        )
        centre = (128 << 18) + (1 << 17)
        (x0, x7), (x1, x6) = _outputs(inputs, scales, 0, centre), _outputs(inputs, scales, 1, centre)
        (x2, x5), (x3, x4) = _outputs(inputs, scales, 2, centre), _outputs(inputs, scales, 3, centre)
        write(planes, at + row * stride, _interleave(_samples(x0, x1, x2, x3), _samples(x4, x5, x6, x7)))
    return not any_set(excess >> 26)


@inlined
def _take(coefficients: Array, at: int, scales: Array, scale: int) -> Any:
    pairs, two = _read_pairs(coefficients, at), _read_two(scales, scale)
    write(coefficients, at, pairs & 0)
    return pairs * _repeat(two, two)


@inlined
def _outputs(inputs: Any, scales: Array, number: int, bias: int) -> tuple[Any, Any]:
    """Outputs `number` and `7 - number` of a transform."""
    at = 3 * 64 + 8 * number
    a, b = _read_two(scales, at), _read_two(scales, at + 2)
    c, d = _read_two(scales, at + 4), _read_two(scales, at + 6)
    even = dot_pairs(inputs[0], _repeat(a, a)) + dot_pairs(inputs[1], _repeat(b, b)) + bias
    odd = dot_pairs(inputs[2], _repeat(c, c)) + dot_pairs(inputs[3], _repeat(d, d))
    return even + odd, even - odd


@inlined
def _high_halves(first: Any, second: Any) -> Any:
    return _as_pairs(first >> 16 & 0xFFFF | second & -0x10000)


@inlined
def _samples(a: Any, b: Any, c: Any, d: Any) -> Any:
    """Four outputs of the second pass, as the four bytes of each lane."""
    return _as_words(clamp(_high_halves(a, c) >> 2, 0, 255) | clamp(_high_halves(b, d) >> 2, 0, 255) << 8)
