"""The walk along a JPEG's scan, which checks it and notes the entry points where reading may start.

It needs no AC values, so it has its own tables of skips, each over all the symbols that it can see.

Each code waits for the one before it, so one walk leaves most of a processor idle. So four scouts go first, in turns,
each from its own quarter of the scan as if an MCU began there. A scout reads nonsense at first, but soon falls into
step with the true codes. Its notes say only what holds in any case: that if an MCU begins at this bit, its blocks
end at those. The walk takes the notes that fit, and reads the other MCUs itself.
"""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.checked import make_reader, read_bits, read_word, write
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.jpeg.headers import FIRST_DC_TABLE, TABLES, count_blocks
from feedline.kernels.jpeg.huffman import (
    decode_value,
    is_end_of_block,
    locate_entries,
    look_up_any,
)
from feedline.kernels.simd import address_of, match_lanes, memcpy, unlikely

POINT_BYTES = 8  # bytes: a position in bits, then the last DC coefficient of each component
_POSITION_BITS, _DC_BITS, _DC_BIAS = 28, 12, 2048

_SKIP_BITS = 12  # that choose a skip
_SKIP = np.dtype(  # type: ignore[call-overload]
    {"length": (np.uint8, 0), "jump": (np.uint8, 1), "step": (np.uint16, 2), "packed": (np.uint32, 0)}
)
_NO_SKIP = 65 << 16  # a step that leaves any block
# The skip for some bits is at the number that they make with a 1 before them. Long ones are built from short.
_SKIPS = 2 << _SKIP_BITS  # in a table

_SCOUTS = 4
_MAX_BLOCKS = 6  # in an MCU
_FAILED = 1 << 31  # marks the end of a block that did not end well
_ROUND = 64  # the most steps between looks at how far the scouts have come
_MIN_SCOUTED_BITS = 8 * 2048
_PLACE = np.dtype([("skips", np.uint16), ("room", np.uint16)])
_PLACE_BYTES = _PLACE.itemsize
_SCOUT = np.dtype(
    [
        ("position", np.int64),  # in bits
        ("index", np.int64),  # of its last coefficient, counting from the MCU in which the round began
        ("first", np.int64),  # its note on where that MCU begins
        ("stop", np.int64),  # and on the block that it has not finished
        ("recent", np.uint32, _MAX_BLOCKS + _ROUND),  # where the blocks that `index` counts through end
    ]
)
WALKER = np.dtype(
    [
        ("skips", _SKIP, TABLES * _SKIPS),
        # For each coefficient of some MCUs: the table for a symbol that starts there, and what is left of its block.
        ("places", _PLACE, 64 * (_MAX_BLOCKS + _ROUND)),
        ("scouts", _SCOUT, _SCOUTS),
        ("stalled", np.int64),  # a bit for each scout that can take no skip
    ]
)
_read_round, _read_mcu = make_reader(_ROUND), make_reader(8)


@inlined
def measure_notes(header: Record) -> int:
    """Return how many uint32 the notes on a scan need. A scout stops at twice its share of the blocks."""
    return _SCOUTS * _measure_share(header) + _MAX_BLOCKS + 1


@inlined
def _measure_share(header: Record) -> int:
    return int(header.mcus * count_blocks(header) // 2 + 2 * _ROUND)


@helper
def walk(
    header: Record,
    codes: Record,
    walker: Record,
    stream: Array,
    ends: Array,
    spacing: int,
    points: Array,
    notes: Array,
) -> bool:
    """Write an entry point for every `spacing` MCUs of each row. Return False if the scan is irregular anywhere."""
    position = interval = column = next_point = noted = luma = blue = red = scout = at = int64(0)
    blocks, until_restart, own = count_blocks(header), header.interval, len(notes) - _MAX_BLOCKS - 1
    luma_blocks, period = header.h_sampling * header.v_sampling, _load_tables(header, codes, walker)
    _send_scouts(header, codes, walker, stream, 8 * ends[len(ends) - 1], notes)
    stop = walker.scouts[0].stop
    dc = locate_entries(header.dc[0]), locate_entries(header.dc[1]), locate_entries(header.dc[2])
    for mcu in range(header.mcus):
        if column == next_point:
            predictors = luma + _DC_BIAS | blue + _DC_BIAS << _DC_BITS | red + _DC_BIAS << 2 * _DC_BITS
            write(points, noted, position | predictors << _POSITION_BITS)
            noted, next_point = noted + POINT_BYTES, next_point + spacing
        column += 1
        if column == header.mcus_across:
            column = next_point = 0

        is_noted = _fits(notes, at, stop, blocks, position)
        if unlikely(not is_noted):
            while scout < _SCOUTS - 1 and _get_start(notes, stop) <= position:
                scout += 1
                at, stop = scout * _measure_share(header), walker.scouts[scout].stop
            while at + period < stop and _get_start(notes, at) < position:
                at += period
            is_noted = _fits(notes, at, stop, blocks, position)
            if not (is_noted or _skip_mcu(codes, walker, stream, position, notes[own : own + blocks + 1])):
                return False
        starts, at = (at, at + blocks) if is_noted else (own, at)
        luma += _read_dc(codes, dc[0], stream, position)
        for block in range(starts + 1, starts + luma_blocks):
            luma += _read_dc(codes, dc[0], stream, notes[np.uint64(block)])
        if header.components == 3:
            blue += _read_dc(codes, dc[1], stream, notes[np.uint64(starts + luma_blocks)])
            red += _read_dc(codes, dc[2], stream, notes[np.uint64(starts + luma_blocks + 1)])
        position = int64(notes[np.uint64(starts + blocks)])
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


@inlined
def _fits(notes: Array, at: int, stop: int, blocks: int, position: int) -> bool:
    """Return whether the notes from `at` to `stop` begin with a whole, regular MCU at this position."""
    if at + blocks > stop or _get_start(notes, at) != position:
        return False
    return not match_lanes(_read_mcu(notes, at + 1) >> 31, 1) & (1 << blocks) - 1


@inlined
def _read_dc(codes: Record, first_entry: int, stream: Array, position: int) -> int:
    bits = read_bits(stream, position)
    return int(int64(decode_value(look_up_any(codes, first_entry, bits), bits)))


@helper
def _load_tables(header: Record, codes: Record, walker: Record) -> int:
    """Fill in an image's skips and the places of one MCU, and return after how many blocks the tables repeat."""
    blocks, period = count_blocks(header), 1
    for block in range(blocks):
        component, places = max(0, block + header.components - blocks), walker.places[64 * block :]
        dc, ac = header.dc[component], header.ac[component]
        for table in (dc, ac):
            if not codes.tables[table].has_skips:
                _build_skips(codes.tables[table], walker.skips[table * _SKIPS :], table >= FIRST_DC_TABLE)
                codes.tables[table].has_skips = True
        for step in range(64):
            places[step].skips, places[step].room = _locate_skips(ac if step else dc), 64 - step
        if ac != header.ac[0] or dc != header.dc[0]:
            period = blocks
    return period


@helper
def _send_scouts(
    header: Record, codes: Record, walker: Record, stream: Array, size: int, notes: Array
) -> None:
    """Send the scouts along a scan of `size` bits. Each notes where its blocks begin, in its own share of the notes."""
    blocks, share, goes_on = count_blocks(header), _measure_share(header), size >= _MIN_SCOUTED_BITS
    for at in range(64 * blocks, len(walker.places) if goes_on else 0, 64):
        memcpy(
            address_of(walker.places[at:]), address_of(walker.places[at - 64 * blocks :]), 64 * _PLACE_BYTES
        )
    for number in range(_SCOUTS):
        scout = walker.scouts[number]
        scout.first = scout.stop = number * share
        notes[scout.stop] = scout.position = size // _SCOUTS * number
        scout.index = -1
    while goes_on:
        _advance_scouts(walker, stream)
        for number in range(_SCOUTS):
            scout = walker.scouts[number]
            if walker.stalled >> number & 1:
                scout.position, scout.index, failure = _skip_symbols(
                    codes, walker, stream, scout.position, scout.index
                )
                scout.recent[np.uint64(scout.index) >> 6] = scout.position | failure
            write(notes, scout.stop + 1, _read_round(scout.recent, scout.stop - scout.first))
            finished = scout.index + 1 >> 6
            passed = finished - int64(np.uint32(finished) % np.uint32(blocks))
            scout.first, scout.stop = scout.first + passed, scout.first + finished
            scout.index -= 64 * passed
            goes_on &= scout.position < size and scout.stop + _ROUND < (number + 1) * share


@helper
def _advance_scouts(walker: Record, stream: Array) -> None:
    """Take a round of skips, or fewer if a scout stalls. Positions and indices are scalars, to stay in registers."""
    first, second, third, fourth = walker.scouts[0], walker.scouts[1], walker.scouts[2], walker.scouts[3]
    a, b, c, d = first.position, second.position, third.position, fourth.position
    i, j, k, m = first.index, second.index, third.index, fourth.index
    walker.stalled = 0
    for _ in range(_ROUND):
        a, i = _advance_scout(walker, stream, 0, a, i)
        b, j = _advance_scout(walker, stream, 1, b, j)
        c, k = _advance_scout(walker, stream, 2, c, k)
        d, m = _advance_scout(walker, stream, 3, d, m)
        if walker.stalled:
            break
    first.position, second.position, third.position, fourth.position = a, b, c, d
    first.index, second.index, third.index, fourth.index = i, j, k, m


@inlined
def _advance_scout(walker: Record, stream: Array, number: int, position: int, index: int) -> tuple[int, int]:
    """Take one skip, with no branch at the end of a block. Returns the new position and index."""
    place = walker.places[np.uint64(index + 1)]
    skip = _look_up_skip(walker, place, stream, position)
    if unlikely(skip.step > place.room):  # the code is long, or the skip would go on into the next block
        walker.stalled |= 1 << number
        return position, index
    position, index = position + skip.length, index + skip.step | skip.jump
    walker.scouts[np.uint64(number)].recent[np.uint64(index) >> 6] = position
    return position, index


@helper
def _skip_mcu(codes: Record, walker: Record, stream: Array, position: int, starts: Array) -> bool:
    """Note where each later block of an MCU begins and where the last ends, and return whether all are regular."""
    index = int64(-1)
    while index < 64 * (len(starts) - 1) - 1:
        place = walker.places[np.uint64(index + 1)]
        skip = _look_up_skip(walker, place, stream, position)
        if unlikely(skip.step > place.room):
            position, index, failure = _skip_symbols(codes, walker, stream, position, index)
            if failure:
                return False
        else:
            position, index = position + skip.length, index + skip.step | skip.jump
        starts[np.uint64(index + 64) >> 6] = position
    return True


@inlined
def _look_up_skip(walker: Record, place: Record, stream: Array, position: int) -> Record:
    return walker.skips[np.uint64(place.skips) + (read_bits(stream, position) >> 64 - _SKIP_BITS)]


@helper
def _skip_symbols(
    codes: Record, walker: Record, stream: Array, position: int, index: int
) -> tuple[int, int, int]:
    """Pass one symbol, or the rest of a block that is nearly full, where further skips would fail too.

    Returns the position, the index of the last coefficient, and 0 or `_FAILED`.
    """
    while True:
        place = walker.places[np.uint64(index + 1)]
        entry = look_up_any(codes, locate_entries(int64(place.skips) // _SKIPS), read_bits(stream, position))
        if entry.shift == 0 or entry.step > place.room:
            return position + 1, index + place.room, _FAILED
        position, index = position - entry.shift, index + entry.step | entry.jump
        if not 56 <= index & 63 < 63:
            return position, index, 0


@inlined
def _locate_skips(table: int) -> int:
    """Return where a table's skips for `_SKIP_BITS` bits begin."""
    return table * _SKIPS + _SKIPS // 2


@inlined
def _get_start(notes: Array, at: int) -> int:
    return int(int64(notes[np.uint64(at)]) & _FAILED - 1)


@helper
def _build_skips(table: Record, skips: Array, is_dc: bool) -> None:
    """Fill in a table's skips. Those of a DC table take one symbol, since another table comes next."""
    skips[1].packed = 0
    for width in range(_SKIP_BITS if is_dc else 1, _SKIP_BITS + 1):
        index, at = 16, 1 << width
        for length in range(1, width + 1):
            for _ in range(table.spec[length - 1]):
                symbol = int64(table.spec[index])
                symbol_bits, ends_block = length + (symbol & 15), not is_dc and is_end_of_block(symbol)
                skip = symbol_bits | (63 << 8 | 1 << 16 if ends_block else (symbol >> 4) + 1 << 16)
                # What follows is the skip for the bits that are left, once for each value.
                rest, stop = 1 << max(width - symbol_bits, 0), at + (1 << width - length)
                if is_dc or ends_block or rest == 1:
                    for to in range(at, stop):
                        skips[np.uint64(to)].packed = skip
                else:
                    for start in range(at, stop, rest):
                        for tail in range(rest):
                            skips[np.uint64(start + tail)].packed = (
                                skip + skips[np.uint64(rest + tail)].packed
                            )
                index, at = index + 1, stop
        for unknown in range(at, 2 << width):
            skips[unknown].packed = _NO_SKIP if width == _SKIP_BITS else 0
