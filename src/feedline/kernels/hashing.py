"""XXH64, the hash table of the seek index, and finding and checking the cells of `Dataset.cache`.

The hash table has rows of (key, value), and a key of 0 marks a free row. The number of rows is a power of two,
and the caller keeps some of them free. A cell is the value of one column in one row of a dataset.
"""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.checked import read_word
from feedline.kernels.jit import helper, kernel, with_gil

_P1, _P2, _P3, _P4, _P5 = np.array(
    [0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5],
    np.uint64,
)
_ZERO = np.uint64(0)

_CELL, _OFFSET, _SIZE = 0, 1, 2  # the first fields of a cell's record; then come its shape and its checksum


@helper
def xxh64(content: Array, seed: int) -> np.int64:
    length, at, start = len(content), 0, np.uint64(seed)
    state = start + _P5
    if length >= 32:
        a, b, c, d = start + _P1 + _P2, start + _P2, start, start - _P1
        while at + 32 <= length:
            a, b = _round(a, read_word(content, at)), _round(b, read_word(content, at + 8))
            c, d = _round(c, read_word(content, at + 16)), _round(d, read_word(content, at + 24))
            at += 32
        state = _rotate_left(a, 1) + _rotate_left(b, 7) + _rotate_left(c, 12) + _rotate_left(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _round(_ZERO, lane)) * _P1 + _P4
    state += np.uint64(length)
    while at + 8 <= length:
        state = _rotate_left(state ^ _round(_ZERO, read_word(content, at)), 27) * _P1 + _P4
        at += 8
    if at + 4 <= length:
        word = content[at] | content[at + 1] << 8 | content[at + 2] << 16 | content[at + 3] << 24
        state = _rotate_left(state ^ np.uint64(word) * _P1, 23) * _P2 + _P3
        at += 4
    while at < length:
        state = _rotate_left(state ^ content[at] * _P5, 11) * _P1
        at += 1
    state = (state ^ state >> 33) * _P2
    state = (state ^ state >> 29) * _P3
    return np.int64(state ^ state >> 32)


@helper
def _round(state: np.uint64, word: np.uint64) -> np.uint64:
    word = state + word * _P2
    return np.uint64((word << 31 | word >> 33) * _P1)


@helper
def _rotate_left(word: np.uint64, count: int) -> np.uint64:
    return word << count | word >> 64 - count


@with_gil
def insert(table: Array, pairs: Array) -> int:
    """Insert (key, value) pairs, and return how many keys are new. A later value replaces an earlier one."""
    new = 0
    for pair in range(len(pairs)):
        key = pairs[pair, 0]
        if key != 0:
            row = _find_row(table, key)
            new += table[row, 0] == 0
            table[row, 0], table[row, 1] = key, pairs[pair, 1]
    return new


@with_gil
def find(table: Array, keys: Array, values: Array) -> tuple[int, int]:
    """Fill `values`, with -1 where a key is absent or 0. Return the count of absent keys, and the largest value."""
    absent, largest = 0, -1
    for at in range(len(keys)):
        row = _find_row(table, keys[at])
        values[at] = table[row, 1] if table[row, 0] else -1
        absent += table[row, 0] != keys[at]
        largest = max(largest, values[at])
    return absent, largest


@helper
def _find_row(table: Array, key: int) -> int:
    """Return the row that holds a key, or else the free row where it belongs."""
    row = key & len(table) - 1
    while table[row, 0] != 0 and table[row, 0] != key:
        row = row + 1 & len(table) - 1
    return row


@with_gil
def find_cells(out: Array, records: Array, record_numbers: Array, first_cell: int, rows: Array) -> bool:
    """Copy the record of each row's cell into `out`. Return False if one is absent, unchecked or another cell's.

    `record_numbers` has each cell's record, counted from 1. It is 0 if absent, and negative if still unchecked.
    """
    for sample in range(len(rows)):
        number = record_numbers[first_cell + rows[sample]]
        if number <= 0:
            return False
        for field in range(out.shape[1]):
            out[sample, field] = records[number - 1, field]
        if out[sample, _CELL] != first_cell + rows[sample]:
            return False
    return True


@with_gil
def locate_cells(indices: Array, records: Array, itemsize: int) -> bool:
    """Write where each cell starts, counted in items, and return whether all have one shape."""
    alike = True
    for sample in range(len(records)):
        indices[sample] = records[sample, _OFFSET] // itemsize
        for field in range(_SIZE, records.shape[1] - 1):
            alike &= records[sample, field] == records[0, field]
    return alike


@kernel
def copy_cells(out: Array, content: Array, indices: Array, itemsize: int) -> None:
    """Copy cells of one size into the rows of `out`."""
    for sample in range(len(out)):
        target, source = out[sample], content[indices[sample] * itemsize :]
        for at in range(np.uint64(len(target))):
            target[at] = source[at]


@kernel
def hash_cells(
    out: Array, record_bytes: Array, records: Array, content: Array, origin: int, salt: int
) -> None:
    """Write the checksum of each record with its cell. `content` holds the cells, and starts at the offset `origin`."""
    for sample in range(len(out)):
        start = records[sample, _OFFSET] - origin
        cell = content[start : start + records[sample, _SIZE]]
        out[sample] = xxh64(cell, int(xxh64(record_bytes[sample, :-8], salt)))
