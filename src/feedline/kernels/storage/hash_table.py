"""A hash table of int64 keys and values, as rows of an array. Keys are hashes already, and 0 marks a free row.

The number of rows is a power of two, and the caller keeps some of them free.
"""

from feedline.core.spec import Array
from feedline.kernels.jit import helper, with_gil


@with_gil
def insert(table: Array, pairs: Array) -> int:
    """A later value replaces an earlier one. Returns how many keys are new."""
    new = 0
    for pair in range(len(pairs)):
        key = pairs[pair, 0]
        if key != 0:
            row = _row_of(table, key)
            new += table[row, 0] == 0
            table[row, 0], table[row, 1] = key, pairs[pair, 1]
    return new


@with_gil
def find(table: Array, keys: Array, values: Array) -> tuple[int, int]:
    """Fill `values`, with -1 where a key is absent or 0. Returns the count absent and the largest value."""
    absent, largest = 0, -1
    for at in range(len(keys)):
        row = _row_of(table, keys[at])
        values[at] = table[row, 1] if table[row, 0] else -1
        absent += table[row, 0] != keys[at]
        largest = max(largest, values[at])
    return absent, largest


@helper
def _row_of(table: Array, key: int) -> int:
    row = key & len(table) - 1
    while table[row, 0] != 0 and table[row, 0] != key:
        row = row + 1 & len(table) - 1
    return row
