"""Decoding a window of each progressive JPEG. It is apart from `kernels.jpeg`, so that it is compiled only if met.

Such a file sends each block's coefficients in several scans: some of the frequencies, or one more bit of them. How a
later scan is read depends on which coefficients are zero so far. So every block has a mask of that, and only those
of the window have values. Blocks are numbered as a sequential file has them, and coefficients in zigzag order.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.checked import array_at, read_bits
from feedline.kernels.jit import Record, by_rows, helper, inlined, with_gil
from feedline.kernels.jpeg.blocks import (
    BLOCKS,
    load_quant_table,
    write_rows,
)
from feedline.kernels.jpeg.decode import IN_FULL, transform_mcus
from feedline.kernels.jpeg.headers import (
    DHT,
    FIRST_DC_TABLE,
    PROGRESSIVE,
    SOS,
    TABLES,
    count_blocks,
    find_tables,
)
from feedline.kernels.jpeg.huffman import EOI, unstuff
from feedline.kernels.jpeg.symbols import prepare_reader
from feedline.kernels.simd import count_ones, find_lowest_one, unlikely

_PEEK_BITS, _UNSENT, _MAX_DC, _MAX_BITS = 10, 14, 2048, 14
SCAN = np.dtype(
    [
        # By component: the length and symbol that some bits begin with, or 0, and the table's offset in the file.
        ("symbols", np.uint16, 3 << _PEEK_BITS),
        ("tables", np.int64, 3),
        ("predictors", np.int64, 3),
        ("members", np.int64),  # a bit for each component
        ("first", np.int64),  # coefficient
        ("last", np.int64),
        ("is_refinement", np.int64),
        ("shift", np.int64),  # the lowest bit that it sends
        ("sent", np.uint8, 3 * 64),  # the same, of each component's coefficients in all scans so far
        ("size", np.int64, (1,)),  # in bytes
    ]
)


class Blocks(NamedTuple):
    masks: Array
    """An int64 for each block of the image, whose bit n says whether coefficient n + 1 has a value."""
    values: Array
    """64 int16 for each block of the window, after 64 that stand for any other's."""


@with_gil
def measure(jobs: Array, headers: Array) -> tuple[int, int]:
    """Return the lengths that the arrays of `Blocks` need."""
    masks = values = 0
    for row in range(len(jobs)):
        job, header = jobs[row], headers[row]
        if header.ours == PROGRESSIVE:
            masks = max(masks, header.mcus * count_blocks(header))
            values = max(values, _count_wanted(job, header))
    return masks, 64 * (values + 1)


@inlined
def _count_wanted(job: Record, header: Record) -> int:
    return int((job.last_row + 1 - job.first_row) * job.columns * count_blocks(header))


@by_rows
def decode(
    start: int,
    stop: int,
    jobs: Array,
    headers: Array,
    outcomes: Array,
    out: Array,
    scratch: Array,
    stream: Array,
    planes: Array,
    scans: Array,
    blocks: Blocks,
) -> None:
    """Decode the progressive rows, after `jpeg.decode.decode` has passed over them. The scratch arrays are its own."""
    for row in range(start, stop):
        job, header = jobs[row], headers[row]
        if header.ours != PROGRESSIVE:
            continue
        content = array_at(header.address, header.length)
        for component in range(header.components):
            load_quant_table(
                scratch[0].idct, component, content, header.quant_offsets[header.quant_table[component]]
            )
        if _read_scans(job, header, content, stream, scans[0], blocks) and _write_window(
            job, header, scratch[0], blocks, planes, out
        ):
            outcomes[row] = IN_FULL


@helper
def _read_scans(
    job: Record, header: Record, content: Array, stream: Array, scan: Record, blocks: Blocks
) -> bool:
    """Read every scan, and return whether all are regular and together send every bit."""
    for block in range(header.mcus * count_blocks(header)):
        blocks.masks[block] = 0
    for at in range(64 + 64 * _count_wanted(job, header)):
        blocks.values[np.uint64(at)] = 0
    for at in range(len(scan.sent)):
        scan.sent[at] = _UNSENT if at < 64 * header.components else 0
    for table in range(TABLES):
        header.codes[table] = 0
    end = 2
    while end + 4 <= len(content) and content[end] == 0xFF and content[end + 1] != EOI:
        marker, at = content[end + 1], end + 4
        end += 2 + (content[end + 2] << 8 | content[end + 3])
        if not at <= end <= len(content) or (
            marker == DHT and not find_tables(header, content, at, end, True)
        ):
            return False
        if marker == SOS:
            if not _read_header(header, content, at, end, scan):
                return False
            end = unstuff(content, end, stream, scan.size)
            if not (end and _read_blocks(job, header, content, stream, scan, blocks)):
                return False
        elif marker != DHT and end > header.scan:
            return False
    for at in range(len(scan.sent)):
        if scan.sent[at]:  # libjpeg would smooth the blocks
            return False
    return bool(end + 1 < len(content) and content[end] == 0xFF and content[end + 1] == EOI)


@helper
def _read_header(header: Record, content: Array, at: int, end: int, scan: Record) -> bool:
    """Read a scan's header and tables, and return whether they are valid and follow from the earlier scans."""
    count = int64(content[at]) if at < end else 0
    if not count or end - at != 4 + 2 * count:
        return False
    scan.first, scan.last = content[end - 3], content[end - 2]
    before, scan.shift = divmod(int64(content[end - 1]), 16)
    scan.is_refinement, scan.members = before != 0, 0
    if not (scan.first <= scan.last < 64 and count == 1 if scan.first else scan.last == 0):
        return False
    if scan.shift >= _UNSENT - 1 or (before and scan.shift != before - 1):
        return False
    for component in range(header.components):
        choice = at + 1 + 2 * count_ones(scan.members)
        if choice >= end - 3 or content[choice] != content[header.frame + 6 + 3 * component]:
            continue
        scan.members |= 1 << component
        for coefficient in range(64 * component + scan.first, 64 * component + scan.last + 1):
            if scan.sent[coefficient] != (before if before else _UNSENT):
                return False
            scan.sent[coefficient] = scan.shift
        table = int64(content[choice + 1]) >> (0 if scan.first else 4) & 15
        if table >= FIRST_DC_TABLE or scan.sent[64 * component] == _UNSENT:
            return False
        scan.tables[component] = header.codes[table if scan.first else FIRST_DC_TABLE + table]
        scan.predictors[component] = 0
        if (scan.first or not before) and not _load_symbols(scan, component, content):
            return False
    return bool(count_ones(scan.members) == count)


@helper
def _load_symbols(scan: Record, component: int, content: Array) -> bool:
    """Fill in a component's `symbols`, and return whether its table is there and valid."""
    table, first = scan.tables[component], component << _PEEK_BITS
    index, code, filled = table + 16, 0, first
    for length in range(1, 17 if table else 0):
        for _ in range(content[table + length - 1]):
            if code + 1 >= 1 << length or (not scan.first and content[index] > 15):
                return False
            for _ in range(1 << _PEEK_BITS >> length):
                scan.symbols[np.uint64(filled)], filled = length << 8 | content[index], filled + 1
            index, code = index + 1, code + 1
        code <<= 1
    for at in range(filled, first + (1 << _PEEK_BITS)):
        scan.symbols[at] = 0
    return bool(table)


@inlined
def _read_symbol(scan: Record, component: int, content: Array, bits: np.uint64) -> tuple[int, int]:
    """Return the length of the code that the bits begin with, or 0 if it is none, and its symbol."""
    found = int64(scan.symbols[np.uint64(component << _PEEK_BITS) + (bits >> 64 - _PEEK_BITS)])
    if unlikely(found == 0):
        found = _read_long_symbol(content, scan.tables[component], int64(bits >> 48))
    return found >> 8, found & 255


@helper
def _read_long_symbol(content: Array, table: int, pattern: int) -> int:
    index, code = table + 16, 0
    for length in range(1, 17):
        count, rank = content[table + length - 1], (pattern >> 16 - length) - code
        if 0 <= rank < count:
            return int(length << 8 | content[index + rank])
        index, code = index + count, code + count << 1
    return 0


@helper
def _read_blocks(
    job: Record, header: Record, content: Array, stream: Array, scan: Record, blocks: Blocks
) -> bool:
    """Read one scan, and return whether it ends with its last block."""
    per_mcu, position, run, size = count_blocks(header), int64(0), int64(0), 8 * scan.size[0]
    luma_blocks, component = per_mcu + 1 - header.components, find_lowest_one(scan.members)
    is_interleaved = count_ones(scan.members) > 1
    rows, columns, y_shift, x_shift = header.mcus // header.mcus_across, header.mcus_across, 0, 0
    # The luma alone goes by its own rows of blocks, without those that only fill an MCU.
    if scan.members == 1:
        rows, columns = (header.height + 7) // 8, (header.width + 7) // 8
        y_shift, x_shift = header.v_sampling - 1, header.h_sampling - 1
    for y in range(rows):
        row = y >> y_shift
        number = luma_blocks + component - 1 if component else (y & y_shift) * header.h_sampling
        for x in range(columns):
            column = x >> x_shift
            block = (row * header.mcus_across + column) * per_mcu
            is_wanted = (
                (job.first_row <= row)
                & (row <= job.last_row)
                & (np.uint64(column - job.first_column) < np.uint64(job.columns))
            )
            slot = 1 + ((row - job.first_row) * job.columns + column - job.first_column) * per_mcu
            first = 0 if is_interleaved else number + (x & x_shift)
            at = 64 * (slot + first) * is_wanted
            if scan.first and scan.is_refinement:
                position, run = _refine(
                    scan, component, content, stream, blocks, block + first, at, position, run
                )
            elif scan.first and run:
                run -= 1
            elif scan.first:
                position, run = _read_band(
                    scan, component, content, stream, blocks, block + first, at, position
                )
            else:
                for part in range(first, per_mcu if is_interleaved else first + 1):
                    owner = max(0, part + 1 - luma_blocks)
                    if scan.members >> owner & 1 and position >= 0:
                        position = _read_dc(
                            scan,
                            owner,
                            content,
                            stream,
                            blocks.values,
                            64 * (slot + part) * is_wanted,
                            position,
                        )
            if not 0 <= position <= size:
                return False
    return bool(position + 7 >> 3 == scan.size[0] and not run)


@inlined
def _read_dc(
    scan: Record, component: int, content: Array, stream: Array, values: Array, at: int, position: int
) -> int:
    """Read a DC coefficient or its next bit. Returns the position after it, or -1."""
    bits = read_bits(stream, position)
    if scan.is_refinement:
        values[np.uint64(at)] |= int64(bits >> 63) << scan.shift
        return position + 1
    length, size = _read_symbol(scan, component, content, bits)
    scan.predictors[component] += _extend(bits << length, size)
    values[np.uint64(at)] = value = scan.predictors[component] << scan.shift
    return position + length + size if length and abs(value) < _MAX_DC else -1


@inlined
def _read_band(
    scan: Record,
    component: int,
    content: Array,
    stream: Array,
    blocks: Blocks,
    block: int,
    at: int,
    position: int,
) -> tuple[int, int]:
    """Read the first bits of a block's band. Returns the position, or -1, and how many further blocks have none."""
    index, mask, run = scan.first, blocks.masks[np.uint64(block)], int64(0)
    while index <= scan.last:
        bits = read_bits(stream, position)
        length, symbol = _read_symbol(scan, component, content, bits)
        zeros, size = symbol >> 4, symbol & 15
        if size == 0 and zeros != 15:
            run = (1 << zeros) + _take(bits << length, zeros) - 1
            position = position + length + zeros if length else -1
            break
        index, position = index + zeros + 1, position + length + size
        if unlikely(index > scan.last + 1 or size + scan.shift > _MAX_BITS):
            return -1, 0
        blocks.values[np.uint64(at + index - 1)] = _extend(bits << length, size) << scan.shift
        mask |= int64(size != 0) << index - 2
    blocks.masks[np.uint64(block)] = mask
    return position, run


@inlined
def _refine(
    scan: Record,
    component: int,
    content: Array,
    stream: Array,
    blocks: Blocks,
    block: int,
    at: int,
    position: int,
    run: int,
) -> tuple[int, int]:
    """Read one more bit of a block's band. `run` counts the blocks, from this one on, that have no new values.

    A symbol says how many zeros precede a new value. After it comes a bit for each old value on the way there.
    """
    band, mask = ~(-1 << scan.last) & -1 << scan.first - 1, blocks.masks[np.uint64(block)]
    old, zeros, corrections, unit = mask & band, ~mask & band, int64(0), 1 << scan.shift
    waiting = old
    while not run and zeros | waiting:
        bits = read_bits(stream, position)
        length, symbol = _read_symbol(scan, component, content, bits)
        skipped, size = symbol >> 4, symbol & 15
        if size == 0 and skipped != 15:
            if unlikely(length == 0):
                return -1, 0
            run, position = (1 << skipped) + _take(bits << length, skipped), position + length + skipped
            break
        for turn in range(3):  # without a branch, for the usual few
            zeros &= zeros - int64(skipped > turn)
        for _ in range(3, skipped):
            zeros &= zeros - 1
        if unlikely(zeros == 0 or size > 1):
            return -1, 0
        new = zeros & -zeros
        passed = waiting & new - 1
        sign = size * (2 * _take(bits << length, 1) - 1)
        blocks.values[np.uint64(at + 1 + find_lowest_one(new))] = sign * unit
        corrections, position = _append_bits(
            corrections, stream, position + length + size, count_ones(passed)
        )
        zeros, waiting, mask = zeros ^ new, waiting ^ passed, mask | new & -size
    corrections, position = _append_bits(corrections, stream, position, count_ones(waiting))
    blocks.masks[np.uint64(block)] = mask
    corrections <<= 64 - count_ones(old) & 63
    while at and old:
        index = np.uint64(at + 1 + find_lowest_one(old))
        value = int64(blocks.values[index])
        blocks.values[index] = value + (((value >> 63) | 1) * unit & corrections >> 63)
        old, corrections = old & old - 1, corrections << 1
    return position, max(run - 1, 0)


@inlined
def _append_bits(word: int, stream: Array, position: int, count: int) -> tuple[int, int]:
    """Return a word with up to 63 more bits from the stream, and the position after them."""
    if unlikely(count > 32):
        word, position, count = word << 32 | _take(read_bits(stream, position), 32), position + 32, count - 32
    return word << count | _take(read_bits(stream, position), count), position + count


@inlined
def _take(bits: np.uint64, count: int) -> int:
    """Return the first `count` bits as a number. There may be none."""
    return int(int64(bits >> 1 >> 63 - count))


@inlined
def _extend(bits: np.uint64, size: int) -> int:
    """Return the signed value of the first `size` bits. One that begins with 0 is negative."""
    return int(_take(bits, size) + (~int64(bits) >> 63 & 1 - (1 << size)))


@helper
def _write_window(
    job: Record, header: Record, scratch: Record, blocks: Blocks, planes: Array, out: Array
) -> bool:
    """Turn the window's coefficients into pixels. Return False if the fallback decoder must do it instead."""
    coefficients, y, at = scratch.reader.coefficients, job.top, 64
    prepare_reader(scratch.reader, header)
    for row in range(job.first_row, job.last_row + 1):
        for column in range(0, job.columns, BLOCKS):
            count = 64 * min(BLOCKS, job.columns - column) * count_blocks(header)
            for index in range(count):
                coefficients[np.uint64(index)] = blocks.values[np.uint64(at + index)]
            at += count
            if not transform_mcus(job, header, scratch.idct, coefficients, row, column, planes):
                return False
        y = write_rows(job, header, row, y, planes, out)
    return True
