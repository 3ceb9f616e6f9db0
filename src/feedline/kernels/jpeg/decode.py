"""Decoding a window of each JPEG in a batch. docs/architecture.md explains the method."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.checked import array_at, read_word, write
from feedline.kernels.hashing import xxh64
from feedline.kernels.jit import Record, by_rows, inlined, with_gil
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
    inverse_dct,
    load_quant_table,
    prepare_reader,
    read_mcus,
    row_start,
    write_rows,
)
from feedline.kernels.jpeg.huffman import CODES, EOI, load_table, unstuff
from feedline.kernels.jpeg.walk import POINT_BYTES, measure_notes, read_point, walk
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

_CHECKSUM_BYTES = 8
_BYTES_PER_POINT = 120  # of scan, so points add under 7%
_KEY_BYTES = 16  # what the seek index spends on finding an entry

# What became of an image: not decoded, walked in full, walked and added to the seek index, or found in that index.
_FALLBACK, IN_FULL, INDEXED, _INDEX_HIT = range(4)

SCRATCH = np.dtype(
    [
        ("idct", IDCT),
        ("reader", READER),
        ("codes", CODES),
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
    idct, reader, codes = state.idct, state.reader, state.codes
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
                    is_regular &= load_table(
                        codes, table, content, header.codes[table], outcome != _INDEX_HIT
                    )
                load_quant_table(
                    idct, component, content, header.quant_offsets[header.quant_table[component]]
                )
            if not (
                is_regular
                and (outcome == _INDEX_HIT or walk(header, codes, stream, ends, job.spacing, points, notes))
            ):
                continue
        if _decode_window(job, header, idct, reader, codes, stream, points, planes, out):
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
    codes: Record,
    stream: Array,
    points: Array,
    planes: Array,
    out: Array,
) -> bool:
    """Decode one window from its entry points. Return False if the fallback decoder must do it instead."""
    prepare_reader(reader, header)
    y = job.top
    for first_row in range(job.first_row, job.last_row + 1, ROWS):
        rows = min(ROWS, job.last_row + 1 - first_row)
        for row in range(rows):
            cursor = reader.cursors[row]
            point = (first_row + row) * job.row_points + job.first_column // job.spacing
            cursor.position = read_point(points, point, cursor.predictors)
            cursor.mcu = (first_row + row) * header.mcus_across + job.first_column
        for column in range(0, job.columns, BLOCKS):
            count = min(BLOCKS, job.columns - column)
            if not read_mcus(reader, header, codes, stream, rows, count):
                return False
            if not transform_mcus(job, header, idct, reader, first_row, rows, column, planes):
                return False
        for row in range(rows):
            y = write_rows(job, header, first_row + row, y, planes, out)
    return True


@inlined
def transform_mcus(
    job: Record,
    header: Record,
    idct: Record,
    reader: Record,
    first_row: int,
    rows: int,
    column: int,
    planes: Array,
) -> bool:
    """Turn the reader's coefficients into samples, from a column of the window on. Return False if they overflow."""
    count = min(BLOCKS, job.columns - column)
    for row in range(rows):
        group = row * ROW_GROUPS
        for component in range(header.components):
            h_blocks, v_blocks = (1, 1) if component else (header.h_sampling, header.v_sampling)
            for block_row in range(v_blocks):
                top = 8 * ((first_row + row) * v_blocks + block_row)
                start = row_start(job, component, top) + 8 * h_blocks * column
                for part in range(-(-count * h_blocks // BLOCKS)):
                    first, at = (group + part) * GROUP, start + 8 * BLOCKS * part
                    if not inverse_dct(idct, reader.coefficients, first, component, planes, at, job.stride):
                        return False
                group += h_blocks
    return True
