"""Decoding a window of each JPEG in a batch. docs/architecture.md explains the method."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.checked import array_at, read_word, write
from feedline.kernels.hashing import xxh64
from feedline.kernels.jit import Record, by_rows, inlined, with_gil
from feedline.kernels.jpeg.blocks import (
    BLOCKS,
    IDCT,
    MARGIN,
    RING,
    RUN,
    inverse_dct,
    load_group,
    load_quant_table,
    row_start,
    write_rows,
)
from feedline.kernels.jpeg.headers import count_blocks
from feedline.kernels.jpeg.huffman import EOI, load_table, unstuff
from feedline.kernels.jpeg.symbols import (
    CURSORS,
    READER,
    ROW_VALUES,
    STREAM_SLACK,
    begin_run,
    end_run,
    prepare_reader,
    read_symbols,
)
from feedline.kernels.jpeg.walk import POINT_BYTES, WALKER, measure_notes, read_point, walk
from feedline.kernels.simd import address_of

JOB = np.dtype(
    [
        (field, np.int64)
        for field in (
            *("top", "left", "bottom", "right"),  # the window, as the image is stored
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

_MAX_ROWS_AHEAD = RING // 16 - 2  # of the row of MCUs to be written next, which also needs the one before
_CHECKSUM_BYTES = 8
_BYTES_PER_POINT = 120  # of scan, so points add under 7%
_KEY_BYTES = 16  # what the seek index spends on finding an entry

# What became of an image: not decoded, walked in full, walked and added to the seek index, or found in that index.
_FALLBACK, IN_FULL, INDEXED, _INDEX_HIT = range(4)

SCRATCH = np.dtype(
    [
        ("idct", IDCT),
        ("reader", READER),
        ("walker", WALKER),
        ("points", np.int64),  # the address of the latest image's
        ("used", np.int64),  # bytes of `new_entries`
    ]
)


@with_gil
def plan(
    jobs: Array, views: Array, headers: Array, windows: Array, channels: int, is_transient: bool
) -> tuple[int, int, int, int, int, int]:
    """Fill in the jobs and views of the images that the kernels can decode. Addresses count from the output's start.

    Transient images all lie in one place.
    Returns the sizes that `decode` needs: of `out`, `stream`, `planes`, `new_entries`, `all_ends` and `notes`.
    """
    out = stream = planes = entries = intervals = notes = 0
    for row in range(len(jobs)):
        job, view, header = jobs[row], views[row], headers[row]
        if not header.ours:
            continue
        top, left, height, width = windows[row, 0], windows[row, 1], windows[row, 2], windows[row, 3]
        view.height, view.width, view.top, view.left = height, width, 0, 0
        orientation = header.orientation
        if orientation > 4:
            top, left, height, width = left, top, width, height
        if (
            min(top, left) < 0
            or min(height, width) < 1
            or top + height > header.height
            or left + width > header.width
        ):
            raise IndexError("a window is empty or outside its picture")
        upside_down, mirrored = orientation in (3, 4, 6, 7), orientation in (2, 3, 7, 8)
        job.top = header.height - top - height if upside_down else top
        job.left = header.width - left - width if mirrored else left
        job.bottom, job.right = job.top + height, job.left + width

        pitch, is_color = -(-width // RUN) * RUN, channels == header.components == 3
        job.out, job.row_step, job.channel_step = (
            0 if is_transient else out,
            3 * pitch if is_color else pitch,
            pitch if is_color else 0,
        )
        out = max(out, job.out + height * job.row_step)
        view.address = job.out + upside_down * (height - 1) * job.row_step + mirrored * (width - 1)
        down, right = -job.row_step if upside_down else job.row_step, -1 if mirrored else 1
        view.row_step, view.pixel_step = (right, down) if orientation > 4 else (down, right)
        view.channel_step = job.channel_step

        size, mcu_rows = header.length - header.scan, header.mcus // header.mcus_across
        job.spacing = -(-header.mcus_across // max(1, size // (mcu_rows * _BYTES_PER_POINT)))
        job.row_points = -(-header.mcus_across // job.spacing)
        job.entry_size = _CHECKSUM_BYTES + POINT_BYTES * mcu_rows * job.row_points
        job.worth_keeping = 13 * (job.entry_size + _KEY_BYTES) <= header.length

        # Upsampling reaches one pixel further, and reading starts at an entry point.
        job.first_row = max(job.top + 1 - header.v_sampling, 0) // (8 * header.v_sampling)
        job.last_row = min(job.bottom - 2 + header.v_sampling, header.height - 1) // (8 * header.v_sampling)
        job.first_column = max(job.left + 1 - header.h_sampling, 0) // (8 * header.h_sampling)
        job.first_column -= job.first_column % job.spacing
        last_column = min(job.right - 2 + header.h_sampling, header.width - 1) // (8 * header.h_sampling)
        job.columns = last_column + 1 - job.first_column
        job.stride = -(-job.columns // BLOCKS) * BLOCKS * 8 * header.h_sampling + 3 * MARGIN

        stream, planes = max(stream, size + STREAM_SLACK), max(planes, (3 * RING + 2) * job.stride)
        entries, intervals = entries + job.entry_size, max(intervals, -(-header.mcus // header.interval))
        notes = max(notes, measure_notes(header))
    return out, stream, planes, entries, intervals, notes


@by_rows
def decode(
    start: int,
    stop: int,
    jobs: Array,
    headers: Array,
    outcomes: Array,
    out: Array,
    keys: Array,
    offsets: Array,
    stored: Array,
    new_entries: Array,
    growing: bool,
    scratch: Array,
    stream: Array,
    planes: Array,
    all_ends: Array,
    notes: Array,
) -> None:
    """Decode the planned windows. The rows must come in order, from 0.

    An image with a key has its entry at `offsets[row]` in `stored`, unless that is negative or the entry is damaged.
    Then a walk makes one in `new_entries`. It stays there if the index is `growing`, and `offsets[row]` says where.
    The last five arguments are uninitialised memory for one image at a time.
    """
    state = scratch[0]
    idct, reader, codes = state.idct, state.reader, state.reader.codes
    if start == 0:
        state.used = 0
        for table in range(len(codes.tables)):
            codes.tables[table].has_entries = False
    for row in range(start, stop):
        job, header, key, offset = jobs[row], headers[row], keys[row], offsets[row]
        outcomes[row] = _FALLBACK
        if header.ours != 1:
            continue
        outcome, previous, used = _INDEX_HIT, headers[max(row - 1, 0)], state.used
        points = array_at(state.points, job.entry_size - _CHECKSUM_BYTES)
        is_repeat = header.address == previous.address and header.length == previous.length
        # Another window of the same file finds its stream, tables and points in place.
        if not (row and is_repeat and outcomes[row - 1] != _FALLBACK):
            outcome = INDEXED if key and growing and job.worth_keeping else IN_FULL
            points = new_entries[used + _CHECKSUM_BYTES : used + job.entry_size]
            if key and 0 <= offset <= len(stored) - job.entry_size:
                stored_points = array_at(address_of(stored) + offset + _CHECKSUM_BYTES, len(points))
                if np.int64(read_word(stored, offset)) == xxh64(stored_points, key):
                    outcome, points = _INDEX_HIT, stored_points

            state.points = address_of(points)
            content = array_at(header.address, header.length)
            ends = all_ends[: -(-header.mcus // header.interval)]
            end = unstuff(content, header.scan, stream, ends)
            is_regular = end != 0 and content[end + 1] == EOI
            for component in range(header.components):
                for table in (header.dc[component], header.ac[component]):
                    is_regular &= load_table(codes, table, content, header.codes[table])
                load_quant_table(
                    idct, component, content, header.quant_offsets[header.quant_table[component]]
                )
            if not (
                is_regular
                and (
                    outcome == _INDEX_HIT
                    or walk(header, codes, state.walker, stream, ends, job.spacing, points, notes)
                )
            ):
                continue
        if _decode_window(job, header, idct, reader, stream, points, planes, out):
            outcomes[row] = outcome
            if outcome == INDEXED:
                write(new_entries, used, xxh64(points, key))
                offsets[row], state.used = used, used + job.entry_size


@inlined
def _decode_window(
    job: Record,
    header: Record,
    idct: Record,
    reader: Record,
    stream: Array,
    points: Array,
    planes: Array,
    out: Array,
) -> bool:
    """Decode one window from its entry points. Return False if the fallback decoder must do it instead.

    A cursor that has finished its row of MCUs takes the next, so rows may finish out of order.
    """
    prepare_reader(reader, header)
    y, unread, unwritten = job.top, job.first_row, job.first_row
    while unwritten <= job.last_row:
        unfinished = unread
        for number in range(CURSORS):
            cursor, coefficients = reader.cursors[number], reader.coefficients[number * ROW_VALUES :]
            if cursor.is_busy and cursor.index >= cursor.stop:
                end_run(cursor, header, coefficients)
                if cursor.done == min(BLOCKS, job.columns - cursor.column):
                    if not transform_mcus(job, header, idct, coefficients, cursor.row, cursor.column, planes):
                        return False
                    cursor.column, cursor.done = cursor.column + BLOCKS, 0
                    cursor.is_busy = cursor.column < job.columns
            if not cursor.is_busy and unread <= min(job.last_row, unwritten + _MAX_ROWS_AHEAD):
                point = unread * job.row_points + job.first_column // job.spacing
                cursor.position = read_point(points, point, cursor.predictors)
                mcu = unread * header.mcus_across + job.first_column
                cursor.until_restart = header.interval - mcu % header.interval
                cursor.is_busy, cursor.row, cursor.column, cursor.done = True, unread, 0, 0
                unread += 1
            if cursor.is_busy:
                unfinished = min(unfinished, cursor.row)
            if cursor.is_busy and cursor.index >= cursor.stop:
                begin_run(cursor, header, min(BLOCKS, job.columns - cursor.column))
                if cursor.position > 8 * (len(stream) - STREAM_SLACK):
                    return False
        while unwritten < unfinished:
            y, unwritten = write_rows(job, header, unwritten, y, planes, out), unwritten + 1
        if unfinished < unread:
            read_symbols(reader, stream)
    return True


@inlined
def transform_mcus(
    job: Record, header: Record, idct: Record, coefficients: Array, row: int, column: int, planes: Array
) -> bool:
    """Turn up to `BLOCKS` MCUs into samples, from a column of the window on. Return False if they overflow.

    The coefficients are in the order of the scan, and become zeros.
    """
    count, mcu, first = min(BLOCKS, job.columns - column), 64 * count_blocks(header), 0
    for component in range(header.components):
        h_blocks, v_blocks = (1, 1) if component else (header.h_sampling, header.v_sampling)
        odd_step, pair_step = (mcu, 2 * mcu) if h_blocks == 1 else (64, mcu)
        for block_row in range(v_blocks):
            start = row_start(job, component, 8 * (row * v_blocks + block_row)) + 8 * h_blocks * column
            for part in range(-(-count * h_blocks // BLOCKS)):
                load_group(
                    idct.group, coefficients, first + (BLOCKS // 2 * mcu if part else 0), odd_step, pair_step
                )
                if not inverse_dct(idct, component, planes, start + 8 * BLOCKS * part, job.stride):
                    return False
            first += 64 * h_blocks
    return True
