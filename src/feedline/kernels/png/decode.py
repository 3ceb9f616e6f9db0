"""Decoding a window of each PNG in a batch, by inflating, unfiltering and converting only what it needs.

The filters Sub, Average and Paeth make each pixel wait for the one to its left, which leaves a processor idle. So a
band of eight rows shares one vector, each row a pixel behind the one above, and eight pixels take the time of one.
A row has four lanes whatever the size of its pixels. Spare lanes write what the next pixel overwrites.
"""

from typing import Any

import numpy as np
from numba import int64, uint8, uint32, uint64

from feedline.core.spec import Array
from feedline.kernels.checked import array_at, make_reader, read_word, write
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
    MAX_ANCILLARY_BYTES,
    ZTXT,
    has_valid_crc,
    read_chunk,
    skip_keyword,
)
from feedline.kernels.simd import (
    LANES,
    address_of,
    as_uint8,
    as_uint32,
    find_lowest_one,
    make_shuffler,
    match_lanes,
    maximum,
    memcpy,
    memset,
    minimum,
    saturating_sub,
    splat,
    where_equal,
)

JOB = np.dtype(
    [(field, np.int64) for field in ("wanted", "top", "left", "height", "width", "place", "pixel")]
)
"""Whether to decode an image, its window, the offset of that in the output, and the bytes in a pixel."""

AS_STORED = 0  # instead of a number of channels: keep the samples as the file has them

_TABLE_BYTES = 3 * 256 + 1
_NONE, _SUB, _UP, _AVERAGE, _PAETH = range(5)
_BAND = 8
_MARGIN = 128  # bytes between lines, which vectors may overrun

_BAND_LANES = 4 * _BAND
_read_pixel, _read_run, _read_vector = make_reader(4), make_reader(LANES), make_reader(_BAND_LANES)
_join_two = make_shuffler(range(2))
_join_four = make_shuffler(range(4))
_join_halves = make_shuffler(range(_BAND_LANES))
_upper, _lower = make_shuffler(range(4)), make_shuffler(range(4, 8))
_first, _second, _third, _fourth = (make_shuffler([row]) for row in range(4))
_first_of_each = make_shuffler(lane & -4 for lane in range(_BAND_LANES))
# The first row of one vector, and below it all but the last row of another.
_move_down = make_shuffler([*range(4), *range(_BAND_LANES, 2 * _BAND_LANES - 4)])

_MAX_MATCH, _OVERRUN = 258, 64  # libdeflate copies a match in whole words
_FLAT_RATIO = 16  # of compression, which masks reach and photos do not
_MARK = np.uint64(0x9E3779B97F4A7C15)


@with_gil
def plan(jobs: Array, headers: Array, windows: Array, channels: int) -> tuple[int, int, int, int]:
    """Fill in `jobs`, and return the sizes that `decode` needs: of its output, `stream`, `filtered` and `lines`."""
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
        rows = (header.height + _BAND) * (header.row_bytes + 1) + _MARGIN
        filtered = max(filtered, rows, MAX_ANCILLARY_BYTES * header.zipped_metadata)
        lines = max(lines, _MARGIN + (_BAND + 1) * (header.row_bytes + _MARGIN) + header.width + _TABLE_BYTES)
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
    """Decode each window at `out` plus its offset, and fill in its view. A job that fails is no longer `wanted`."""
    decompressor = new_decompressor()
    for row in range(len(jobs)):
        job, header = jobs[row], headers[row]
        if not job.wanted:
            continue
        content = array_at(header.address, header.length)
        # Alpha is dropped only where all of it is opaque, so it is read to the last pixel.
        drops_alpha = channels != AS_STORED and header.samples % 2 == 0
        rows = header.height if drops_alpha else job.top + job.height
        target = array_at(out + job.place, job.height * job.width * job.pixel)
        job.wanted = (
            decompressor != 0
            and _concat_idat(decompressor, content, stream[: header.compressed], filtered)
            and _inflate_rows(decompressor, header, stream[: header.compressed], filtered, rows)
            and _write_window(job, header, content, filtered, lines, target, channels, drops_alpha)
        )
        if job.wanted:
            view = views[row]
            view.address, view.height, view.width = out + job.place, job.height, job.width
            view.row_step, view.pixel_step = job.width * job.pixel, job.pixel
            view.channel_step = job.pixel > 1
            view.top = view.left = 0
    free_decompressor(decompressor)


@helper
def _concat_idat(decompressor: int, content: Array, stream: Array, scratch: Array) -> bool:
    """Fill `stream` from the IDAT chunks. Return False if one is damaged, or metadata is too large for Pillow."""
    end, used = FIRST_CHUNK - 4, 0
    while end + 4 < len(content):
        kind, start, end = read_chunk(content, end + 4)
        if kind == IDAT:
            if used + end - start > len(stream) or not has_valid_crc(content, start, end):
                return False
            memcpy(address_of(stream) + used, address_of(content) + start, end - start)
            used += end - start
        elif kind in (ICCP, ZTXT):
            zipped = content[skip_keyword(content, start, end) + 1 : end]
            if inflate(decompressor, zipped, scratch[:MAX_ANCILLARY_BYTES]) != SHORT_OUTPUT:
                return False
        elif not kind:  # a mapped file has changed
            return False
    return used == len(stream)


@helper
def _inflate_rows(decompressor: int, header: Record, stream: Array, filtered: Array, rows: int) -> bool:
    """Inflate at least so many rows, and return whether that succeeded.

    libdeflate can stop early only by running out of space, and does not say how far it came. It stops within
    a match of the end, or else before a stored block. Whether a mark is overwritten tells which.
    """
    total, mark = header.height * (header.row_bytes + 1), rows * (header.row_bytes + 1) + _OVERRUN
    limit = mark + 8 + _MAX_MATCH
    if limit < total:
        write(filtered, mark, _MARK)
        if inflate(decompressor, stream, filtered[:limit]) != INSUFFICIENT_SPACE:
            return False
        if read_word(filtered, mark) != _MARK:
            return True
    return inflate(decompressor, stream, filtered[:total]) == SUCCESS


@helper
def _write_window(
    job: Record,
    header: Record,
    content: Array,
    filtered: Array,
    lines: Array,
    target: Array,
    channels: int,
    drops_alpha: bool,
) -> bool:
    """Unfilter and convert the window. Return False for an unknown filter, or for alpha that cannot be dropped."""
    bits, stride = header.samples * header.depth, header.row_bytes + 1
    top, bottom, length = job.top, job.top + job.height, (job.left + job.width) * bits + 7 >> 3
    if drops_alpha:
        top, bottom, length = 0, header.height, header.row_bytes
    y = int64(0)
    for above in range(bottom):
        if filtered[above * stride] > _PAETH:
            return False
        if above <= top and filtered[above * stride] <= _SUB:  # which needs no row above it
            y = above

    pixel, pitch, size = bits + 7 >> 3, length + _MARGIN, job.width * job.pixel
    table = lines[_MARGIN + (_BAND + 1) * pitch :]
    unpacked = table[_TABLE_BYTES : _TABLE_BYTES + job.left + job.width]
    if channels != AS_STORED:
        channels = job.pixel
        if header.samples < 3:
            _fill_color_table(table, header, content, channels)
    memset(address_of(lines) + _MARGIN, np.uint8(0), length)
    is_flat = header.height * stride > _FLAT_RATIO * header.compressed
    while y < bottom:
        count = _unfilter(filtered, y * stride, stride, lines, length, pixel, is_flat)
        for line in range(1, min(count, bottom - y) + 1):
            row, out_y = lines[_MARGIN + line * pitch : (line + 1) * pitch], y + line - 1 - job.top
            if drops_alpha and not _is_opaque(row, header.samples):
                return False
            if 0 <= out_y < job.height:
                if bits < 8:
                    _unpack_bits(row, bits, unpacked)
                    row = unpacked
                _convert_row(
                    row[job.left * pixel :],
                    header,
                    table,
                    target[out_y * size : (out_y + 1) * size],
                    channels,
                )
        memcpy(address_of(lines) + _MARGIN, address_of(lines) + _MARGIN + count * pitch, length)
        y += count
    return True


@helper
def _unfilter(
    filtered: Array, start: int, stride: int, lines: Array, length: int, pixel: int, is_flat: bool
) -> int:
    """Unfilter the first `length` bytes of one row or of `_BAND` rows, and return how many rows.

    `start` is the first one's filter byte. Line 0 holds the row above them, and they go to the next lines.
    Line `n` begins at `MARGIN + n * (length + MARGIN)`.
    """
    kind, pitch = filtered[start], length + _MARGIN
    if kind in (_NONE, _UP):
        up_mask = uint8(255 * (kind == _UP))
        row, above, out = filtered[start + 1 :], lines[_MARGIN:], lines[_MARGIN + pitch :]
        for at in range(uint64(length)):
            out[at] = row[at] + (above[at] & up_mask)
        return 1
    if is_flat and pixel == 1 and kind != _AVERAGE:
        _unfilter_flat_row(
            filtered[start + 1 :], lines[_MARGIN:], lines[_MARGIN + pitch :], length, kind == _PAETH
        )
        return 1
    for first in range(pixel - 1 & 4, -1, -4):  # pixels of six or eight bytes take two passes
        _unfilter_band(filtered, start, stride, lines, length, pixel, first)
    return _BAND


@helper
def _unfilter_flat_row(row: Array, above: Array, out: Array, length: int, is_paeth: bool) -> None:
    """Undo Sub or Paeth for a row of a mask, where nearly every residue is 0.

    A run of zeros repeats the byte on its left, or under Paeth the row above, if it starts by matching that.
    """
    at = left = corner = int64(0)
    while at < length:
        if left == corner or not is_paeth:
            run = find_lowest_one(~match_lanes(_read_run(row, at), 0))
            write(out, at, _read_run(above, at) if is_paeth else splat(uint8(left)))
            at += run
            if is_paeth and run:
                left = corner = int64(above[uint64(at - 1)])
            if run == LANES:
                continue
        up, guess = int64(above[uint64(at)]), left
        if is_paeth:
            from_left, from_up = abs(up - corner), abs(left - corner)
            from_corner = abs(left + up - 2 * corner)
            if from_left > from_up or from_left > from_corner:
                guess = up if from_up <= from_corner else corner
        left, corner = guess + row[uint64(at)] & 255, up
        out[uint64(at)] = left
        at += 1


@inlined
def _unfilter_band(
    filtered: Array, start: int, stride: int, lines: Array, length: int, pixel: int, first: int
) -> None:
    """Unfilter `_BAND` rows at once, for the four bytes of each pixel that begin at `first`."""
    zero, ones, kinds = _splat_band(0), _splat_band(255), _gather(filtered, start, stride)
    kinds = _first_of_each(kinds, kinds)
    is_sub, is_up = _mask_filter(kinds, _SUB), _mask_filter(kinds, _UP)
    is_average, is_paeth = _mask_filter(kinds, _AVERAGE), _mask_filter(kinds, _PAETH)
    left = corner = begun = zero
    pitch = length + _MARGIN
    for at in range(first, length + (_BAND - 1) * pixel, pixel):
        up, begun = _move_down(_read_vector(lines, _MARGIN + at), left), _move_down(ones, begun)
        average = minimum(left, up) + (maximum(left, up) - minimum(left, up) >> 1)
        others = left & is_sub | up & is_up | average & is_average
        residue = _gather(filtered, start + 1 + at, stride - pixel) & begun
        left, corner = residue + others + (_paeth(left, up, corner) & is_paeth), up
        _scatter(lines, _MARGIN + pitch + at, pitch - pixel, left)


@inlined
def _paeth(left: Any, up: Any, corner: Any) -> Any:
    """Return whichever of the three is nearest to `left + up - corner`, in arithmetic on bytes.

    That guess lies `under` below the higher neighbour, `over` above the lower, and their difference from the
    corner. Where the corner is not between the neighbours one of the two is cut to 0, and the choice holds.
    """
    low, high = minimum(left, up), maximum(left, up)
    over, under = saturating_sub(high, corner), saturating_sub(corner, low)
    unless_high = where_equal(minimum(over, saturating_sub(under, over)), over, low, corner)
    return where_equal(minimum(under, saturating_sub(over, under)), under, high, unless_high)


@inlined
def _splat_band(value: int) -> Any:
    return _join_halves(splat(uint8(value)), splat(uint8(value)))


@inlined
def _mask_filter(kinds: Any, kind: int) -> Any:
    return where_equal(kinds, _splat_band(kind), _splat_band(255), _splat_band(0))


@inlined
def _gather(array: Array, at: int, step: int) -> Any:
    """Load four bytes from each row of a band, into one vector."""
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


@helper
def _fill_color_table(table: Array, header: Record, content: Array, channels: int) -> None:
    """Write the colour of each palette index or level of grey. Indices beyond the palette are black."""
    levels = 1 << header.depth
    for level in range(levels):
        for channel in range(3):
            value = int64(0 if header.palette else level * 255 // (levels - 1))
            if level < header.colors:
                value = int64(content[header.palette + 3 * level + channel])
            table[3 * level + channel] = value
        if channels == 1:
            table[3 * level] = _luma(table, uint64(3 * level))


@helper
def _unpack_bits(row: Array, depth: int, out: Array) -> None:
    """Fill `out` with samples of 1, 2 or 4 bits."""
    for x in range(len(out)):
        out[uint64(x)] = row[uint64(x * depth >> 3)] >> 8 - depth - (x * depth & 7) & (1 << depth) - 1


@helper
def _is_opaque(row: Array, samples: int) -> bool:
    """Return whether a row of whole pixels that end in alpha is fully opaque."""
    alpha, last = 255, uint64(samples - 1)
    for at in range(uint64(len(row))):
        alpha &= row[at] if at & last == last else 255
    return alpha == 255


@helper
def _convert_row(row: Array, header: Record, table: Array, out: Array, channels: int) -> None:
    """Fill `out` with pixels of so many `channels`. Indices are unsigned, so that the loops vectorise."""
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
def _luma(colors: Array, at: int) -> int:
    red, green, blue = colors[at], colors[at + uint64(1)], colors[at + uint64(2)]
    return int(uint32(19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16)
