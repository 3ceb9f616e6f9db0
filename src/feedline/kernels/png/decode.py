"""Decoding a window of each PNG in a batch: inflate, unfilter and convert only what it needs.

Three of them make each pixel wait for the one to its left, which leaves a processor idle. So a band of eight
rows shares one vector, each row a pixel behind the one above, and eight pixels are made in the time of one.
A row has four lanes whatever the size of its pixels. Spare lanes write what the next pixel overwrites.
"""

from typing import Any

import numpy as np
from numba import int64, uint8, uint32, uint64

from feedline.core.spec import Array
from feedline.kernels.checked import bytes_at, read_word, reader, write
from feedline.kernels.jit import Record, helper, inlined, no_alloc, with_gil
from feedline.kernels.libdeflate import (
    INSUFFICIENT_SPACE,
    SHORT_OUTPUT,
    SUCCESS,
    free_decompressor,
    inflate,
    new_decompressor,
)
from feedline.kernels.png.headers import (
    FIRST_CHUNK,
    ICCP,
    IDAT,
    LARGEST_ANCILLARY,
    ZTXT,
    after_keyword,
    chunk_at,
    is_intact,
)
from feedline.kernels.simd import (
    LANES,
    address_of,
    as_uint8,
    as_uint32,
    copy_run,
    excess,
    first_equal,
    maximum,
    minimum,
    set_bytes,
    shuffler,
    splat,
    where_equal,
)

AS_STORED = 0  # in place of a number of channels
TABLE_BYTES = 3 * 256 + 1


NONE, SUB, UP, AVERAGE, PAETH = range(5)
BAND = 8
MARGIN = 128  # bytes between lines, which are read and written in vain

_BAND_LANES = 4 * BAND
_read_pixel, _read_run, _read_vector = reader(4), reader(LANES), reader(_BAND_LANES)
_join_two, _join_four, _join_halves = shuffler(range(2)), shuffler(range(4)), shuffler(range(_BAND_LANES))
_upper, _lower = shuffler(range(4)), shuffler(range(4, 8))
_first, _second, _third, _fourth = (shuffler([row]) for row in range(4))
_first_of_each = shuffler(lane & -4 for lane in range(_BAND_LANES))
_move_down = shuffler(
    [*range(4), *range(_BAND_LANES, 2 * _BAND_LANES - 4)]
)  # one vector's first row above another's

JOB = np.dtype(
    [(field, np.int64) for field in ("wanted", "top", "left", "height", "width", "place", "pixel")]
)
"""A window, the offset of its pixels, and the bytes in each of them."""

_LONGEST_MATCH, _OVERRUN = 258, 64  # libdeflate copies a match in whole words
_FLAT_RATIO = 16  # of compression, which masks reach and photos do not
_MARK = np.uint64(0x9E3779B97F4A7C15)


@helper
def fill_table(table: Array, header: Record, content: Array, channels: int) -> None:
    """The colour of each index or level of grey. Indices beyond the palette are black."""
    levels = 1 << header.depth
    for level in range(levels):
        for channel in range(3):
            value = int64(0 if header.palette else level * 255 // (levels - 1))
            if level < header.colours:
                value = int64(content[header.palette + 3 * level + channel])
            table[3 * level + channel] = value
        if channels == 1:
            table[3 * level] = _luma(table, uint64(3 * level))


@helper
def unpack(row: Array, depth: int, out: Array) -> None:
    """Samples of 1, 2 or 4 bits, to fill `out`."""
    for x in range(len(out)):
        out[uint64(x)] = row[uint64(x * depth >> 3)] >> 8 - depth - (x * depth & 7) & (1 << depth) - 1


@helper
def is_opaque(row: Array, samples: int) -> bool:
    """Of whole pixels that end in alpha."""
    alpha, last = 255, uint64(samples - 1)
    for at in range(uint64(len(row))):
        alpha &= row[at] if at & last == last else 255
    return alpha == 255


@helper
def convert(row: Array, header: Record, table: Array, out: Array, channels: int) -> None:
    """Fill `out`. Indices are unsigned, so that the loops vectorise."""
    samples, one, two, three = uint64(header.samples), uint64(1), uint64(2), uint64(3)
    if header.depth == 16:
        for x in range(uint64(len(out) // 2)):
            out[two * x], out[two * x + one] = row[two * x + one], row[two * x]
    elif channels == AS_STORED or (channels == header.samples and header.depth == 8 and not header.palette):
        for at in range(uint64(len(out))):
            out[at] = row[at]
    elif channels == 1:
        for x in range(uint64(len(out))):
            out[x] = _luma(row, samples * x) if samples > two else table[three * row[samples * x]]
    else:
        source, last = row if samples > two else table, uint64(len(out) // 3) - one
        for x in range(last + one):
            at = samples * x if samples > two else three * row[x]
            if x < last:  # with a byte too many, which the next pixel overwrites
                write(out, three * x, _read_pixel(source, at))
            else:
                for channel in range(three):
                    out[three * x + channel] = source[at + channel]


@inlined
def _luma(colours: Array, at: int) -> int:
    red, green, blue = colours[at], colours[at + uint64(1)], colours[at + uint64(2)]
    return int(uint32(19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16)


@helper
def unfilter(
    filtered: Array, start: int, stride: int, lines: Array, length: int, pixel: int, is_flat: bool
) -> int:
    """Make the first `length` bytes of one row or of `BAND` rows, and return how many rows.

    `start` is the first one's filter byte. Line 0 holds the row above them, and they go to the next lines.
    Line `n` begins at `MARGIN + n * (length + MARGIN)`.
    """
    kind, pitch = filtered[start], length + MARGIN
    if kind in (NONE, UP):
        kept = uint8(255 * (kind == UP))
        row, above, out = filtered[start + 1 :], lines[MARGIN:], lines[MARGIN + pitch :]
        for at in range(uint64(length)):
            out[at] = row[at] + (above[at] & kept)
        return 1
    if is_flat and pixel == 1 and kind != AVERAGE:
        _flat_row(filtered[start + 1 :], lines[MARGIN:], lines[MARGIN + pitch :], length, kind == PAETH)
        return 1
    for first in range(pixel - 1 & 4, -1, -4):  # pixels of six or eight bytes take two passes
        _band(filtered, start, stride, lines, length, pixel, first)
    return BAND


@helper
def _flat_row(row: Array, above: Array, out: Array, length: int, is_paeth: bool) -> None:
    """Sub or Paeth for a mask, where nearly every residue is 0.

    Such a run repeats the byte on its left, or under Paeth the row above if it starts by matching that.
    """
    at = left = corner = int64(0)
    while at < length:
        if left == corner or not is_paeth:
            run = first_equal(minimum(_read_run(row, at), splat(uint8(1))), 1)
            write(out, at, _read_run(above, at) if is_paeth else splat(uint8(left)))
            at += run
            if is_paeth and run:
                left = corner = int64(above[uint64(at - 1)])
            if run == LANES:
                continue
        up, guess = int64(above[uint64(at)]), left
        if is_paeth:
            from_left, from_up, from_corner = (
                abs(up - corner),
                abs(left - corner),
                abs(left + up - 2 * corner),
            )
            if from_left > from_up or from_left > from_corner:
                guess = up if from_up <= from_corner else corner
        left, corner = guess + row[uint64(at)] & 255, up
        out[uint64(at)] = left
        at += 1


@inlined
def _band(
    filtered: Array, start: int, stride: int, lines: Array, length: int, pixel: int, first: int
) -> None:
    zero, ones, kinds = _all(0), _all(255), _gather(filtered, start, stride)
    kinds = _first_of_each(kinds, kinds)
    is_sub, is_up = _mask(kinds, SUB), _mask(kinds, UP)
    is_average, is_paeth = _mask(kinds, AVERAGE), _mask(kinds, PAETH)
    left = corner = begun = zero
    pitch = length + MARGIN
    for at in range(first, length + (BAND - 1) * pixel, pixel):
        up, begun = _move_down(_read_vector(lines, MARGIN + at), left), _move_down(ones, begun)
        average = minimum(left, up) + (maximum(left, up) - minimum(left, up) >> 1)
        others = left & is_sub | up & is_up | average & is_average
        residue = _gather(filtered, start + 1 + at, stride - pixel) & begun
        left, corner = residue + others + (_paeth(left, up, corner) & is_paeth), up
        _scatter(lines, MARGIN + pitch + at, pitch - pixel, left)


@inlined
def _paeth(left: Any, up: Any, corner: Any) -> Any:
    """Whichever is nearest to `left + up - corner`, without leaving bytes.

    That guess lies `under` below the higher neighbour, `over` above the lower, and their difference from the
    corner. Where the corner is not between the neighbours one of the two is cut to 0, and the choice holds.
    """
    low, high = minimum(left, up), maximum(left, up)
    over, under = excess(high, corner), excess(corner, low)
    unless_high = where_equal(minimum(over, excess(under, over)), over, low, corner)
    return where_equal(minimum(under, excess(over, under)), under, high, unless_high)


@inlined
def _all(value: int) -> Any:
    return _join_halves(splat(uint8(value)), splat(uint8(value)))


@inlined
def _mask(kinds: Any, kind: int) -> Any:
    return where_equal(kinds, _all(kind), _all(255), _all(0))


@inlined
def _gather(array: Array, at: int, step: int) -> Any:
    return _join_halves(_gather_four(array, at, step), _gather_four(array, at + 4 * step, step))


@inlined
def _gather_four(array: Array, at: int, step: int) -> Any:
    upper = _join_two(as_uint32(_read_pixel(array, at)), as_uint32(_read_pixel(array, at + step)))
    at += 2 * step
    lower = _join_two(as_uint32(_read_pixel(array, at)), as_uint32(_read_pixel(array, at + step)))
    return as_uint8(_join_four(upper, lower))


@inlined
def _scatter(array: Array, at: int, step: int, vector: Any) -> None:
    words = as_uint32(vector)
    _scatter_four(array, at, step, _upper(words, words))
    _scatter_four(array, at + 4 * step, step, _lower(words, words))


@inlined
def _scatter_four(array: Array, at: int, step: int, words: Any) -> None:
    write(array, at, _first(words, words))
    write(array, at + step, _second(words, words))
    write(array, at + 2 * step, _third(words, words))
    write(array, at + 3 * step, _fourth(words, words))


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
