"""Huffman tables, and the walk along a JPEG's scan that checks it and notes where reading may start.

A symbol is a code and then the bits of a value. Reading takes one or two symbols at a time, by an entry. The
walk wants no values, and so leaps over all the symbols whose codes it can see.
"""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.checked import read_bits, read_word, reader, write
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.jpeg.headers import FIRST_DC_TABLE, TABLES
from feedline.kernels.simd import first_equal, rarely

PEEK, LEAP = 11, 12  # bits that choose an entry, and a leap
ENTRIES = 2**PEEK + 1  # in a table. The last describes the latest symbol that was too long for the others.
PAIRS = TABLES * ENTRIES  # how far after an AC table's entries are those that take two symbols if they can
PAIR_REACH = 4  # the longest step that the first of two may make, since it must not fill its block
END_OF_BLOCK = 256  # as a leap's step: further than runs of zeros go
_NO_LEAP = 2 * END_OF_BLOCK

ENTRY = np.dtype(  # type: ignore[call-overload]  # NumPy's stubs lack this form, whose fields may overlap
    {
        "length": (np.uint8, 0),  # in bits; 0 if that takes more of them to tell
        "shift": (np.uint8, 1),  # 64 - length
        "step": (np.uint8, 2),  # from the coefficient before to the last symbol's
        "jump": (np.uint8, 3),  # bits to set after that step: 63 for the end of a block
        "first_step": (np.uint8, 4),  # and to the first symbol's
        "first_value": (np.int8, 5),  # 0 if there is only one
        "bias": (np.int16, 6),  # what turns all the bits into the last symbol's value
        "whole": (np.int64, 0),
    }
)
# The leap for some bits is at the number that they make with a 1 before them. Long ones are built from short.
_LEAPS = np.dtype([("length", np.uint8, 2 << LEAP), ("step", np.uint16, 2 << LEAP)])
_TABLE = np.dtype(
    [
        ("spec", np.uint8, 16 + 256),  # as in the file: a count for each length, then the symbols
        # By length: the first 16-bit pattern beyond its codes, and what turns a code into a place in `spec`.
        ("limit", np.int64, 17),
        ("offset", np.int64, 17),
        ("needs", np.uint8, 2**PEEK),  # by entry: how many bits it takes to choose it
        ("has_entries", np.int64),
        ("has_leaps", np.int64),
    ]
)
CODES = np.dtype(
    [
        ("entries", ENTRY, PAIRS + FIRST_DC_TABLE * ENTRIES),
        ("tables", _TABLE, TABLES),
        ("leaps", _LEAPS, FIRST_DC_TABLE),
    ]
)

POINT = 8  # bytes: a position in bits, then the last DC coefficient of each component
_POSITION_BITS, _DC_BITS, _DC_BIAS = 28, 12, 2048

_RST0, _EOI = 0xD0, 0xD9
_RUN = 32
_read_run = reader(_RUN)


@inlined
def look_up(codes: Record, first_entry: int, bits: np.uint64) -> Record:
    return codes.entries[np.uint64(first_entry) + (bits >> 64 - PEEK)]


@helper
def look_further(codes: Record, first_entry: int, bits: np.uint64) -> Record:
    """For an entry of length 0. If this one is no longer, the bits start no code."""
    number, pattern = first_entry % PAIRS // ENTRIES, int64(bits >> 47)
    table, entry = codes.tables[number], codes.entries[(number + 1) * ENTRIES - 1]
    entry.whole, entry.step, entry.first_step = 0, 1, 1  # so that reading moves on, and stays in bounds
    for length in range(PEEK, 17):
        if pattern >> 1 < table.limit[length]:
            symbol = int64(table.spec[table.offset[length] + (pattern >> 17 - length)])
            entry.whole = _entry_for(number, length, pattern >> 16 - length, symbol)
            break
    return entry


@inlined
def value_of(entry: Record, bits: np.uint64) -> np.int16:
    return np.int16(int64(bits >> (entry.shift & 63)) + entry.bias)


@helper
def prepare(codes: Record, number: int, content: Array, start: int, for_walk: bool) -> bool:
    """Make table `number` the one at `start` in a file, and say if it is valid."""
    table, size = codes.tables[number], 16
    for at in range(16):
        size += content[start + at]
    for at in range(size):  # most encoders write the same tables each time
        table.has_entries &= table.spec[at] == content[start + at]
        table.spec[at] = content[start + at]
    if not table.has_entries:
        if not _build_entries(codes, number):
            return False
        table.has_entries, table.has_leaps = True, False
        if number < FIRST_DC_TABLE:
            _build_pairs(codes, number)
    if for_walk and not table.has_leaps and number < FIRST_DC_TABLE:
        _build_leaps(table, codes.leaps[number])
        table.has_leaps = True
    return True


@helper
def _build_entries(codes: Record, number: int) -> bool:
    table, entries = codes.tables[number], codes.entries[number * ENTRIES :]
    for at in range(2**PEEK):
        entries[at].whole, table.needs[at] = 0, PEEK + 1
    place, code = 16, 0
    for length in range(1, 17):
        table.offset[length] = place - code
        for _ in range(table.spec[length - 1]):
            symbol = int64(table.spec[place])
            if code + 1 >= 1 << length or (number >= FIRST_DC_TABLE and symbol > 15):  # none may be all ones
                return False
            signed = symbol & 15 != 0  # then an entry also needs the value's first bit
            spare = PEEK - length - signed
            for sign in range(1 + signed if spare >= 0 else 0):
                whole, start = (
                    _entry_for(number, length, 2 * code + sign, symbol),
                    (code << signed) + sign << spare,
                )
                for at in range(1 << spare):
                    entries[np.uint64(start + at)].whole = whole
                    table.needs[np.uint64(start + at)] = length + signed
            place, code = place + 1, code + 1
        table.limit[length] = code << 16 - length
        code <<= 1
    return True


@helper
def _entry_for(number: int, length: int, code_and_sign: int, symbol: int) -> int:
    """The whole entry for one symbol. A value whose first bit is 0 is negative."""
    size, ends = symbol & 15, number < FIRST_DC_TABLE and _ends_block(symbol)
    bias = -(code_and_sign >> 1 << size) - (0 if code_and_sign & 1 else (1 << size) - 1)
    step = 1 if ends else (symbol >> 4) + 1
    return length + size | 64 - length - size << 8 | step << 16 | 63 * ends << 24 | step << 32 | bias << 48


@helper
def _build_pairs(codes: Record, number: int) -> None:
    needs, singles, pairs = (
        codes.tables[number].needs,
        codes.entries[number * ENTRIES :],
        codes.entries[PAIRS + number * ENTRIES :],
    )
    for at in range(2**PEEK):
        first, pair = singles[at], pairs[at]
        length, step, rest = first.length, first.step, np.uint64(at << (first.length & 31) & 2**PEEK - 1)
        pair.whole = first.whole
        if length and length + needs[rest] <= PEEK and step <= PAIR_REACH and not first.jump:
            second, own_bits = singles[rest], at >> PEEK - length
            value = np.int16(own_bits + first.bias)
            if -128 <= value < 128:
                pair.length, pair.shift = length + second.length, second.shift - length
                pair.step, pair.jump, pair.first_value = step + second.step, second.jump, value
                pair.bias = second.bias - (own_bits << second.length)


@inlined
def _ends_block(symbol: int) -> bool:
    return symbol & 15 == 0 and symbol != 0xF0


@helper
def _build_leaps(table: Record, leaps: Record) -> None:
    leaps.length[1] = leaps.step[1] = 0
    for width in range(1, LEAP + 1):
        place, at = 16, 1 << width
        for length in range(1, width + 1):
            for _ in range(table.spec[length - 1]):
                symbol = int64(table.spec[place])
                whole, step = length + (symbol & 15), (symbol >> 4) + 1
                # What follows is the leap for the bits that are left, once for each value.
                rest, beyond = 1 << max(width - whole, 0), at + (1 << width - length)
                if _ends_block(symbol):
                    step, rest = END_OF_BLOCK, 1
                for start in range(at, beyond, rest):
                    for tail in range(rest):
                        to, after = np.uint64(start + tail), np.uint64(rest + tail)
                        leaps.length[to] = whole + leaps.length[after]
                        leaps.step[to] = step + leaps.step[after]
                place, at = place + 1, beyond
        for unknown in range(at, 2 << width):
            leaps.length[unknown], leaps.step[unknown] = 0, _NO_LEAP if width == LEAP else 0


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
