"""From bits to coefficients, for several rows of MCUs at once, each from an entry point.

Within one row each symbol waits for the one before, and no processor can guess where a block ends. So rows
take turns, and what a symbol means comes from tables instead of branches.
"""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.jit import helper, inlined
from feedline.kernels.jpeg.codes import ENTRIES, ENTRY, PAIR_REACH, PAIRS, look_further, look_up, value_of
from feedline.kernels.jpeg.headers import Record
from feedline.kernels.jpeg.idct import BLOCKS, GROUP, SLOTS
from feedline.kernels.simd.checked import read_bits
from feedline.kernels.simd.vectors import rarely

ROWS = 4
ROW_GROUPS = 6  # each row of luma blocks in an MCU has `header.across` groups, then each chroma has one
_COEFFICIENTS = ROW_GROUPS * GROUP + 128  # with room for a run of zeros that goes too far
STREAM_SLACK = 4 * _COEFFICIENTS  # bytes that may be read past the end before that is noticed

_CURSOR = np.dtype(
    [
        ("position", np.int64),  # in bits
        ("place", np.int64),  # of the last coefficient, counting through the MCUs being read
        ("stop", np.int64),  # the place of the next restart, or else the last
        ("bits", np.uint64),  # those at the position
        ("entry", ENTRY),  # for the symbol that starts them
        ("mcu", np.int64),  # in the whole scan
        ("done", np.int64),  # of the MCUs being read
        ("predictors", np.int64, 3),  # each component's last DC coefficient
    ]
)
_PLACE = np.dtype(
    [
        ("slot", np.uint16),  # where the coefficient goes among those of its row
        ("table", np.uint16),  # the first entry of the table for a symbol that starts here
    ]
)
READER = np.dtype(
    [
        ("coefficients", np.int16, ROWS * ROW_GROUPS * GROUP),
        ("places", _PLACE, _COEFFICIENTS),
        ("cursors", _CURSOR, ROWS),
    ]
)


@helper
def arrange(reader: Record, header: Record) -> None:
    """Get ready for a picture."""
    luma_blocks, place = header.across * header.down, 0
    for mcu in range(BLOCKS):
        for block in range(luma_blocks + header.components - 1):
            component, group, lane = max(0, block - luma_blocks + 1), block, mcu
            if header.across == 2 and component == 0:
                lane = 2 * mcu + (block & 1)
                group, lane = (block & 2) + lane // BLOCKS, lane % BLOCKS
            start, table = group * GROUP + 2 * lane, header.ac[component] * ENTRIES
            for step in range(64):
                at = reader.places[np.uint64(place + step)]
                at.slot, at.table = start + SLOTS[step], table + (PAIRS if step < 64 - PAIR_REACH else 0)
            reader.places[place].table = header.dc[component] * ENTRIES
            place += 64
    for beyond in range(place, place + 128):
        reader.places[beyond].slot = reader.places[beyond].table = 0
    for slot in range(len(reader.coefficients)):
        reader.coefficients[slot] = 0


@helper
def read(reader: Record, header: Record, codes: Record, stream: Array, rows: int, count: int) -> bool:
    """Read up to `BLOCKS` MCUs at each of the first cursors, into zeroed groups. False if one is lost."""
    luma_blocks = header.across * header.down
    blocks = luma_blocks + header.components - 1
    for row in range(ROWS):
        cursor = reader.cursors[row]
        cursor.done = 0
        if row >= rows:
            cursor.done, cursor.position, cursor.mcu = count, 0, 0
    while True:  # once, unless there are restarts
        finished = True
        for row in range(ROWS):
            cursor = reader.cursors[row]
            until = min(count, cursor.done + header.interval - cursor.mcu % header.interval)
            cursor.place, cursor.stop = 64 * blocks * cursor.done - 1, 64 * blocks * until - 1
            finished &= cursor.done == count
            if cursor.position > 8 * (len(stream) - STREAM_SLACK):
                return False
        if finished:
            return True
        _read_symbols(reader, codes, stream)

        for row in range(rows):
            cursor, start = reader.cursors[row], row * ROW_GROUPS * GROUP
            until = (cursor.stop + 1) // (64 * blocks)
            for component in range(header.components):  # so far, a DC coefficient is a difference
                first = luma_blocks + component - 1 if component else 0
                predictor = cursor.predictors[component]
                for mcu in range(cursor.done, until):
                    for block in range(first, luma_blocks + component):
                        slot = np.uint64(start + reader.places[np.uint64(64 * (mcu * blocks + block))].slot)
                        predictor += reader.coefficients[slot]
                        reader.coefficients[slot] = predictor
                cursor.predictors[component] = predictor
            cursor.mcu, cursor.done = cursor.mcu + until - cursor.done, until
            if cursor.mcu % header.interval == 0:
                cursor.position = cursor.position + 7 & -8
                cursor.predictors[0] = cursor.predictors[1] = cursor.predictors[2] = 0


@helper
def _read_symbols(reader: Record, codes: Record, stream: Array) -> None:
    """Take each cursor to its stop."""
    for row in range(ROWS):
        cursor = reader.cursors[row]
        _fetch(reader, codes, stream, cursor, cursor.position, cursor.place)
    busy = True
    while busy:
        busy = False
        for row in range(ROWS):
            cursor, start = reader.cursors[row], row * ROW_GROUPS * GROUP
            place, entry = cursor.place, cursor.entry
            if place >= cursor.stop:
                continue
            if rarely(entry.length == 0):
                table = int64(reader.places[np.uint64(place + 1)].table)
                entry.whole = look_further(codes, table, cursor.bits).whole
            position, value = cursor.position + entry.length, value_of(entry, cursor.bits)
            first, place = place + entry.first_step, place + entry.step | entry.jump
            first_slot, slot = reader.places[np.uint64(first)].slot, reader.places[np.uint64(place)].slot
            reader.coefficients[np.uint64(start + first_slot)] = entry.first_value
            reader.coefficients[np.uint64(start + slot)] = value
            cursor.position, cursor.place, busy = position, place, True
            _fetch(reader, codes, stream, cursor, position, place)


@inlined
def _fetch(reader: Record, codes: Record, stream: Array, cursor: Record, position: int, place: int) -> None:
    """Look up a cursor's next entry, which arrives while the other rows have their turns."""
    cursor.bits = bits = read_bits(stream, position)
    cursor.entry.whole = look_up(codes, reader.places[np.uint64(place + 1)].table, bits).whole
