"""Decoding a window of each JPEG in a batch. docs/jpeg.md explains the method."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import inlined, no_alloc
from feedline.kernels.jpeg.codes import CODES, prepare
from feedline.kernels.jpeg.colour import row_start, write_rows
from feedline.kernels.jpeg.headers import Record
from feedline.kernels.jpeg.idct import BLOCKS, GROUP, IDCT, read_scales, transform
from feedline.kernels.jpeg.plan import CHECKSUM
from feedline.kernels.jpeg.read import READER, ROW_GROUPS, ROWS, arrange, read
from feedline.kernels.jpeg.walk import recall, unstuff, walk
from feedline.kernels.simd.checked import bytes_at, read_word, write
from feedline.kernels.simd.vectors import address_of
from feedline.kernels.storage.digest import digest

STOCK, IN_FULL, INDEXED, SOUGHT = range(4)  # how a picture was decoded; by the first, it still has to be

SCRATCH = np.dtype([("idct", IDCT), ("reader", READER), ("codes", CODES)])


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
