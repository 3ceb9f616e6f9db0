"""The walk along a JPEG's scan, which checks all of it and notes the points where reading may start."""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined
from feedline.kernels.jpeg.codes import END_OF_BLOCK, ENTRIES, LEAP, look_further, look_up, value_of
from feedline.kernels.jpeg.headers import Record
from feedline.kernels.simd.checked import read_bits, read_word, reader, write
from feedline.kernels.simd.vectors import first_equal, rarely

POINT = 8  # bytes: a position in bits, then the last DC coefficient of each component
_POSITION_BITS, _DC_BITS, _DC_BIAS = 28, 12, 2048

_RST0, _EOI = 0xD0, 0xD9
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
def walk(header: Record, codes: Record, stream: Array, ends: Array, spacing: int, points: Array) -> bool:
    """Note a point at every `spacing` MCUs of each row. False if the scan is irregular anywhere."""
    position = interval = column = next_point = noted = int64(0)
    luma = blue = red = int64(0)
    luma_blocks, until_restart = header.across * header.down, header.interval
    for mcu in range(header.mcus):
        if column == next_point:
            predictors = luma + _DC_BIAS | blue + _DC_BIAS << _DC_BITS | red + _DC_BIAS << 2 * _DC_BITS
            write(points, noted, position | predictors << _POSITION_BITS)
            noted, next_point = noted + POINT, next_point + spacing
        column += 1
        if column == header.mcus_across:
            column = next_point = 0

        for block in range(luma_blocks + header.components - 1):
            component = np.uint64(max(0, block - luma_blocks + 1))
            position, difference = _pass_block(
                codes, header.dc[component], header.ac[component], stream, position
            )
            luma += difference if component == 0 else 0
            blue += difference if component == 1 else 0
            red += difference if component == 2 else 0
            if position < 0:
                return False
        if (luma + _DC_BIAS | blue + _DC_BIAS | red + _DC_BIAS) >> _DC_BITS or position > 8 * ends[interval]:
            return False

        until_restart -= 1
        if until_restart == 0 or mcu + 1 == header.mcus:
            if position + 7 >> 3 != ends[interval]:
                return False
            position, interval, until_restart = 8 * ends[interval], interval + 1, header.interval
            luma = blue = red = 0
    return True


@helper
def recall(points: Array, number: int, predictors: Array) -> int:
    """The position of a point. Its DC coefficients go into `predictors`."""
    point = int64(read_word(points, POINT * number))
    for component in range(3):
        predictors[component] = (point >> _POSITION_BITS + _DC_BITS * component & 2**_DC_BITS - 1) - _DC_BIAS
    return int(point & 2**_POSITION_BITS - 1)


@inlined
def _pass_block(codes: Record, dc: int, ac: int, stream: Array, position: int) -> tuple[int, int]:
    """The position after a block, or -1, and how its DC coefficient differs from the one before."""
    bits = read_bits(stream, position)
    entry = _look_up(codes, dc * ENTRIES, bits)
    length, difference = entry.length, int64(value_of(entry, bits))
    if rarely(length == 0):
        return -1, 0
    position, bits = position + length, bits << length
    reached, leaps = int64(0), codes.leaps[np.uint64(ac)]
    while True:
        for turn in range(2):  # one read serves two leaps, and the first need not wait for it
            pattern = bits >> 64 - LEAP
            if turn == 0:
                bits = read_bits(stream, position)
            length, after = leaps.length[2**LEAP + pattern], reached + leaps.step[2**LEAP + pattern]
            if after >= 63:
                break
            reached, position, bits = after, position + length, bits << length
        else:
            continue
        if END_OF_BLOCK <= after < END_OF_BLOCK + 63:
            return position + length, difference

        # The code is long, or the block is full and the leap might go on into the next: take one symbol.
        bits = read_bits(stream, position)
        entry = _look_up(codes, ac * ENTRIES, bits)
        length, reached = entry.length, reached + entry.step | entry.jump
        if length == 0 or reached > 63:
            return -1, 0
        position, bits = position + length, bits << length
        if reached == 63:
            return position, difference


@inlined
def _look_up(codes: Record, first_entry: int, bits: np.uint64) -> Record:
    entry = look_up(codes, first_entry, bits)
    return look_further(codes, first_entry, bits) if rarely(entry.length == 0) else entry
