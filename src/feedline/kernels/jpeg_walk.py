"""The walk along a JPEG's scan: from bits to coefficients, and to the points where a later walk may start."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.checked import read_bits, read_word, reader, write
from feedline.kernels.jit import helper, inlined
from feedline.kernels.jpeg_codes import END_OF_BLOCK, PEEK, extended, long_symbol, step_of
from feedline.kernels.jpeg_headers import Record
from feedline.kernels.jpeg_idct import BLOCKS, GROUP, SLOTS
from feedline.kernels.simd import first_equal

CURSOR = np.dtype(
    [
        ("mcu", np.int64),  # the next one, in the order of the scan
        ("position", np.int64),  # in bits
        ("predictors", np.int64, 3),  # each component's last DC coefficient
        ("spacing", np.int64),  # MCUs from one entry point to the next
        ("next_point", np.int64),  # the MCU at which to record one, or -1
    ]
)
STREAM_SLACK = 2048  # bytes that one MCU, which is never stopped midway, may read past the end

_RST0, _EOI = 0xD0, 0xD9
_DC_BITS, _DC_BIAS, _POSITION_BITS = 12, 2048, 28  # the parts of an entry point
_RUN = 32
_read_run = reader(_RUN)


@helper
def unstuff(content: Array, at: int, stream: Array, ends: Array) -> bool:
    """Copy the scan at `at` without its escapes and markers, and note the byte where each interval ends.

    True if the markers are the restarts that `ends` has room for, in order, and then the end of the image.
    """
    size, interval = 0, 0
    while at + 1 < len(content):
        if at + _RUN + 1 < len(content):
            run = _read_run(content, at)
            write(stream, size, run)
            plain = first_equal(run, 0xFF)
            if plain == _RUN:
                at, size = at + _RUN, size + _RUN
                continue
            at, size = at + plain, size + plain
        elif content[at] != 0xFF:
            stream[size] = content[at]
            at, size = at + 1, size + 1
            continue
        marker, at = content[at + 1], at + 2
        if marker == 0:
            stream[size] = 0xFF
            size += 1
            continue
        ends[interval] = size
        if interval + 1 == len(ends):
            return bool(marker == _EOI)
        if marker != _RST0 + (interval & 7):
            break
        interval += 1
    return False


@helper
def seek(cursor: Record, points: Array, mcu: int) -> None:
    """Move to the last entry point at or before an MCU, unless the cursor is nearer already."""
    number = mcu // cursor.spacing
    if number * cursor.spacing > cursor.mcu:
        point = np.int64(read_word(points, 8 * number))
        cursor.mcu, cursor.position = number * cursor.spacing, point & 2**_POSITION_BITS - 1
        for component in range(3):
            biased = point >> _POSITION_BITS + _DC_BITS * component & 2**_DC_BITS - 1
            cursor.predictors[component] = biased - _DC_BIAS


@helper
def skip_to(
    until: int,
    cursor: Record,
    header: Record,
    codes: Array,
    stream: Array,
    ends: Array,
    points: Array,
    coefficients: Array,
) -> bool:
    """Move on to the MCU `until`. False if the scan is irregular."""
    return _walk(until, cursor, header, codes, stream, ends, points, coefficients, np.bool_(False))


@helper
def read_to(
    until: int,
    cursor: Record,
    header: Record,
    codes: Array,
    stream: Array,
    ends: Array,
    points: Array,
    coefficients: Array,
) -> bool:
    """Like `skip_to`, for up to `BLOCKS` MCUs whose coefficients go into zeroed groups.

    Each row of luma blocks has `header.across` groups, and then each chroma component has one.
    """
    return _walk(until, cursor, header, codes, stream, ends, points, coefficients, np.bool_(True))


@inlined
def _walk(
    until: int,
    cursor: Record,
    header: Record,
    codes: Array,
    stream: Array,
    ends: Array,
    points: Array,
    coefficients: Array,
    keep: np.bool_,
) -> bool:
    first, position = cursor.mcu, cursor.position
    interval = first // header.interval
    across, luma_blocks = header.across, header.across * header.down
    if position > 8 * ends[-1]:
        return False
    for mcu in range(first, until):
        if mcu == cursor.next_point:
            point = position
            for component in range(3):
                point |= cursor.predictors[component] + _DC_BIAS << _POSITION_BITS + _DC_BITS * component
            write(points, 8 * (mcu // cursor.spacing), point)
            cursor.next_point += cursor.spacing

        bits = read_bits(stream, position)
        for block in range(luma_blocks + header.components - 1):
            component = np.uint64(max(0, block - luma_blocks + 1))
            group, lane = block, mcu - first
            if across == 2 and block < luma_blocks:
                lane = 2 * lane + (block & 1)
                group, lane = (block & 2) + lane // BLOCKS, lane % BLOCKS
            start = group * GROUP + 2 * lane

            code = codes[np.uint64(header.dc[component])]
            found = np.int64(code.symbol[bits >> 64 - PEEK])
            bits = read_bits(stream, position)
            if not found:
                found = long_symbol(code, bits)
            length = (found >> 8) + (found & 15)
            dc = cursor.predictors[component] + extended(np.int64(bits >> (-length & 63)), found & 15)
            if not found or not -_DC_BIAS <= dc < _DC_BIAS:
                return False
            cursor.predictors[component] = dc
            if keep:
                coefficients[np.uint64(start)] = dc

            code = codes[np.uint64(header.ac[component])]
            position, bits = _walk_ac(
                code, stream, position + length, bits << length, coefficients, start, keep
            )
            if position < 0:
                return False

        if position > 8 * ends[interval]:
            return False
        if mcu + 1 == min((interval + 1) * header.interval, header.mcus):
            if position + 7 >> 3 != ends[interval]:
                return False
            position, interval = 8 * ends[interval], interval + 1
            for component in range(3):
                cursor.predictors[component] = 0
    cursor.mcu, cursor.position = until, position
    return True


@inlined
def _walk_ac(
    code: Record,
    stream: Array,
    position: int,
    bits: np.uint64,
    coefficients: Array,
    start: int,
    keep: np.bool_,
) -> tuple[int, np.uint64]:
    """One block's AC coefficients. Returns the position after them, or -1, and the bits there.

    Going in and coming out, `bits` is good for one look-up, which so need not wait for the next read.
    """
    reached = 0
    while True:
        for turn in range(4):
            pattern = bits >> 64 - PEEK
            if turn == 0:
                bits = read_bits(stream, position)
            length = code.length[pattern]
            after_first, after_both = reached + code.first_step[pattern], reached + code.step[pattern]
            if keep:
                coefficients[np.uint64(start + SLOTS[np.uint64(after_first)])] = code.first_value[pattern]
                coefficients[np.uint64(start + SLOTS[np.uint64(after_both)])] = code.second_value[pattern]
            if after_both >= 63:
                break
            reached, position, bits = after_both, position + length, bits << length
        else:
            continue

        if length == 0:
            bits, found = read_bits(stream, position), np.int64(code.symbol[pattern])
            if not found:
                found = long_symbol(code, bits)
                if not found:
                    return -1, bits
            length, reached = (found >> 8) + (found & 15), reached + step_of(found)
            if keep:
                value = extended(np.int64(bits >> (-length & 63)), found & 15)
                coefficients[np.uint64(start + SLOTS[np.uint64(reached)])] = value
        elif after_first >= 63:  # a second symbol would belong to the next block
            length, reached = code.first_length[pattern], after_first
        else:
            reached = after_both
        position, bits = position + length, bits << length
        if reached >= 63:
            return (-1 if 63 < reached < END_OF_BLOCK else position), bits
