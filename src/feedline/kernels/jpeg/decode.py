"""Decoding a window of each JPEG in a batch. docs/jpeg.md explains the method."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.checked import bytes_at, read_word, write
from feedline.kernels.hashing import digest
from feedline.kernels.jit import Record, inlined, no_alloc, with_gil
from feedline.kernels.jpeg.blocks import (
    BLOCKS,
    GROUP,
    IDCT,
    MARGIN,
    READER,
    RING,
    ROW_GROUPS,
    ROWS,
    RUN,
    STREAM_SLACK,
    arrange,
    read,
    read_scales,
    row_start,
    transform,
    write_rows,
)
from feedline.kernels.jpeg.huffman import CODES, POINT, prepare, recall, unstuff, walk
from feedline.kernels.simd import address_of

JOB = np.dtype(
    [
        (field, np.int64)
        for field in (
            *("top", "left", "bottom", "right"),  # the window, as the picture is stored
            *("out", "row_step", "channel_step"),  # where its pixels go
            *("first_row", "last_row", "first_column", "columns"),  # the MCUs that it needs
            "stride",  # of the rows of samples in scratch
            "spacing",  # MCUs from one entry point to the next
            "row_points",  # entry points in a row of MCUs
            "entry_size",  # a checksum and the points, in bytes
            "worth_keeping",  # whether that is small beside the file
        )
    ]
)
CHECKSUM = 8  # bytes

_BYTES_PER_POINT = 120  # of scan, so points add under 7%
_KEY = 16  # bytes that an index spends on finding an entry

STOCK, IN_FULL, INDEXED, SOUGHT = range(4)  # how a picture was decoded; by the first, it still has to be

SCRATCH = np.dtype([("idct", IDCT), ("reader", READER), ("codes", CODES)])


@with_gil
def plan(
    jobs: Array, views: Array, headers: Array, windows: Array, channels: int
) -> tuple[int, int, int, int, int]:
    """Fill the jobs and views of our own pictures, with addresses that count from the start of the output.

    Returns the bytes needed for output, a stream, samples and new entries, and the most intervals in a scan.
    """
    out = stream = planes = entries = intervals = 0
    for row in range(len(jobs)):
        job, view, header = jobs[row], views[row], headers[row]
        if not header.ours:
            continue
        top, left, height, width = windows[row, 0], windows[row, 1], windows[row, 2], windows[row, 3]
        view.height, view.width, view.top, view.left = height, width, 0, 0
        turn = header.orientation
        if turn > 4:
            top, left, height, width = left, top, width, height
        if (
            min(top, left) < 0
            or min(height, width) < 1
            or top + height > header.height
            or left + width > header.width
        ):
            raise IndexError("a window is empty or outside its picture")
        upside_down, mirrored = turn in (3, 4, 6, 7), turn in (2, 3, 7, 8)
        job.top = header.height - top - height if upside_down else top
        job.left = header.width - left - width if mirrored else left
        job.bottom, job.right = job.top + height, job.left + width

        pitch, colour = -(-width // RUN) * RUN, channels == header.components == 3
        job.out, job.row_step, job.channel_step = out, 3 * pitch if colour else pitch, pitch if colour else 0
        out += height * job.row_step
        view.address = job.out + upside_down * (height - 1) * job.row_step + mirrored * (width - 1)
        down, right = -job.row_step if upside_down else job.row_step, -1 if mirrored else 1
        view.row_step, view.pixel_step = (right, down) if turn > 4 else (down, right)
        view.channel_step = job.channel_step

        size, mcu_rows = header.length - header.scan, header.mcus // header.mcus_across
        job.spacing = -(-header.mcus_across // max(1, size // (mcu_rows * _BYTES_PER_POINT)))
        job.row_points = -(-header.mcus_across // job.spacing)
        job.entry_size = CHECKSUM + POINT * mcu_rows * job.row_points
        job.worth_keeping = 13 * (job.entry_size + _KEY) <= header.length

        # Upsampling reaches one pixel further, and reading starts at an entry point.
        job.first_row = max(job.top + 1 - header.down, 0) // (8 * header.down)
        job.last_row = min(job.bottom - 2 + header.down, header.height - 1) // (8 * header.down)
        job.first_column = max(job.left + 1 - header.across, 0) // (8 * header.across)
        job.first_column -= job.first_column % job.spacing
        last_column = min(job.right - 2 + header.across, header.width - 1) // (8 * header.across)
        job.columns = last_column + 1 - job.first_column
        job.stride = -(-job.columns // BLOCKS) * BLOCKS * 8 * header.across + 3 * MARGIN

        stream, planes = max(stream, size + STREAM_SLACK), max(planes, (3 * RING + 2) * job.stride)
        entries, intervals = entries + job.entry_size, max(intervals, -(-header.mcus // header.interval))
    return out, stream, planes, entries, intervals


@no_alloc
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
    growing: bool,
    scratch: Array,
    stream: Array,
    planes: Array,
    all_ends: Array,
) -> int:
    """Carry out planned jobs. The last four arguments are uninitialised memory for one picture at a time.

    A picture with a key has its entry at that place in `stored`, unless the place is negative or the entry is
    damaged. Then a walk makes one in `fresh`, where it stays if the index is `growing`, and `places` says
    where. Returns the bytes of `fresh` that stay.
    """
    idct, reader, codes, used = scratch[0].idct, scratch[0].reader, scratch[0].codes, 0
    for table in range(len(codes.tables)):
        codes.tables[table].has_entries = False
    for row in range(len(jobs)):
        job, header, key, place = jobs[row], headers[row], keys[row], places[row]
        outcomes[row] = STOCK
        if not header.ours:
            continue
        outcome = INDEXED if key and growing and job.worth_keeping else IN_FULL
        points = fresh[used + CHECKSUM : used + job.entry_size]
        if key and 0 <= place <= len(stored) - job.entry_size:
            kept = bytes_at(address_of(stored) + place + CHECKSUM, len(points))
            if np.int64(read_word(stored, place)) == digest(kept, key):
                outcome, points = SOUGHT, kept

        content = bytes_at(header.address, header.length)
        ends = all_ends[: -(-header.mcus // header.interval)]
        regular = unstuff(content, header.scan, stream, ends)
        for component in range(header.components):
            for table in (header.dc[component], header.ac[component]):
                regular &= prepare(codes, table, content, header.codes[table], outcome != SOUGHT)
            read_scales(idct, component, content, header.quantisers[header.quantiser[component]])
        if not (regular and (outcome == SOUGHT or walk(header, codes, stream, ends, job.spacing, points))):
            continue
        if _decode_window(job, header, idct, reader, codes, stream, points, planes, out):
            outcomes[row] = outcome
            views[row].address += address_of(out)
            if outcome == INDEXED:
                write(fresh, used, digest(points, key))
                places[row], used = used, used + job.entry_size
    return used


@inlined
def _decode_window(
    job: Record,
    header: Record,
    idct: Record,
    reader: Record,
    codes: Record,
    stream: Array,
    points: Array,
    planes: Array,
    out: Array,
) -> bool:
    arrange(reader, header)
    y = job.top
    for first_row in range(job.first_row, job.last_row + 1, ROWS):
        rows = min(ROWS, job.last_row + 1 - first_row)
        for row in range(rows):
            cursor, point = (
                reader.cursors[row],
                (first_row + row) * job.row_points + job.first_column // job.spacing,
            )
            cursor.position = recall(points, point, cursor.predictors)
            cursor.mcu = (first_row + row) * header.mcus_across + job.first_column
        for column in range(0, job.columns, BLOCKS):
            count = min(BLOCKS, job.columns - column)
            if not read(reader, header, codes, stream, rows, count):
                return False
            for row in range(rows):
                group = row * ROW_GROUPS
                for component in range(header.components):
                    across, down = (1, 1) if component else (header.across, header.down)
                    for block_row in range(down):
                        top = 8 * ((first_row + row) * down + block_row)
                        start = row_start(job, component, top) + 8 * across * column
                        for part in range(-(-count * across // BLOCKS)):
                            at = start + 8 * BLOCKS * part
                            if not transform(
                                idct,
                                reader.coefficients,
                                (group + part) * GROUP,
                                component,
                                planes,
                                at,
                                job.stride,
                            ):
                                return False
                        group += across
        for row in range(rows):
            y = write_rows(job, header, first_row + row, y, planes, out)
    return True
