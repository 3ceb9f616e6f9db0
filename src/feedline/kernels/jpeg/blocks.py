"""From a JPEG's coefficients to samples and pixels, rounding as libjpeg does.

1. `load_group` gathers a group of blocks, one block to a vector lane. In a group each column of coefficients is four
   vectors, and a lane holds two coefficients that are multiplied and summed at once.
2. `inverse_dct` turns the group into samples, and need transpose nothing between its passes.
3. `write_rows` upsamples the chroma and converts to RGB. It works in whole vectors, so it reads and writes up to
   `RUN` samples too many.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types

from feedline.core.spec import Array
from feedline.kernels.checked import emit_pointer, make_reader, write
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.simd import (
    LANES,
    as_int16,
    as_int32,
    clamp,
    dot_pairs,
    emit_shuffle,
    has_nonzero_lane,
    instruction,
    make_shuffler,
    splat,
    to_int16,
    to_int32,
    to_uint8,
)

BLOCKS = LANES  # in a group
PAIRED_VALUES = 2 * BLOCKS  # int16 in a vector
GROUP = 64 * BLOCKS  # int16 in a group

PAIRED = (0, 4, 2, 6, 1, 3, 5, 7)  # the order of the eight inputs to a transform
_ZIGZAG = sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[0] if sum(at) % 2 else at[1]))
_COLUMN_ORDER = np.array([8 * column + PAIRED.index(row) for row, column in _ZIGZAG], np.uint16)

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
        ("group", np.int16, GROUP),
        ("between", np.int16, GROUP),  # the values between the two passes
        ("scales", np.int16, 3 * 64),  # each component's quantisation table
        ("weights", np.int16, 32),  # as constants, LLVM would turn some into shifts and do worse
    ]
)

_read_two, _read_pairs = make_reader(2), make_reader(PAIRED_VALUES)
_repeat = make_shuffler([0, 1] * BLOCKS)
_interleave = make_shuffler(lane + half for lane in range(BLOCKS) for half in (0, BLOCKS))
_even_lanes, _odd_lanes = (
    make_shuffler([lane + half for lane in range(first, PAIRED_VALUES, 2) for half in (0, PAIRED_VALUES)])
    for first in (0, 1)
)

RUN = 32  # samples in a vector
RING = 128  # rows of each component's samples in scratch: those being read, and the ones before
MARGIN = 64  # bytes before each of those rows; twice as many follow it

_read = make_reader(RUN)


@instruction
def load_group(typing: Any, group: Any, coefficients: Any, first: Any, odd_step: Any, pair_step: Any) -> Any:
    """Move `BLOCKS` blocks from the order of the scan into a group, and leave zeros in their place.

    Block n begins at `first + n % 2 * odd_step + n // 2 * pair_step`.
    """
    vector = ir.VectorType(ir.IntType(16), PAIRED_VALUES)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def point(array: Any, index: Any) -> Any:
            return emit_pointer(context, builder, signature, (array, index), vector, 2 * PAIRED_VALUES)

        def take(block: int, half: int) -> Any:
            at = builder.add(values[2], number(half))
            for step, count in (values[3], block % 2), (values[4], block // 2):
                at = builder.add(at, builder.mul(step, number(count)))
            loaded = builder.load(pointer := point(values[1], at), align=1)
            builder.store(vector(None), pointer, align=1)
            return loaded

        number, pairs = values[2].type, []
        for half in (0, PAIRED_VALUES):
            pairs += _emit_transpose(builder, [take(block, half) for block in range(BLOCKS)])
        for slot, (low, high) in enumerate(np.argsort(_COLUMN_ORDER).reshape(-1, 2).tolist()):
            lanes = [
                2 * block + lane for block in range(BLOCKS) for lane in (low % 2, PAIRED_VALUES + high % 2)
            ]
            paired = emit_shuffle(builder, pairs[low // 2], pairs[high // 2], lanes)
            builder.store(paired, point(values[0], number(slot * PAIRED_VALUES)), align=1)

    return types.none(group, coefficients, *[types.int64] * 3), emit


def _emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose a square of pairs of int16.

    It shuffles whole 16-byte parts and then within them, which are the two kinds that are cheap on any processor.
    """
    # The axes are the vector, its part, the half of that, the pair and the value.
    lanes = np.arange(2 * PAIRED_VALUES).reshape(2, 4, 2, 2, 2)
    across = lanes.reshape(4, 2, 8).transpose(1, 0, 2).reshape(2, -1).tolist()
    within = lanes.transpose(2, 1, 3, 0, 4).reshape(2, -1).tolist()

    def shuffle_parts(a: Any, b: Any, c: Any, d: Any) -> list[Any]:
        return [
            emit_shuffle(builder, left, right, order) for order in across for left, right in ((a, b), (c, d))
        ]

    def shuffle_pairs(a: Any, b: Any, c: Any, d: Any) -> list[Any]:
        return [
            emit_shuffle(builder, left, right, order) for left, right in ((a, c), (b, d)) for order in within
        ]

    quarters = [shuffle_parts(*shuffle_parts(*rows[start::4])) for start in range(4)]
    return [row for four in zip(*quarters, strict=True) for row in shuffle_pairs(*shuffle_pairs(*four))]


@helper
def load_quant_table(idct: Record, component: int, content: Array, at: int) -> None:
    """Load a component's quantisation table from a file."""
    is_16_bit = content[at] >> 4
    for step in range(64):
        scale = (
            content[at + 1 + 2 * step] << 8 | content[at + 2 + 2 * step]
            if is_16_bit
            else content[at + 1 + step]
        )
        idct.scales[64 * component + _COLUMN_ORDER[step]] = scale
    for weight in range(len(_WEIGHTS)):
        idct.weights[weight] = _WEIGHTS[weight]


@helper
def inverse_dct(idct: Record, component: int, planes: Array, at: int, stride: int) -> bool:
    """Transform the blocks of `idct.group`, and write them side by side in `planes`.

    Returns False if a value is so large that libjpeg-turbo's 16-bit sums might overflow. No image encodes to such.
    """
    between, overflow = idct.between, splat(np.int32(0))
    for pair in range(4):  # two columns at a time, whose results are a pair of inputs to each row
        left = _transform_column(idct, component, PAIRED[2 * pair])
        right = _transform_column(idct, component, PAIRED[2 * pair + 1])
        for row in range(8):
            overflow = overflow | left[row] + (1 << 25) | right[row] + (1 << 25)
            write(
                between, (4 * row + pair) * PAIRED_VALUES, _join_high_halves(left[row] << 5, right[row] << 5)
            )

    for row in range(8):
        start = 4 * PAIRED_VALUES * row
        x0, x1, x2, x3, x4, x5, x6, x7 = _idct_1d(
            idct.weights,
            _read_pairs(between, start),
            _read_pairs(between, start + PAIRED_VALUES),
            _read_pairs(between, start + 2 * PAIRED_VALUES),
            _read_pairs(between, start + 3 * PAIRED_VALUES),
            int64((128 << 18) + (1 << 17)),
        )
        write(
            planes,
            at + row * stride,
            _interleave(_pack_samples(x0, x1, x2, x3), _pack_samples(x4, x5, x6, x7)),
        )
    return not has_nonzero_lane(overflow >> 26)


@inlined
def _transform_column(idct: Record, component: int, column: int) -> Any:
    return _idct_1d(
        idct.weights,
        _dequantize(idct, component, 4 * column),
        _dequantize(idct, component, 4 * column + 1),
        _dequantize(idct, component, 4 * column + 2),
        _dequantize(idct, component, 4 * column + 3),
        int64(1 << 10),
    )


@inlined
def _dequantize(idct: Record, component: int, pair: int) -> Any:
    """Return a vector of the group's coefficients times their quantisers."""
    two = _read_two(idct.scales, 64 * component + 2 * pair)
    return _read_pairs(idct.group, pair * PAIRED_VALUES) * _repeat(two, two)


@inlined
def _idct_1d(weights: Array, in04: Any, in26: Any, in13: Any, in57: Any, bias: int) -> Any:
    """Return the eight outputs of a one-dimensional transform, whose inputs come in pairs."""
    total, difference = _dot_weights(in04, weights, 0) + bias, _dot_weights(in04, weights, 1) + bias
    outer, inner = _dot_weights(in26, weights, 2), _dot_weights(in26, weights, 3)
    e0, e1, e2, e3 = total + outer, difference + inner, difference - inner, total - outer
    o0 = _dot_weights(in13, weights, 4) + _dot_weights(in57, weights, 5)
    o1 = _dot_weights(in13, weights, 6) + _dot_weights(in57, weights, 7)
    o2 = _dot_weights(in13, weights, 8) + _dot_weights(in57, weights, 9)
    o3 = _dot_weights(in13, weights, 10) + _dot_weights(in57, weights, 11)
    return e0 + o0, e1 + o1, e2 + o2, e3 + o3, e3 - o3, e2 - o2, e1 - o1, e0 - o0


@inlined
def _dot_weights(pairs: Any, weights: Array, number: int) -> Any:
    two = _read_two(weights, 2 * number)
    return dot_pairs(pairs, _repeat(two, two))


@inlined
def _join_high_halves(first: Any, second: Any) -> Any:
    return _odd_lanes(as_int16(first), as_int16(second))


@inlined
def _pack_samples(a: Any, b: Any, c: Any, d: Any) -> Any:
    """Pack four outputs of the second pass into the four bytes of each lane."""
    return as_int32(
        clamp(_join_high_halves(a, c) >> 2, 0, 255) | clamp(_join_high_halves(b, d) >> 2, 0, 255) << 8
    )


@inlined
def row_start(job: Record, component: int, y: int) -> int:
    """Return where in scratch a row of samples lies. Component 3 is two rows for upsampled chroma."""
    return (component * RING + y % RING) * job.stride + MARGIN  # type: ignore[no-any-return]


@helper
def write_rows(job: Record, header: Record, mcu_row: int, first: int, planes: Array, out: Array) -> int:
    """Write the window's rows from `first` on, as far as a row of MCUs allows, and return the next row."""
    width, left = job.right - job.left, job.left - 8 * header.h_sampling * job.first_column
    if header.h_sampling == 2:  # beyond the image's edge, the outermost sample repeats
        edge = min((header.width + 1) // 2 - 8 * job.first_column, 8 * job.columns)
        for row in range(16):
            start = row_start(job, 1 + row // 8, 8 * mcu_row + row % 8)
            planes[start - 1], planes[start + edge] = planes[start], planes[start + edge - 1]

    stop = job.bottom
    if mcu_row < job.last_row:  # at half height, the last row needs chroma from the next MCUs
        stop = min(stop, 8 * header.v_sampling * (mcu_row + 1) + 1 - header.v_sampling)
    for y in range(first, stop):
        luma, at = row_start(job, 0, y) + left, job.out + (y - job.top) * job.row_step
        if header.components == 1:
            _copy_luma(planes, luma, width, out, at)
            continue
        blue = red = int64(0)
        for component in range(1, 3):
            near, far = row_start(job, component, y >> header.v_sampling - 1), -1
            if header.v_sampling == 2:
                neighbour = (y >> 1) + (1 if y & 1 else -1)
                far = row_start(job, component, min(max(neighbour, 0), (header.height - 1) // 2))
            line = row_start(job, 3, component - 1)
            if header.h_sampling == 2:
                _upsample_width(
                    planes, near + left // 2, far + left // 2 if far > 0 else -1, width // 2 + 1, line
                )
                line += left & 1
            elif header.v_sampling == 2:
                _upsample_height(planes, near + left, far + left, width, line, 1 + (y & 1))
            else:
                line = near + left
            blue, red = red, line
        _convert_to_rgb(planes, luma, blue, red, width, out, at, job.channel_step)
    return max(first, stop)


@helper
def _upsample_width(planes: Array, near: int, far: int, count: int, out: int) -> None:
    """Write two samples for each of `count`, mixed 3 to 1 with their neighbours and with the row `far`.

    `far` is -1 where chroma has the image's full height.
    """
    left_bias, right_bias = (4, 8) if far < 0 else (8, 7)
    far = near if far < 0 else far
    for x in range(0, count, RUN):
        center = _mix_rows(planes, near + x, far + x) * 3
        left = center + _mix_rows(planes, near + x - 1, far + x - 1) + left_bias >> 4
        right = center + _mix_rows(planes, near + x + 1, far + x + 1) + right_bias >> 4
        write(planes, out + 2 * x, left | right << 8)


@helper
def _upsample_height(planes: Array, near: int, far: int, count: int, out: int, bias: int) -> None:
    """Mix two rows 3 to 1, for chroma of full width and half height."""
    for x in range(0, count, RUN):
        write(planes, out + x, to_uint8(_mix_rows(planes, near + x, far + x) + bias >> 2))


@inlined
def _mix_rows(planes: Array, near: int, far: int) -> Any:
    return to_int16(_read(planes, near)) * 3 + to_int16(_read(planes, far))


@helper
def _convert_to_rgb(
    planes: Array, luma: int, blue: int, red: int, count: int, out: Array, at: int, step: int
) -> None:
    """Write red, green and blue, `step` apart. For a step of 0, write the grey that Pillow would make of them."""
    for x in range(0, count if step else 0, RUN):
        r, g, b = _compute_rgb(planes, luma + x, blue + x, red + x)
        write(out, at + x, to_uint8(r))
        write(out, at + step + x, to_uint8(g))
        write(out, at + 2 * step + x, to_uint8(b))
    for x in range(0, 0 if step else count, RUN):
        r, g, b = _compute_rgb(planes, luma + x, blue + x, red + x)
        gray = to_int32(r) * 19595 + to_int32(g) * 38470 + to_int32(b) * 7471 + 32768 >> 16
        write(out, at + x, to_uint8(gray))


@inlined
def _compute_rgb(planes: Array, luma: int, blue: int, red: int) -> tuple[Any, Any, Any]:
    y = to_int16(_read(planes, luma))
    cb, cr = to_int16(_read(planes, blue)) - 128, to_int16(_read(planes, red)) - 128
    # In 65536ths the weights are 91881, -22554 and -46802, and 116130: less whole numbers, they fit int16.
    weights = as_int16(splat(np.int32(18734 << 16 | -22554 & 0xFFFF)))
    even = dot_pairs(_even_lanes(cb, cr), weights) + 32768
    odd = dot_pairs(_odd_lanes(cb, cr), weights) + 32768
    return (
        clamp(y + cr + _scale_chroma(cr, 26345), 0, 255),
        clamp(y - cr + _join_high_halves(even, odd), 0, 255),
        clamp(y + cb + cb + _scale_chroma(cb, -14942), 0, 255),
    )


@inlined
def _scale_chroma(chroma: Any, weight: int) -> Any:
    """Return `chroma * weight / 65536`, rounded, by way of the high half of a 16-bit product."""
    return to_int16(to_int32(chroma + chroma) * weight >> 16) + 1 >> 1


@helper
def _copy_luma(planes: Array, luma: int, count: int, out: Array, at: int) -> None:
    for x in range(0, count, RUN):
        write(out, at + x, _read(planes, luma + x))
