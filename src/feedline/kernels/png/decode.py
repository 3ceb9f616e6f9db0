"""Windows of PNGs: check the chunks, inflate down to the window's last row, unfilter up to its right edge."""

import numpy as np
from numba import int64

from feedline.core.spec import Array
from feedline.kernels.jit import helper, no_alloc, with_gil
from feedline.kernels.png.headers import (
    FIRST_CHUNK,
    ICCP,
    IDAT,
    LARGEST_ANCILLARY,
    ZTXT,
    Record,
    after_keyword,
    chunk_at,
    is_intact,
)
from feedline.kernels.png.libdeflate import (
    INSUFFICIENT_SPACE,
    SHORT_OUTPUT,
    SUCCESS,
    free_decompressor,
    inflate,
    new_decompressor,
)
from feedline.kernels.png.samples import AS_STORED, TABLE_BYTES, convert, fill_table, is_opaque, unpack
from feedline.kernels.png.unfilter import BAND, MARGIN, PAETH, SUB, unfilter
from feedline.kernels.simd.checked import bytes_at, read_word, write
from feedline.kernels.simd.pointers import copy_run
from feedline.kernels.simd.vectors import address_of, set_bytes

JOB = np.dtype(
    [(field, np.int64) for field in ("wanted", "top", "left", "height", "width", "place", "pixel")]
)
"""A window, the offset of its pixels, and the bytes in each of them."""

_LONGEST_MATCH, _OVERRUN = 258, 64  # libdeflate copies a match in whole words
_FLAT_RATIO = 16  # of compression, which masks reach and photos do not
_MARK = np.uint64(0x9E3779B97F4A7C15)


@with_gil
def plan(jobs: Array, headers: Array, windows: Array, channels: int) -> tuple[int, int, int, int]:
    """Fill `jobs`. Returns the sizes that `decode` needs: of its output, `stream`, `filtered` and `lines`."""
    pixels = stream = filtered = lines = 0
    for row in range(len(jobs)):
        job, header = jobs[row], headers[row]
        job.wanted = header.ours and not header.interlaced
        if channels != AS_STORED and (header.depth == 16 or header.transparent):  # Pillow's route may warn
            job.wanted = False
        if not job.wanted:
            continue
        job.top, job.left = windows[row, 0], windows[row, 1]
        job.height, job.width = windows[row, 2], windows[row, 3]
        if not (
            0 <= job.top < header.height
            and 0 <= job.left < header.width
            and 0 < job.height <= header.height - job.top
            and 0 < job.width <= header.width - job.left
        ):
            raise IndexError("a window is empty or outside its picture")
        job.place, job.pixel = pixels, channels
        if channels == AS_STORED:
            job.pixel = header.samples * (header.depth + 7 >> 3)
        elif header.samples < 3 and not header.palette:
            job.pixel = 1  # which the view shows in every channel
        pixels += job.height * job.width * job.pixel
        stream = max(stream, header.compressed)
        rows = (header.height + BAND) * (header.row_bytes + 1) + MARGIN
        filtered = max(filtered, rows, LARGEST_ANCILLARY * header.zipped_metadata)
        lines = max(lines, MARGIN + (BAND + 1) * (header.row_bytes + MARGIN) + header.width + TABLE_BYTES)
    return pixels, stream, filtered, lines


@no_alloc
def decode(
    jobs: Array,
    headers: Array,
    views: Array,
    out: int,
    channels: int,
    stream: Array,
    filtered: Array,
    lines: Array,
) -> None:
    """Write each window at `out` plus its place, and view it. One that fails is no longer `wanted`."""
    decompressor = new_decompressor()
    for row in range(len(jobs)):
        job, header = jobs[row], headers[row]
        if not job.wanted:
            continue
        content = bytes_at(header.address, header.length)
        # Alpha is dropped only where all of it is opaque, so it is read to the last pixel.
        drops_alpha = channels != AS_STORED and header.samples % 2 == 0
        rows = header.height if drops_alpha else job.top + job.height
        target = bytes_at(out + job.place, job.height * job.width * job.pixel)
        job.wanted = (
            decompressor != 0
            and _join(decompressor, content, stream[: header.compressed], filtered)
            and _inflate(decompressor, header, stream[: header.compressed], filtered, rows)
            and _paint(job, header, content, filtered, lines, target, channels, drops_alpha)
        )
        if job.wanted:
            view = views[row]
            view.address, view.height, view.width = out + job.place, job.height, job.width
            view.row_step, view.pixel_step = job.width * job.pixel, job.pixel
            view.channel_step = job.pixel > 1
            view.top = view.left = 0
    free_decompressor(decompressor)


@helper
def _join(decompressor: int, content: Array, stream: Array, room: Array) -> bool:
    """Fill `stream` from the IDAT chunks. False if one is damaged, or if metadata is too large for Pillow."""
    end, used = FIRST_CHUNK - 4, 0
    while end + 4 < len(content):
        kind, start, end = chunk_at(content, end + 4)
        if kind == IDAT:
            if used + end - start > len(stream) or not is_intact(content, start, end):
                return False
            copy_run(address_of(stream) + used, address_of(content) + start, end - start)
            used += end - start
        elif kind in (ICCP, ZTXT):
            zipped = content[after_keyword(content, start, end) + 1 : end]
            if inflate(decompressor, zipped, room[:LARGEST_ANCILLARY]) != SHORT_OUTPUT:
                return False
        elif not kind:  # a mapped file has changed
            return False
    return used == len(stream)


@helper
def _inflate(decompressor: int, header: Record, stream: Array, filtered: Array, rows: int) -> bool:
    """At least so many rows.

    libdeflate has no way to stop early but to run out of room, and does not say how far it came. It stops
    within a match of the end, or else before a stored block. A mark that is overwritten tells which.
    """
    whole, mark = header.height * (header.row_bytes + 1), rows * (header.row_bytes + 1) + _OVERRUN
    room = mark + 8 + _LONGEST_MATCH
    if room < whole:
        write(filtered, mark, _MARK)
        if inflate(decompressor, stream, filtered[:room]) != INSUFFICIENT_SPACE:
            return False
        if read_word(filtered, mark) != _MARK:
            return True
    return inflate(decompressor, stream, filtered[:whole]) == SUCCESS


@helper
def _paint(
    job: Record,
    header: Record,
    content: Array,
    filtered: Array,
    lines: Array,
    target: Array,
    channels: int,
    drops_alpha: bool,
) -> bool:
    """False for an unknown filter, or for alpha that cannot be dropped."""
    bits, stride = header.samples * header.depth, header.row_bytes + 1
    top, bottom, length = job.top, job.top + job.height, (job.left + job.width) * bits + 7 >> 3
    if drops_alpha:
        top, bottom, length = 0, header.height, header.row_bytes
    y = int64(0)
    for above in range(bottom):
        if filtered[above * stride] > PAETH:
            return False
        if above <= top and filtered[above * stride] <= SUB:  # which needs no row above it
            y = above

    pixel, pitch, size = bits + 7 >> 3, length + MARGIN, job.width * job.pixel
    table = lines[MARGIN + (BAND + 1) * pitch :]
    unpacked = table[TABLE_BYTES : TABLE_BYTES + job.left + job.width]
    if channels != AS_STORED:
        channels = job.pixel
        if header.samples < 3:
            fill_table(table, header, content, channels)
    set_bytes(address_of(lines) + MARGIN, np.uint8(0), length)
    is_flat = header.height * stride > _FLAT_RATIO * header.compressed
    while y < bottom:
        made = unfilter(filtered, y * stride, stride, lines, length, pixel, is_flat)
        for line in range(1, min(made, bottom - y) + 1):
            row, place = lines[MARGIN + line * pitch : (line + 1) * pitch], y + line - 1 - job.top
            if drops_alpha and not is_opaque(row, header.samples):
                return False
            if 0 <= place < job.height:
                if bits < 8:
                    unpack(row, bits, unpacked)
                    row = unpacked
                convert(
                    row[job.left * pixel :],
                    header,
                    table,
                    target[place * size : (place + 1) * size],
                    channels,
                )
        copy_run(address_of(lines) + MARGIN, address_of(lines) + MARGIN + made * pitch, length)
        y += made
    return True
