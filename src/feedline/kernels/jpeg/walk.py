"""The walk along a JPEG's scan, which checks it and notes the entry points where reading may start.

Each code waits for the one before it, so one walk leaves most of a processor idle. So four scouts go first, in turns,
each from its own quarter of the scan as if an MCU began there. A scout reads nonsense at first, but soon falls into
step with the true codes. Its notes say only what holds in any case: that a block with these tables, begun at this
bit, ends at that one. The walk takes each note that fits, and reads the other blocks itself.
"""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.checked import read_bits, read_word, write
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.jpeg.huffman import (
    ENTRIES,
    SKIP_BITS,
    SKIPS,
    decode_value,
    look_up_any,
)
from feedline.kernels.simd import unlikely

POINT_BYTES = 8  # bytes: a position in bits, then the last DC coefficient of each component
_POSITION_BITS, _DC_BITS, _DC_BIAS = 28, 12, 2048

# A row of notes is for each scout's n-th block: where each one begins, and then the AC and DC skips that all use.
_SCOUTS = _AC = 4
_DC, _NOTE_WORDS = 5, 8
_FAILED = 1 << 31  # marks a block that did not end well
_ROUND = 64  # steps between looks at how far the scouts have come
_MIN_SCOUTED_BITS = 8 * 2048


@inlined
def measure_notes(header: Record) -> int:
    """Return how many uint32 the notes on a scan need. A scout stops at twice its share of the blocks."""
    return int(_NOTE_WORDS * (header.mcus * count_blocks(header) // 2 + 2 * _ROUND))


@helper
def walk(
    header: Record, codes: Record, stream: Array, ends: Array, spacing: int, points: Array, notes: Array
) -> bool:
    """Write an entry point for every `spacing` MCUs of each row. Return False if the scan is irregular anywhere."""
    position = interval = column = next_point = noted = int64(0)
    luma = blue = red = int64(0)
    luma_blocks, until_restart = header.h_sampling * header.v_sampling, header.interval
    stops = _scout(header, codes, stream, 8 * ends[len(ends) - 1], notes)
    scout, row, stop = int64(0), int64(0), stops[0]
    for mcu in range(header.mcus):
        if column == next_point:
            predictors = luma + _DC_BIAS | blue + _DC_BIAS << _DC_BITS | red + _DC_BIAS << 2 * _DC_BITS
            write(points, noted, position | predictors << _POSITION_BITS)
            noted, next_point = noted + POINT_BYTES, next_point + spacing
        column += 1
        if column == header.mcus_across:
            column = next_point = 0

        for block in range(count_blocks(header)):
            component = np.uint64(max(0, block - luma_blocks + 1))
            dc, ac, bits = header.dc[component], header.ac[component], read_bits(stream, position)
            difference = int64(decode_value(look_up_any(codes, dc * ENTRIES, bits), bits))
            luma += difference if component == 0 else 0
            blue += difference if component == 1 else 0
            red += difference if component == 2 else 0
            if unlikely(row >= stop or notes[np.uint64(row + scout)] != position):
                while scout < _SCOUTS - 1 and (not stop or _get_start(notes, stop + scout) <= position):
                    scout, row, stop = scout + 1, 0, stops[scout + 1]
                while row < stop and _get_start(notes, row + scout) < position:
                    row += _NOTE_WORDS
            if (
                row < stop
                and notes[np.uint64(row + scout)] == position
                and notes[np.uint64(row + _AC)] == _locate_skips(ac)
                and notes[np.uint64(row + _DC)] == _locate_skips(dc)
            ):
                row += _NOTE_WORDS
                position = _get_start(notes, row + scout)
                continue
            position = _skip_block(codes, dc, ac, stream, position)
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
def read_point(points: Array, number: int, predictors: Array) -> int:
    """Return an entry point's position in bits, and write its DC coefficients into `predictors`."""
    point = int64(read_word(points, POINT_BYTES * number))
    for component in range(3):
        predictors[component] = (point >> _POSITION_BITS + _DC_BITS * component & 2**_DC_BITS - 1) - _DC_BIAS
    return int(point & 2**_POSITION_BITS - 1)


@helper
def _scout(
    header: Record, codes: Record, stream: Array, size: int, notes: Array
) -> tuple[int, int, int, int]:
    """Send the scouts along a scan of `size` bits. Returns for each the row of the block that it has not finished."""
    if size < _MIN_SCOUTED_BITS:
        return int64(0), int64(0), int64(0), int64(0)
    blocks, block, rows = count_blocks(header), 0, measure_notes(header) // _NOTE_WORDS
    for row in range(0, rows * _NOTE_WORDS, _NOTE_WORDS):
        component = np.uint64(max(0, block + header.components - blocks))
        notes[np.uint64(row + _AC)] = _locate_skips(header.ac[component])
        notes[np.uint64(row + _DC)] = _locate_skips(header.dc[component])
        block = block + 1 if block + 1 < blocks else 0
    # Each has a position in bits, and a count of the coefficients that it has passed. Scalars stay in registers.
    a, b, c, d = int64(0), size // 4, size // 2, size // 4 * 3
    i = j = k = m = int64(0)
    notes[0], notes[1], notes[2], notes[3] = a, b, c, d
    while max(a, b, c, d) < size and max(i, j, k, m) < 64 * (rows - _ROUND - 2):
        for _ in range(_ROUND):
            a, i = _advance_scout(codes, stream, notes, 0, a, i)
            b, j = _advance_scout(codes, stream, notes, 1, b, j)
            c, k = _advance_scout(codes, stream, notes, 2, c, k)
            d, m = _advance_scout(codes, stream, notes, 3, d, m)
    return (i >> 6) * _NOTE_WORDS, (j >> 6) * _NOTE_WORDS, (k >> 6) * _NOTE_WORDS, (m >> 6) * _NOTE_WORDS


@inlined
def _advance_scout(
    codes: Record, stream: Array, notes: Array, scout: int, position: int, count: int
) -> tuple[int, int]:
    """Take one skip, with no branch at the end of a block. Returns the new position and count."""
    row = (count >> 6) * _NOTE_WORDS
    skips = notes[np.uint64(row + _AC + (count & 63 == 0))]
    position, after, is_valid = _skip(codes, stream, skips, position, count)
    if unlikely(not is_valid):
        notes[np.uint64(row + scout)] |= _FAILED
        position, after = position + 1, (count | 63) + 1
    notes[np.uint64(row + _NOTE_WORDS + scout)] = position
    return position, after


@helper
def _skip_block(codes: Record, dc: int, ac: int, stream: Array, position: int) -> int:
    """Return the position after a block, or -1."""
    position, count, is_valid = _skip(codes, stream, _locate_skips(dc), position, 0)
    while is_valid and count < 64:
        position, count, is_valid = _skip(codes, stream, _locate_skips(ac), position, count)
    return position if is_valid else -1


@inlined
def _skip(codes: Record, stream: Array, skips: int, position: int, count: int) -> tuple[int, int, bool]:
    """Pass some symbols of one block. Returns the position, the count of coefficients, and whether all is well."""
    bits = read_bits(stream, position)
    skip = codes.skips[np.uint64(skips) + (bits >> 64 - SKIP_BITS)]
    last = count + skip.step - 1
    if unlikely(last > count | 63):  # the code is long, or the skip would go on into the next block
        entry = look_up_any(codes, int64(skips) // SKIPS * ENTRIES, bits)
        last = count + entry.step - 1
        return position + entry.length, (last | entry.jump) + 1, entry.length != 0 and last <= count | 63
    return position + skip.length, (last | skip.jump) + 1, True


@inlined
def _locate_skips(table: int) -> int:
    """Return where a table's skips for `SKIP_BITS` bits begin."""
    return table * SKIPS + SKIPS // 2


@inlined
def _get_start(notes: Array, at: int) -> int:
    return int(int64(notes[np.uint64(at)]) & _FAILED - 1)


@inlined
def count_blocks(header: Record) -> int:
    """Return the number of blocks in an MCU."""
    return int(header.h_sampling * header.v_sampling + header.components - 1)
