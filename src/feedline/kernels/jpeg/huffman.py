"""Huffman tables, and a scan without its escapes.

A symbol is a code and then the bits of a value. Reading takes one or two symbols at a time, from a table of
entries. The walk needs no AC values, so it has its own table of skips, each over all the symbols that it can see.
"""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.checked import make_reader, write
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.jpeg.headers import FIRST_DC_TABLE, TABLES
from feedline.kernels.simd import count_ones, find_lowest_one, match_lanes, unlikely

_PEEK_BITS, SKIP_BITS = 11, 12  # bits that choose an entry, and a skip
# Of one table. The last describes the latest symbol that was too long for the others.
ENTRIES = 2**_PEEK_BITS + 1
PAIRS = TABLES * ENTRIES  # how far after an AC table's entries are those that take two symbols if they can
PAIR_REACH = 4  # the longest step that the first of two may make, since it must not fill its block

ENTRY = np.dtype(  # type: ignore[call-overload]  # NumPy's stubs lack this form, whose fields may overlap
    {
        "length": (np.uint8, 0),  # in bits; 0 if that takes more of them to tell
        "shift": (np.uint8, 1),  # 64 - length
        "step": (np.uint8, 2),  # from the coefficient before to the last symbol's
        "jump": (np.uint8, 3),  # bits to set after that step: 63 for the end of a block
        "first_step": (np.uint8, 4),  # and to the first symbol's
        "first_value": (np.int8, 5),  # 0 if there is only one
        "bias": (np.int16, 6),  # what turns all the bits into the last symbol's value
        "packed": (np.int64, 0),
    }
)
SKIP = np.dtype(  # type: ignore[call-overload]
    {"length": (np.uint8, 0), "jump": (np.uint8, 1), "step": (np.uint16, 2), "packed": (np.uint32, 0)}
)
_NO_SKIP = 65 << 16  # a step that leaves any block
# The skip for some bits is at the number that they make with a 1 before them. Long ones are built from short.
SKIPS = 2 << SKIP_BITS  # in a table
_TABLE = np.dtype(
    [
        ("spec", np.uint8, 16 + 256),  # as in the file: a count for each length, then the symbols
        # By length: the first 16-bit pattern beyond its codes, and what turns a code into an index into `spec`.
        ("limit", np.int64, 17),
        ("offset", np.int64, 17),
        ("needs", np.uint8, 2**_PEEK_BITS),  # by entry: how many bits it takes to choose it
        ("has_entries", np.int64),
        ("has_skips", np.int64),
    ]
)
CODES = np.dtype(
    [
        ("entries", ENTRY, PAIRS + FIRST_DC_TABLE * ENTRIES),
        ("tables", _TABLE, TABLES),
        ("skips", SKIP, TABLES * SKIPS),
    ]
)

_RST0, EOI = 0xD0, 0xD9
_RUN = 64
_read_run = make_reader(_RUN)


@helper
def unstuff(content: Array, at: int, stream: Array, ends: Array) -> int:
    """Copy the scan at `at` into `stream` without its escapes and markers, and note where each restart interval ends.

    Returns the offset of the marker that follows the scan, or 0 unless the others are the expected restarts, in order.
    """
    size, interval = 0, 0
    while at + 1 < len(content):
        if at + 2 * _RUN + 2 < len(content):
            run = _read_run(content, at)
            write(stream, size, run)
            escapes = match_lanes(run, 0xFF)
            # Left to the code below: markers, and an escape whose zero is in the next run.
            stops = escapes & (~match_lanes(_read_run(content, at + 1), 0) | -(2**63))
            escapes &= stops - 1 & ~stops
            zeros, to = count_ones(escapes), size + 1
            # Once even for no escape, which is quicker than to guess wrongly whether there is one.
            while True:
                lane = find_lowest_one(escapes)
                write(stream, to + lane, _read_run(content, at + lane + 2))
                escapes, to = escapes & escapes - 1, to - 1
                if not escapes:
                    break
            if not unlikely(stops != 0):
                at, size = at + _RUN, size + _RUN - zeros
                continue
            at, size = at + find_lowest_one(stops), size + find_lowest_one(stops) - zeros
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
            return at - 2
        if marker != _RST0 + (interval & 7):
            break
        interval += 1
    return 0


@helper
def load_table(codes: Record, table_id: int, content: Array, start: int, for_walk: bool) -> bool:
    """Load the Huffman table at `start` in a file, and return whether it is valid."""
    table, size = codes.tables[table_id], 16
    for at in range(16):
        size += content[start + at]
    for at in range(size):  # most encoders write the same tables each time
        table.has_entries &= table.spec[at] == content[start + at]
        table.spec[at] = content[start + at]
    if not table.has_entries:
        if not _build_entries(codes, table_id):
            return False
        table.has_entries, table.has_skips = True, False
        if table_id < FIRST_DC_TABLE:
            _build_pairs(codes, table_id)
    if for_walk and not table.has_skips:
        _build_skips(table, codes.skips[table_id * SKIPS :], table_id >= FIRST_DC_TABLE)
        table.has_skips = True
    return True


@inlined
def look_up(codes: Record, first_entry: int, bits: np.uint64) -> Record:
    """Return the entry for the symbols that `bits` start with, in the table that begins at `first_entry`."""
    return codes.entries[np.uint64(first_entry) + (bits >> 64 - _PEEK_BITS)]


@inlined
def look_up_long(codes: Record, first_entry: int, bits: np.uint64) -> Record:
    """Decode a symbol whose entry has length 0. If the result has length 0 too, the bits start no valid code."""
    table_id, pattern = first_entry % PAIRS // ENTRIES, int64(bits >> 47)
    table, entry = codes.tables[table_id], codes.entries[(table_id + 1) * ENTRIES - 1]
    entry.packed, entry.step, entry.first_step = 0, 1, 1  # so that reading moves on, and stays in bounds
    for length in range(_PEEK_BITS, 17):
        if pattern >> 1 < table.limit[length]:
            symbol = int64(table.spec[table.offset[length] + (pattern >> 17 - length)])
            entry.packed = _pack_entry(table_id, length, pattern >> 16 - length, symbol)
            break
    return entry


@inlined
def decode_value(entry: Record, bits: np.uint64) -> np.int16:
    """Return the coefficient of an entry's last symbol."""
    return np.int16(int64(bits >> (entry.shift & 63)) + entry.bias)


@inlined
def look_up_any(codes: Record, first_entry: int, bits: np.uint64) -> Record:
    entry = look_up(codes, first_entry, bits)
    return look_up_long(codes, first_entry, bits) if unlikely(entry.length == 0) else entry


@helper
def _build_entries(codes: Record, table_id: int) -> bool:
    """Fill in the entries for single symbols, and return whether the table is valid."""
    table, entries = codes.tables[table_id], codes.entries[table_id * ENTRIES :]
    for at in range(2**_PEEK_BITS):
        entries[at].packed, table.needs[at] = 0, _PEEK_BITS + 1
    index, code = 16, 0
    for length in range(1, 17):
        table.offset[length] = index - code
        for _ in range(table.spec[length - 1]):
            symbol = int64(table.spec[index])
            # No code may be all ones.
            if code + 1 >= 1 << length or (table_id >= FIRST_DC_TABLE and symbol > 15):
                return False
            signed = symbol & 15 != 0  # then an entry also needs the value's first bit
            spare = _PEEK_BITS - length - signed
            for sign in range(1 + signed if spare >= 0 else 0):
                packed = _pack_entry(table_id, length, 2 * code + sign, symbol)
                start = (code << signed) + sign << spare
                for at in range(1 << spare):
                    entries[np.uint64(start + at)].packed = packed
                    table.needs[np.uint64(start + at)] = length + signed
            index, code = index + 1, code + 1
        table.limit[length] = code << 16 - length
        code <<= 1
    return True


@inlined
def _pack_entry(table_id: int, length: int, code_and_sign: int, symbol: int) -> int:
    """Return the entry for one symbol, as an int64. A value whose first bit is 0 is negative."""
    size, ends = symbol & 15, table_id < FIRST_DC_TABLE and _is_end_of_block(symbol)
    bias = -(code_and_sign >> 1 << size) - (0 if code_and_sign & 1 else (1 << size) - 1)
    step = 1 if ends else (symbol >> 4) + 1
    return length + size | 64 - length - size << 8 | step << 16 | 63 * ends << 24 | step << 32 | bias << 48


@helper
def _build_pairs(codes: Record, table_id: int) -> None:
    """Fill in the entries that take two symbols at once, where both fit in the bits that choose an entry."""
    needs = codes.tables[table_id].needs
    singles, pairs = codes.entries[table_id * ENTRIES :], codes.entries[PAIRS + table_id * ENTRIES :]
    at = 0
    while at < 2**_PEEK_BITS:
        first = singles[np.uint64(at)]
        single, length, step = first.packed, int64(first.length), int64(first.step)
        spare = max(_PEEK_BITS - length, 0) if length else 0
        first_bits = at >> spare
        value = int64(np.int16(first_bits + first.bias))
        room = spare if step <= PAIR_REACH and not first.jump and -128 <= value < 128 else 0
        # The fields of `ENTRY` are added all at once, since none of them can overflow but the last.
        added = length - (length << 8) + (step << 16) + (step << 32) + ((value & 255) << 40)
        for tail in range(1 << spare):
            rest = np.uint64(tail << _PEEK_BITS - spare)
            second = singles[rest].packed
            pair = (second & ~(255 << 32)) + added - (first_bits << 48 << (second & 63))
            pairs[np.uint64(at + tail)].packed = pair if needs[rest] <= room else single
        at += 1 << spare


@inlined
def _is_end_of_block(symbol: int) -> bool:
    return symbol & 15 == 0 and symbol != 0xF0


@helper
def _build_skips(table: Record, skips: Array, is_dc: bool) -> None:
    """Fill in a table's skips. Those of a DC table take one symbol, since another table comes next."""
    skips[1].packed = 0
    for width in range(SKIP_BITS if is_dc else 1, SKIP_BITS + 1):
        index, at = 16, 1 << width
        for length in range(1, width + 1):
            for _ in range(table.spec[length - 1]):
                symbol = int64(table.spec[index])
                symbol_bits, ends_block = length + (symbol & 15), not is_dc and _is_end_of_block(symbol)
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
            skips[unknown].packed = _NO_SKIP if width == SKIP_BITS else 0
