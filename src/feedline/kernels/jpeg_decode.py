"""Decoding a window of each JPEG in a batch. docs/jpeg.md explains the method."""

from typing import NamedTuple

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.checked import bytes_at, read_word, write
from feedline.kernels.digest import digest
from feedline.kernels.jit import helper, inlined, kernel
from feedline.kernels.jpeg_codes import CODE, prepare
from feedline.kernels.jpeg_colour import blend, convert, copy, widen
from feedline.kernels.jpeg_headers import Record
from feedline.kernels.jpeg_idct import BETWEEN_PASSES, BLOCKS, GROUP, SCALES, read_scales, transform
from feedline.kernels.jpeg_plan import MARGIN, RING
from feedline.kernels.jpeg_walk import CURSOR, read_to, seek, skip_to, unstuff
from feedline.kernels.simd import address_of

STOCK, IN_FULL, INDEXED, SOUGHT = range(4)  # how a picture was decoded; by the first, it still has to be


class Scratch(NamedTuple):
    """Uninitialised memory that serves one picture after another."""

    cursors: Array
    codes: Array
    coefficients: Array
    scales: Array
    between: Array
    stream: Array
    planes: Array
    ends: Array


def scratch_layout(stream: int, planes: int, intervals: int) -> list[tuple[int, np.dtype]]:
    """The length and dtype of each part of `Scratch`, given the needs that `plan` found."""
    lengths = 1, 8, 6 * GROUP, SCALES, BETWEEN_PASSES, stream, planes, intervals
    dtypes = CURSOR, CODE, np.int16, np.int16, np.int32, np.uint8, np.uint8, np.int64
    return list(zip(lengths, map(np.dtype, dtypes), strict=True))


@kernel
def decode(
    jobs: Array,
    views: Array,
    headers: Array,
    outcomes: Array,
    out: Array,
    keys: Array,
    places: Array,
    stored: Array,
    fresh: Array,
    scratch: Scratch,
) -> int:
    """Carry out planned jobs.

    A picture with a key has its entry at that place in `stored`, unless the place is negative or the entry is
    damaged. Then a new one goes into `fresh`, if that is not empty, and `places` says where. Returns the
    bytes of `fresh` that were used.
    """
    cursors, codes, coefficients, scales, between, stream, planes, all_ends = scratch
    cursor, used = cursors[0], 0
    for table in range(len(codes)):
        codes[table].built = False
    for row in range(len(jobs)):
        job, header, key, place = jobs[row], headers[row], keys[row], places[row]
        outcomes[row] = STOCK
        if not header.ours:
            continue
        content = bytes_at(header.address, header.length)
        ends = all_ends[: -(-header.mcus // header.interval)]
        regular = unstuff(content, header.scan, stream, ends)
        for component in range(header.components):
            for table in (header.dc[component], header.ac[component]):
                regular &= prepare(codes, table, content, header.codes[table])
            read_scales(scales, component, content, header.quantisers[header.quantiser[component]])
        if not regular:
            continue
        for at in range(len(coefficients)):
            coefficients[at] = 0

        outcome = INDEXED if key and len(fresh) else IN_FULL
        points = bytes_at(address_of(fresh) + used + 8, job.entry_size - 8 if outcome == INDEXED else 0)
        if key and 0 <= place <= len(stored) - job.entry_size:
            kept = bytes_at(address_of(stored) + place + 8, job.entry_size - 8)
            if np.int64(read_word(stored, place)) == digest(kept, key):
                outcome, points = SOUGHT, kept
        cursor.mcu = cursor.position = cursor.predictors[0] = cursor.predictors[1] = cursor.predictors[2] = 0
        cursor.spacing, cursor.next_point = job.spacing, 0 if outcome == INDEXED else -1

        y = job.top
        for mcu_row in range(job.first_row, job.last_row + 1):
            first, column = mcu_row * header.mcus_across + job.first_column, 0
            if outcome == SOUGHT:
                seek(cursor, points, first)
            regular = skip_to(first, cursor, header, codes, stream, ends, points, coefficients)
            while regular and column < job.columns:
                count = min(BLOCKS, job.columns - column)
                regular = read_to(
                    cursor.mcu + count, cursor, header, codes, stream, ends, points, coefficients
                )
                regular &= _transform(
                    job, header, mcu_row, column, count, coefficients, scales, between, planes
                )
                column += count
            if not regular:
                break
            y = _write_rows(job, header, mcu_row, y, planes, out)
        if regular and outcome != SOUGHT:  # so that damage anywhere in the file is found, whatever the window
            regular = skip_to(header.mcus, cursor, header, codes, stream, ends, points, coefficients)

        if regular:
            outcomes[row] = outcome
            views[row].address += address_of(out)
            if outcome == INDEXED:
                write(fresh, used, digest(points, key))
                places[row], used = used, used + job.entry_size
    return used


@inlined
def _row_start(job: Record, component: int, y: int) -> int:
    """Where in scratch a row of samples lies. Component 3 is two rows for upsampled chroma."""
    return (component * RING + y % RING) * job.stride + MARGIN


@inlined
def _transform(
    job: Record,
    header: Record,
    mcu_row: int,
    column: int,
    count: int,
    coefficients: Array,
    scales: Array,
    between: Array,
    planes: Array,
) -> bool:
    """The `count` MCUs that were just read, which start at `column` of those that the window needs."""
    regular, group = True, 0
    for component in range(header.components):
        across, down = (1, 1) if component else (header.across, header.down)
        for block_row in range(down):
            start = _row_start(job, component, 8 * (mcu_row * down + block_row)) + 8 * across * column
            for part in range(-(-count * across // BLOCKS)):
                at = start + 8 * BLOCKS * part
                regular &= transform(
                    coefficients, group + part, scales, component, between, planes, at, job.stride
                )
            group += across
    return regular


@helper
def _write_rows(job: Record, header: Record, mcu_row: int, first: int, planes: Array, out: Array) -> int:
    """Write the window's rows from `first` on, as far as a row of MCUs allows. Returns the next row."""
    width, left = job.right - job.left, job.left - 8 * header.across * job.first_column
    if header.across == 2:  # beyond the picture's edge, the outermost sample repeats
        edge = min((header.width + 1) // 2 - 8 * job.first_column, 8 * job.columns)
        for row in range(16):
            start = _row_start(job, 1 + row // 8, 8 * mcu_row + row % 8)
            planes[start - 1], planes[start + edge] = planes[start], planes[start + edge - 1]

    beyond = job.bottom
    if mcu_row < job.last_row:  # at half height, the last row needs chroma from the next MCUs
        beyond = min(beyond, 8 * header.down * (mcu_row + 1) + 1 - header.down)
    for y in range(first, beyond):
        luma, at = _row_start(job, 0, y) + left, job.out + (y - job.top) * job.row_step
        if header.components == 1:
            copy(planes, luma, width, out, at)
            continue
        blue = red = 0
        for component in range(1, 3):
            near, far = _row_start(job, component, y >> header.down - 1), -1
            if header.down == 2:
                neighbour = (y >> 1) + (1 if y & 1 else -1)
                far = _row_start(job, component, min(max(neighbour, 0), (header.height - 1) // 2))
            line = _row_start(job, 3, component - 1)
            if header.across == 2:
                widen(planes, near + left // 2, far + left // 2 if far > 0 else -1, width // 2 + 1, line)
                line += left & 1
            elif header.down == 2:
                blend(planes, near + left, far + left, width, line, 1 + (y & 1))
            else:
                line = near + left
            blue, red = red, line
        convert(planes, luma, blue, red, width, out, at, job.channel_step)
    return max(first, beyond)
