"""From a JPEG's bits to coefficients, samples and pixels, rounding as libjpeg does.

1. `read_mcus` decodes the Huffman symbols. Within one row each symbol waits for the one before, and no processor can
   guess where a block ends. So rows take turns, and what a symbol means comes from tables instead of branches.
2. `inverse_dct` works on a group of blocks, one block to a vector lane, so nothing is transposed. In a group each
   column of coefficients is four vectors, and a lane holds two coefficients that are multiplied and summed at once.
3. `write_rows` upsamples the chroma and converts to RGB. It works in whole vectors, so it reads and writes up to
   `RUN` samples too many.
"""

from typing import Any

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.checked import make_reader, read_bits, write
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.jpeg.huffman import (
    ENTRIES,
    PAIR_REACH,
    PAIRS,
    decode_value,
    look_up_any,
)
from feedline.kernels.simd import (
    LANES,
    as_int16,
    as_int32,
    clamp,
    dot_pairs,
    has_nonzero_lane,
    make_shuffler,
    splat,
    to_int16,
    to_int32,
    to_uint8,
    unlikely,
)

BLOCKS = LANES  # in a group
PAIRED_VALUES = 2 * BLOCKS  # int16 in a vector
GROUP = 64 * BLOCKS  # int16 in a group

PAIRED = (0, 4, 2, 6, 1, 3, 5, 7)  # the order of the eight inputs to a transform
_ZIGZAG = sorted(np.ndindex(8, 8), key=lambda at: (sum(at), at[0] if sum(at) % 2 else at[1]))
_COLUMN_ORDER = np.array([8 * column + PAIRED.index(row) for row, column in _ZIGZAG], np.uint16)
_SLOTS = _COLUMN_ORDER // 2 * PAIRED_VALUES + _COLUMN_ORDER % 2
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
        ("between", np.int16, GROUP),  # the values between the two passes
        ("scales", np.int16, 3 * 64),  # each component's quantisation table
        ("weights", np.int16, 32),  # as constants, LLVM would turn some into shifts and do worse
    ]
)

_read_two, _read_pairs = make_reader(2), make_reader(PAIRED_VALUES)
_repeat = make_shuffler([0, 1] * BLOCKS)
_interleave = make_shuffler(lane + half for lane in range(BLOCKS) for half in (0, BLOCKS))
_odd_lanes = make_shuffler(lane + half for lane in range(1, PAIRED_VALUES, 2) for half in (0, PAIRED_VALUES))

ROWS = 4  # of MCUs, which are read in turns
ROW_GROUPS = 6  # each row of luma blocks in an MCU has `header.h_sampling` groups, then each chroma has one
_COEFFICIENTS = ROW_GROUPS * GROUP + 128  # with room for a run of zeros that goes too far
STREAM_SLACK = 4 * _COEFFICIENTS  # bytes that may be read past the end before that is noticed

_CURSOR = np.dtype(
    [
        ("position", np.int64),  # in bits
        ("index", np.int64),  # of the last coefficient, counting through the MCUs being read
        ("stop", np.int64),  # the index of the next restart, or else the last
        ("mcu", np.int64),  # in the whole scan
        ("done", np.int64),  # of the MCUs being read
        ("predictors", np.int64, 3),  # each component's last DC coefficient
    ]
)
_LAYOUT = np.dtype(
    [
        ("slot", np.uint16),  # where the coefficient goes among those of its row
        ("table", np.uint16),  # the first entry of the table for a symbol that starts here
    ]
)
READER = np.dtype(
    [
        ("layout", _LAYOUT, _COEFFICIENTS),  # first, which saves `_read_symbol` two instructions
        ("coefficients", np.int16, ROWS * ROW_GROUPS * GROUP),
        ("cursors", _CURSOR, ROWS),
    ]
)

RUN = 32  # samples in a vector
RING = 16 * (ROWS + 4)  # rows of each component's samples in scratch: those just read, and the ones before
MARGIN = 64  # bytes before each of those rows; twice as many follow it

_read = make_reader(RUN)


@helper
def prepare_reader(reader: Record, header: Record) -> None:
    """Work out for an image where each coefficient goes and which table decodes it, and zero the coefficients."""
    luma_blocks, index = header.h_sampling * header.v_sampling, 0
    for mcu in range(BLOCKS):
        for block in range(luma_blocks + header.components - 1):
            component, group, lane = max(0, block - luma_blocks + 1), block, mcu
            if header.h_sampling == 2 and component == 0:
                lane = 2 * mcu + (block & 1)
                group, lane = (block & 2) + lane // BLOCKS, lane % BLOCKS
            start, table = group * GROUP + 2 * lane, header.ac[component] * ENTRIES
            for step in range(64):
                target = reader.layout[np.uint64(index + step)]
                target.slot, target.table = (
                    start + _SLOTS[step],
                    table + (PAIRS if step < 64 - PAIR_REACH else 0),
                )
            reader.layout[index].table = header.dc[component] * ENTRIES
            index += 64
    for spare in range(index, index + 128):
        reader.layout[spare].slot = reader.layout[spare].table = 0
    for slot in range(len(reader.coefficients)):
        reader.coefficients[slot] = 0


@helper
def read_mcus(reader: Record, header: Record, codes: Record, stream: Array, rows: int, count: int) -> bool:
    """Read `count` MCUs, at most `BLOCKS`, at each of the first `rows` cursors. Return False if one leaves the scan."""
    luma_blocks = header.h_sampling * header.v_sampling
    blocks = luma_blocks + header.components - 1
    for row in range(ROWS):
        cursor = reader.cursors[row]
        cursor.done = 0
        if row >= rows:
            cursor.done, cursor.position, cursor.mcu = count, 0, 0
    while True:  # once, unless there are restarts
        finished = True
        for row in range(ROWS):
            cursor = reader.cursors[row]
            until = min(count, cursor.done + header.interval - cursor.mcu % header.interval)
            cursor.index, cursor.stop = 64 * blocks * cursor.done - 1, 64 * blocks * until - 1
            finished &= cursor.done == count
            if cursor.position > 8 * (len(stream) - STREAM_SLACK):
                return False
        if finished:
            return True
        _read_symbols(reader, codes, stream)

        for row in range(rows):
            cursor, start = reader.cursors[row], row * ROW_GROUPS * GROUP
            until = (cursor.stop + 1) // (64 * blocks)
            for component in range(header.components):  # so far, a DC coefficient is a difference
                first = luma_blocks + component - 1 if component else 0
                predictor = cursor.predictors[component]
                for mcu in range(cursor.done, until):
                    for block in range(first, luma_blocks + component):
                        slot = np.uint64(start + reader.layout[np.uint64(64 * (mcu * blocks + block))].slot)
                        predictor += reader.coefficients[slot]
                        reader.coefficients[slot] = predictor
                cursor.predictors[component] = predictor
            cursor.mcu, cursor.done = cursor.mcu + until - cursor.done, until
            if cursor.mcu % header.interval == 0:
                cursor.position = cursor.position + 7 & -8
                cursor.predictors[0] = cursor.predictors[1] = cursor.predictors[2] = 0


@helper
def _read_symbols(reader: Record, codes: Record, stream: Array) -> None:
    """Advance each cursor to its stop. Positions and indices are scalars meanwhile, which stay in registers."""
    first, second, third, fourth = reader.cursors[0], reader.cursors[1], reader.cursors[2], reader.cursors[3]
    a, b, c, d = first.position, second.position, third.position, fourth.position
    i, j, k, m = first.index, second.index, third.index, fourth.index
    while i < first.stop or j < second.stop or k < third.stop or m < fourth.stop:
        a, i = _read_symbol(reader, codes, stream, 0, a, i)
        b, j = _read_symbol(reader, codes, stream, 1, b, j)
        c, k = _read_symbol(reader, codes, stream, 2, c, k)
        d, m = _read_symbol(reader, codes, stream, 3, d, m)
    first.position, second.position, third.position, fourth.position = a, b, c, d


@inlined
def _read_symbol(
    reader: Record, codes: Record, stream: Array, row: int, position: int, index: int
) -> tuple[int, int]:
    """Read one or two symbols of a row that has not reached its stop. Returns its new position and index."""
    if unlikely(index >= reader.cursors[np.uint64(row)].stop):
        return position, index
    bits, start = read_bits(stream, position), row * ROW_GROUPS * GROUP
    entry = look_up_any(codes, int64(reader.layout[np.uint64(index + 1)].table), bits)
    position += entry.length
    reader.coefficients[np.uint64(start + reader.layout[np.uint64(index + entry.first_step)].slot)] = (
        entry.first_value
    )
    index = index + entry.step | entry.jump
    reader.coefficients[np.uint64(start + reader.layout[np.uint64(index)].slot)] = decode_value(entry, bits)
    return position, index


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
def inverse_dct(
    idct: Record, coefficients: Array, group: int, component: int, planes: Array, at: int, stride: int
) -> bool:
    """Transform the group of blocks at `group`, write them side by side in `planes`, and zero the group.

    Returns False if a value is so large that libjpeg-turbo's 16-bit sums might overflow. No image encodes to such.
    """
    between, overflow = idct.between, splat(np.int32(0))
    for pair in range(4):  # two columns at a time, whose results are a pair of inputs to each row
        left = _transform_column(idct, coefficients, group, component, PAIRED[2 * pair])
        right = _transform_column(idct, coefficients, group, component, PAIRED[2 * pair + 1])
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
def _transform_column(idct: Record, coefficients: Array, group: int, component: int, column: int) -> Any:
    start, scale = group + 4 * PAIRED_VALUES * column, 64 * component + 8 * column
    return _idct_1d(
        idct.weights,
        _dequantize(coefficients, start, idct.scales, scale),
        _dequantize(coefficients, start + PAIRED_VALUES, idct.scales, scale + 2),
        _dequantize(coefficients, start + 2 * PAIRED_VALUES, idct.scales, scale + 4),
        _dequantize(coefficients, start + 3 * PAIRED_VALUES, idct.scales, scale + 6),
        int64(1 << 10),
    )


@inlined
def _dequantize(coefficients: Array, at: int, scales: Array, scale: int) -> Any:
    """Return a vector of coefficients times their quantisers, and zero it for the next group."""
    pairs, two = _read_pairs(coefficients, at), _read_two(scales, scale)
    write(coefficients, at, pairs & 0)
    return pairs * _repeat(two, two)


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
    for x in range(0, count, RUN):
        y = to_int16(_read(planes, luma + x))
        cb, cr = to_int16(_read(planes, blue + x)) - 128, to_int16(_read(planes, red + x)) - 128
        # In 65536ths the weights are 91881, -22554 and -46802, and 116130: less whole numbers, they fit int16.
        r = clamp(y + cr + _scale_chroma(cr, 26345), 0, 255)
        g = clamp(y - cr + to_int16(to_int32(cb) * -22554 + to_int32(cr) * 18734 + 32768 >> 16), 0, 255)
        b = clamp(y + cb + cb + _scale_chroma(cb, -14942), 0, 255)
        if step:
            write(out, at + x, to_uint8(r))
            write(out, at + step + x, to_uint8(g))
            write(out, at + 2 * step + x, to_uint8(b))
        else:
            gray = to_int32(r) * 19595 + to_int32(g) * 38470 + to_int32(b) * 7471 + 32768 >> 16
            write(out, at + x, to_uint8(gray))


@inlined
def _scale_chroma(chroma: Any, weight: int) -> Any:
    """Return `chroma * weight / 65536`, rounded, by way of the high half of a 16-bit product."""
    return to_int16(to_int32(chroma + chroma) * weight >> 16) + 1 >> 1


@helper
def _copy_luma(planes: Array, luma: int, count: int, out: Array, at: int) -> None:
    for x in range(0, count, RUN):
        write(out, at + x, _read(planes, luma + x))
