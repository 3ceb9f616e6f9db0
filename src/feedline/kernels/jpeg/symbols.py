"""Reading the Huffman symbols of a JPEG's window into coefficients, which lie in the order of the scan.

Within one row of MCUs each symbol waits for the one before, and no processor can guess where a block ends. So a few
cursors take turns, each in its own row, and what a symbol means comes from tables instead of branches. A cursor reads
a run of MCUs: up to `BLOCKS` of them, or as far as the next restart.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types

from feedline.core.spec import Array
from feedline.kernels.checked import read_bits, write
from feedline.kernels.jit import Record, helper, inlined
from feedline.kernels.jpeg.blocks import BLOCKS, GROUP
from feedline.kernels.jpeg.headers import count_blocks
from feedline.kernels.jpeg.huffman import (
    CHAINS,
    CODES,
    REACH,
    decode_value,
    locate_entries,
    look_up,
    look_up_long,
)
from feedline.kernels.simd import Vector, emit_shuffle, find_lowest_one, instruction, unlikely

CURSORS = 4
ROW_VALUES = 6 * GROUP + 160  # for each cursor, with room for a run of zeros that goes too far
STREAM_SLACK = 4 * ROW_VALUES  # bytes that may be read past the end before that is noticed
_AT_STOP = 1 << CURSORS

_CURSOR = np.dtype(
    [
        ("is_busy", np.int64),
        ("position", np.int64),  # in bits
        ("index", np.int64),  # of the last coefficient, counting through the cursor's MCUs
        ("stop", np.int64),  # the index at which its run ends
        ("row", np.int64),
        ("column", np.int64),  # of the window, at which its MCUs begin
        ("done", np.int64),  # of those MCUs, before this run
        ("until_restart", np.int64),  # MCUs from this run's start to the next restart
        ("predictors", np.int64, 3),  # each component's last DC coefficient
    ]
)
READER = np.dtype(
    [
        ("codes", CODES),  # here, so that one register reaches all that reading needs
        ("coefficients", np.int16, CURSORS * ROW_VALUES),
        ("tables", np.uint16, ROW_VALUES),  # the first entry of the table for a symbol that starts at each
        ("cursors", _CURSOR, CURSORS),
        ("events", np.int64),
    ]
)


@helper
def prepare_reader(reader: Record, header: Record) -> None:
    """Work out for an image which table decodes each coefficient, zero the coefficients, and free the cursors."""
    blocks = count_blocks(header)
    for block in range(BLOCKS * blocks):
        component, tables = max(0, block % blocks + header.components - blocks), reader.tables[64 * block :]
        singles = locate_entries(header.ac[component])
        for step in range(64):
            tables[step] = singles + (CHAINS if step < 64 - REACH else 0)
        tables[0] = locate_entries(header.dc[component])
    for slot in range(len(reader.coefficients)):
        reader.coefficients[slot] = 0
    for number in range(CURSORS):
        cursor = reader.cursors[number]
        cursor.is_busy = cursor.index = cursor.stop = 0


@inlined
def begin_run(cursor: Record, header: Record, count: int) -> None:
    """Set a cursor to read the rest of its `count` MCUs, or as far as the next restart."""
    size = 64 * count_blocks(header)
    cursor.index = size * cursor.done - 1
    cursor.stop = size * min(count, cursor.done + cursor.until_restart) - 1


@helper
def end_run(cursor: Record, header: Record, coefficients: Array) -> None:
    """Add up the DC coefficients of a run, which so far are differences, and pass any restart that follows it."""
    luma_blocks, at = header.h_sampling * header.v_sampling, 64 * count_blocks(header) * cursor.done
    luma, blue, red, count = cursor.predictors[0], cursor.predictors[1], cursor.predictors[2], 0
    while at < cursor.stop:
        luma = _accumulate(coefficients, at, luma)
        for block in range(1, luma_blocks):
            luma = _accumulate(coefficients, at + 64 * block, luma)
        at, count = at + 64 * luma_blocks, count + 1
        if header.components == 3:
            blue, red = _accumulate(coefficients, at, blue), _accumulate(coefficients, at + 64, red)
            at += 128
    cursor.done, cursor.until_restart = cursor.done + count, cursor.until_restart - count
    if not cursor.until_restart:
        cursor.position, cursor.until_restart = cursor.position + 7 & -8, header.interval
        luma = blue = red = 0
    cursor.predictors[0], cursor.predictors[1], cursor.predictors[2] = luma, blue, red


@inlined
def _accumulate(coefficients: Array, at: int, total: int) -> int:
    total += int(coefficients[np.uint64(at)])
    coefficients[np.uint64(at)] = total
    return total


@helper
def read_symbols(reader: Record, stream: Array) -> None:
    """Advance the busy cursors until one comes to the end of its run."""
    while True:
        events = _read_short_symbols(reader, stream)
        if events & _AT_STOP:
            return
        number = find_lowest_one(events)
        cursor = reader.cursors[np.uint64(number)]
        bits = read_bits(stream, cursor.position)
        entry = look_up_long(reader.codes, int64(reader.tables[np.uint64(cursor.index + 1)]), bits)
        cursor.position, cursor.index = cursor.position - entry.shift, cursor.index + entry.step | entry.jump
        reader.coefficients[np.uint64(number * ROW_VALUES + cursor.index)] = decode_value(entry, bits)


@inlined
def _read_short_symbols(reader: Record, stream: Array) -> int:
    """Advance the cursors until one stops. Returns a bit for each that is at a long code, and perhaps `_AT_STOP`.

    Positions and indices are scalars meanwhile. Only with nothing else in the loop do they stay in registers.
    """
    first, second, third, fourth = reader.cursors[0], reader.cursors[1], reader.cursors[2], reader.cursors[3]
    a, b, c, d = first.position, second.position, third.position, fourth.position
    i, j, k, m = first.index, second.index, third.index, fourth.index
    reader.events = 0
    while not reader.events:
        a, i = _read_symbol(reader, stream, 0, a, i)
        b, j = _read_symbol(reader, stream, 1, b, j)
        c, k = _read_symbol(reader, stream, 2, c, k)
        d, m = _read_symbol(reader, stream, 3, d, m)
    first.position, second.position, third.position, fourth.position = a, b, c, d
    first.index, second.index, third.index, fourth.index = i, j, k, m
    return int(reader.events)


@inlined
def _read_symbol(reader: Record, stream: Array, number: int, position: int, index: int) -> tuple[int, int]:
    """Read one entry's symbols at a cursor. Returns its new position and index."""
    cursor, start = reader.cursors[np.uint64(number)], number * ROW_VALUES
    if unlikely(index >= cursor.stop):
        reader.events |= _AT_STOP * cursor.is_busy
        return position, index
    bits = read_bits(stream, position)
    entry = look_up(reader.codes, int64(reader.tables[np.uint64(index + 1)]), bits)
    shift = int64(entry.shift)
    if unlikely(shift == 0):
        reader.events |= 1 << number
        return position, index
    value = decode_value(entry, bits)
    write(reader.coefficients, start + index + 1, _get_leading(entry.packed))
    index = index + entry.step | entry.jump
    reader.coefficients[np.uint64(start + index)] = value
    return position - shift, index


@instruction
def _get_leading(typing: Any, packed: Any) -> Any:
    """Return the `REACH` coefficients that an entry begins with, and a zero, as four int16."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = builder.sext(
            builder.bitcast(values[0], ir.VectorType(ir.IntType(8), 8)), ir.VectorType(ir.IntType(16), 8)
        )
        return emit_shuffle(builder, words, words.type(None), [*range(REACH), 8])

    return Vector(types.int16, 4)(types.int64), emit
