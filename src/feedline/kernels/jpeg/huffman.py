"""Huffman tables, and a scan without its escapes.

A symbol is a code and then the bits of a value. Reading looks up an entry, which takes a few symbols at once.
"""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.checked import make_reader, write
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.jpeg.headers import FIRST_DC_TABLE, TABLES
from feedline.kernels.simd import address_of, count_ones, find_lowest_one, match_lanes, prefetch, unlikely

_AC_BITS, _DC_BITS = 11, 8  # that choose an entry
_ENTRIES = 2**_AC_BITS + 64  # room for one table
CHAINS = TABLES * _ENTRIES  # how far after an AC table's entries are those that take several symbols
REACH = 3  # how many coefficients an entry may hold before its last symbol's. They must not fill a block
_LEADING = 2 ** (8 * REACH) - 1
# Scratch for building chains. The entry for fewer bits is at the number that they make with a 1 before them.
_SHORTER = CHAINS + FIRST_DC_TABLE * _ENTRIES

ENTRY = np.dtype(  # type: ignore[call-overload]  # NumPy's stubs lack this form, whose fields may overlap
    {
        # Before these are `REACH` int8: the next coefficients, as far as all symbols but the last give them.
        "shift": (np.int8, 3),  # minus its length in bits; 0 if that takes more of them to tell
        "step": (np.uint8, 4),  # from the coefficient before to the last symbol's
        "jump": (np.uint8, 5),  # bits to set after that step: 63 for the end of a block
        "bias": (np.int16, 6),  # what turns all the bits into the last symbol's value
        "packed": (np.int64, 0),
    }
)
_TABLE = np.dtype(
    [
        ("spec", np.uint8, 16 + 256),  # as in the file: a count for each length, then the symbols
        # By length: the first 16-bit pattern beyond its codes, and what turns a code into an index into `spec`.
        ("limit", np.int32, 17),
        ("offset", np.int32, 17),
        ("needs", np.uint8, 2**_AC_BITS),  # by entry: how many bits it takes to choose it
        ("has_entries", np.int64),
        ("has_skips", np.int64),
    ]
)
CODES = np.dtype(
    [
        ("entries", ENTRY, _SHORTER + 2**_AC_BITS),
        ("tables", _TABLE, TABLES),
    ]
)

_RST0, EOI = 0xD0, 0xD9
_RUN = 64
_read_run, _read_limits = make_reader(_RUN), make_reader(16)


@helper
def unstuff(content: Array, at: int, stream: Array, ends: Array) -> int:
    """Copy the scan at `at` into `stream` without its escapes and markers, and note where each restart interval ends.

    Returns the offset of the marker that follows the scan, or 0 unless the others are the expected restarts, in order.
    """
    size, interval = 0, 0
    while at + 1 < len(content):
        if at + 2 * _RUN + 2 < len(content):
            prefetch(address_of(content) + at + 32 * _RUN)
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
def load_table(codes: Record, table_id: int, content: Array, start: int) -> bool:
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
            _build_chains(codes, table_id)
    return True


@inlined
def locate_entries(table_id: int) -> int:
    """Return where a table's entries begin. Its low six bits are also the shift that turns bits into an index."""
    return int(table_id * _ENTRIES + 64 - (_AC_BITS if table_id < FIRST_DC_TABLE else _DC_BITS))


@inlined
def look_up(codes: Record, first_entry: int, bits: np.uint64) -> Record:
    """Return the entry for the symbols that `bits` start with, in the table that begins at `first_entry`."""
    return codes.entries[np.uint64(first_entry) + (bits >> np.uint64(first_entry & 63))]


@inlined
def look_up_long(codes: Record, first_entry: int, bits: np.uint64) -> Record:
    """Decode a symbol whose entry has no length. If the result has none either, the bits start no valid code."""
    table_id = int64(np.uint64(first_entry) % np.uint64(CHAINS) // np.uint64(_ENTRIES))
    pattern = int64(bits >> 47)  # the longest code, and the first bit of a value
    table, entry = codes.tables[np.uint64(table_id)], codes.entries[0]  # which no table uses
    length = 1 + count_ones(match_lanes(_read_limits(table.limit, 1) - 1 - (pattern >> 1) >> 31, -1))
    entry.packed, entry.step = 0, 1  # so that reading moves on
    if length <= 16:
        symbol = int64(table.spec[np.uint64(table.offset[np.uint64(length)] + (pattern >> 17 - length))])
        entry.packed = _pack_entry(table_id, length, pattern >> 16 - length, symbol)
    return entry


@inlined
def decode_value(entry: Record, bits: np.uint64) -> np.int16:
    """Return the coefficient of an entry's last symbol."""
    return np.int16(int64(bits >> np.uint64(entry.shift & 63)) + entry.bias)


@inlined
def look_up_any(codes: Record, first_entry: int, bits: np.uint64) -> Record:
    entry = look_up(codes, first_entry, bits)
    return look_up_long(codes, first_entry, bits) if unlikely(entry.shift == 0) else entry


@helper
def _build_entries(codes: Record, table_id: int) -> bool:
    """Fill in the entries for single symbols, and return whether the table is valid."""
    table, entries = codes.tables[table_id], codes.entries[locate_entries(table_id) :]
    width, index, code, filled = -locate_entries(table_id) & 63, 16, 0, 0
    for length in range(1, 17):
        table.offset[length] = index - code
        for _ in range(table.spec[length - 1]):
            symbol = int64(table.spec[index])
            # No code may be all ones.
            if code + 1 >= 1 << length or (table_id >= FIRST_DC_TABLE and symbol > 15):
                return False
            signed = symbol & 15 != 0  # then an entry also needs the value's first bit
            spare = width - length - signed
            for sign in range(1 + signed if spare >= 0 else 0):
                packed = _pack_entry(table_id, length, 2 * code + sign, symbol)
                for at in range(filled, filled + (1 << spare)):
                    entries[np.uint64(at)].packed, table.needs[np.uint64(at)] = packed, length + signed
                filled += 1 << spare
            if spare == -1 and length == width:
                entries[filled].packed, table.needs[filled], filled = 0, width + 1, filled + 1
            index, code = index + 1, code + 1
        table.limit[length] = code << 16 - length
        code <<= 1
    for at in range(filled, 1 << width):
        entries[np.uint64(at)].packed, table.needs[np.uint64(at)] = 0, width + 1
    return True


@inlined
def _pack_entry(table_id: int, length: int, code_and_sign: int, symbol: int) -> int:
    """Return the entry for one symbol, as an int64. A value whose first bit is 0 is negative."""
    size, ends = symbol & 15, table_id < FIRST_DC_TABLE and is_end_of_block(symbol)
    bias = -(code_and_sign >> 1 << size) - (0 if code_and_sign & 1 else (1 << size) - 1)
    step = 1 if ends else (symbol >> 4) + 1
    return 256 - length - size << 24 | step << 32 | 63 * ends << 40 | bias << 48


@helper
def _build_chains(codes: Record, table_id: int) -> None:
    """Fill in the entries that take as many symbols as the bits tell. Those for more bits are built from fewer."""
    needs, singles = codes.tables[table_id].needs, codes.entries[locate_entries(table_id) :]
    for width in range(1, _AC_BITS + 1):
        start = CHAINS + locate_entries(table_id) if width == _AC_BITS else _SHORTER + (1 << width)
        at, chains = 0, codes.entries[start:]
        while at < 1 << width:
            padded = np.uint64(at << _AC_BITS - width)
            first, unseen = singles[padded], width - needs[padded]
            single, length, step = first.packed if unseen >= 0 else 0, -int64(first.shift), int64(first.step)
            spare = width - length if unseen >= 0 else 0
            value = int64(np.int16((at >> max(spare, 0)) + first.bias))
            if spare < 1 or step > REACH or first.jump or abs(value) > 127:
                count = 1 << max(unseen, 0)
                for tail in range(count):
                    chains[np.uint64(at + tail)].packed = single
                at += count
                continue
            # The fields of `ENTRY` are added all at once, since none of them can overflow but the last.
            added = ((value & 255) << 8 * step - 8) - (length << 24) + (step << 32)
            for tail in range(1 << spare):
                rest = codes.entries[np.uint64(_SHORTER + (1 << spare) + tail)].packed
                leading = (rest & _LEADING) << 8 * step
                chain = (rest & ~_LEADING) + leading + added - (at >> spare << 48 << (-(rest >> 24) & 63))
                chains[np.uint64(at + tail)].packed = chain if (rest != 0) & (leading <= _LEADING) else single
            at += 1 << spare


@inlined
def is_end_of_block(symbol: int) -> bool:
    return symbol & 15 == 0 and symbol != 0xF0
