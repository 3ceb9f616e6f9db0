"""The fused output kernel: it pads, converts and erases views into a batch, touching main memory once each way.

A view's window is first copied into a tile of uint8 planes, which one long loop converts into the batch. Planes of
floats, the usual result, are made a band of rows at a time, so that the tile stays in the nearest cache.

Indices into `out` are unsigned: Numba tests a signed one for wrap-around, which stops a loop from vectorising.
"""

from typing import Any, NamedTuple

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.blocks import copy_block
from feedline.kernels.jit import Record, by_rows, helper, inlined, no_alloc
from feedline.kernels.rects import noise_at
from feedline.kernels.simd import (
    CACHE_LINE,
    LANES,
    address_of,
    bytes_at,
    load_byte,
    load_bytes,
    make_loader,
    make_shuffler,
    memcpy,
    memset,
    prefetch,
    splat,
    store,
    store_streaming,
    to_float32,
    to_int32,
)

PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
_CONSTANT, _EDGE, _REFLECT, _SYMMETRIC = range(4)
_MAX_PREFETCHED = 4096  # bytes of a plane; the processor finds longer runs by itself
_WRITE_AHEAD = 4096  # bytes; the processor's own prefetching stops at the end of each page
_IMAGES_AHEAD = 16
_BAND = 8192  # pixels
_MIN_STREAMED = 4 << 20  # bytes of a batch, which will have left the caches before it is used
MAX_STAGED_BYTES = 64 << 10  # of a sample
_load_line = make_loader(np.float32, LANES)
_load_rgb = make_loader(np.uint8, 3 * LANES)
_mirror_rgb = make_shuffler(3 * pixel + channel for pixel in reversed(range(LANES)) for channel in range(3))
_RUN = 4  # values that are erased with one store
_first_run = make_shuffler(range(_RUN))


class PaintParams(NamedTuple):
    """How uint8 pixels become the output."""

    planar: bool
    padding_mode: int
    padding_fill: Array
    """A uint8 for each channel."""
    scale: Array
    shift: Array
    """A float32 for each channel. A pixel becomes `pixel * scale + shift`, unless there is a table."""
    table: Array
    """The output for each channel and pixel value. It has no rows if it is not used."""
    box_fills: Array
    """The output for each rectangle and channel."""


@by_rows
def paint(
    start: int,
    stop: int,
    out: Array,
    views: Array,
    boxes: Array,
    params: PaintParams,
    tile: Array,
    staged: Array,
) -> None:
    """Convert each view's window into a flat row of `out`, and erase its boxes.

    `boxes` has a row for each rectangle, and a column for each view. `tile` is CHW scratch for one image.
    If `out` has just one row, every view is written there. `staged` is scratch like a row of `out`, or is empty.
    """
    last, size, is_large = len(views) - 1, out.strides[0], out.nbytes >= _MIN_STREAMED
    # Erasing would fetch back what was streamed. So a thumbnail is erased in scratch, and streamed from there.
    may_stage = is_large and len(staged) > 0 and (size | address_of(out)) % CACHE_LINE == 0
    for sample in range(start, stop):
        if sample % _IMAGES_AHEAD == 0:
            _prefetch_pages(views[sample + _IMAGES_AHEAD : sample + 2 * _IMAGES_AHEAD], len(tile))
        upcoming, is_erased = views[min(sample + 2, last)], False
        for step in range(len(boxes)):
            is_erased |= boxes[step, sample]["height"] > 0
        row, is_staged = out[min(sample, len(out) - 1)], may_stage and is_erased
        streams = is_large and not is_erased
        _write_sample(
            staged if is_staged else row, views[sample], upcoming, boxes[:, sample], params, tile, streams
        )
        for offset in range(0, size if is_staged else 0, CACHE_LINE):
            store_streaming(address_of(row) + offset, _load_line(address_of(staged) + offset))


@by_rows
def fill_borders(start: int, stop: int, targets: Array, views: Array, mode: int, fill: Array) -> None:
    """Copy each view's window into a target of its size, whose planes are contiguous."""
    for sample in range(start, stop):
        view, target = views[sample], targets[sample]
        for channel in range(len(fill)):
            source = view["address"] + channel * view["channel_step"]
            plane = target["address"] + channel * target["channel_step"]
            _copy_window(
                source, view, view["top"], plane, target["height"], target["width"], mode, fill[channel]
            )


@no_alloc
def paste(targets: Array, views: Array, fill: Array) -> None:
    """Copy each view's window into a planar target of its size, which may be part of a larger image."""
    for sample in range(len(views)):
        view, target = views[sample], targets[sample]
        height, width, step = target["height"], target["width"], target["row_step"]
        y, rows = find_overlap(view["top"], height, view["height"])
        x, columns = find_overlap(view["left"], width, view["width"])
        corner = (
            view["address"] + (view["top"] + y) * view["row_step"] + (view["left"] + x) * view["pixel_step"]
        )
        for channel in range(len(fill)):
            plane = target["address"] + channel * target["channel_step"]
            for row in range(height):
                if columns < width or not y <= row < y + rows:
                    memset(plane + row * step, fill[channel], width)
            source = corner + channel * view["channel_step"]
            copy_block(
                source, view["row_step"], view["pixel_step"], plane + y * step + x, step, rows, columns
            )


@no_alloc
def normalize(out: Array, planes: Array, mean: Array, std: Array) -> None:
    """Subtract each flat plane's mean and divide by its deviation, in one pass that rounds as torch's two do."""
    for channel in range(len(planes)):
        target, source, offset, divisor = out[channel], planes[channel], mean[channel], std[channel]
        for index in range(np.uint64(len(source))):
            target[index] = (source[index] - offset) / divisor


@helper
def _write_sample(
    out: Array, view: Record, upcoming: Record, boxes: Array, params: PaintParams, tile: Array, streams: bool
) -> None:
    """Write one sample, and prefetch the `upcoming` one. With `streams`, its floats bypass the CPU's caches."""
    (channels, height, width), is_planar = tile.shape, params.planar or len(tile) == 1
    is_copy = out.itemsize == 1 and _is_identity(params)
    is_copied = (
        is_copy and channels == 3 and not is_planar and _copy_rgb(address_of(out), view, height, width)
    )
    is_direct = is_copied or (is_copy and is_planar)
    by_band = out.itemsize == 4 and is_planar and not len(params.table)
    planes = address_of(out) if is_direct else address_of(tile)
    band = -(-_BAND // width) if by_band else height
    for channel in range(0 if is_copied else channels):
        _prefetch_share(upcoming, channel, channels)
        source, fill = view["address"] + channel * view["channel_step"], params.padding_fill[channel]
        for y in range(0, height, band):
            first, rows = (channel * height + y) * width, min(band, height - y)
            target = planes if by_band else planes + first
            _copy_window(source, view, view["top"] + y, target, rows, width, params.padding_mode, fill)
            if by_band:
                factor, offset = params.scale[channel], params.shift[channel]
                _scale_to_floats(address_of(out) + 4 * first, target, rows * width, factor, offset, streams)
    if len(params.table):
        _look_up(out, address_of(tile), height * width, params.table, params.planar)
    elif not (is_direct or by_band):
        _scale(out, address_of(tile), height * width, params.scale, params.shift, params.planar)
    for step in range(len(boxes)):
        _erase(out, boxes[step], params.box_fills[step], height, width, params.planar)


@helper
def _copy_rgb(target: int, view: Record, height: int, width: int) -> bool:
    """Copy a window of interleaved pixels as they lie, or mirrored. Returns False if it is not that simple."""
    top, left, step = view["top"], view["left"], view["pixel_step"]
    is_inside = min(top, left, view["height"] - top - height, view["width"] - left - width) >= 0
    if not (is_inside and view["channel_step"] == 1 and abs(step) == 3 and width >= LANES):
        return False
    for y in range(height):
        source, row = view["address"] + (top + y) * view["row_step"] + left * step, target + 3 * y * width
        if step > 0:
            memcpy(row, source, 3 * width)
        for start in range(0, 0 if step > 0 else width, LANES):
            x = min(start, width - LANES)  # the last vector overlaps the one before it
            pixels = _load_rgb(source - 3 * (x + LANES - 1))
            store(row + 3 * x, _mirror_rgb(pixels, pixels))
    return True


@inlined
def _is_identity(params: PaintParams) -> bool:
    for channel in range(len(params.scale)):
        if params.scale[channel] != 1 or params.shift[channel] != 0:
            return False
    return not len(params.table)


@inlined
def _copy_window(
    source: int, view: Record, top: int, plane: int, height: int, width: int, mode: int, fill: int
) -> None:
    """Copy one channel of a window, with its padding. `top` replaces the view's own, so that it can copy one band."""
    if mode == _CONSTANT:
        _copy_with_fill(source, view, top, plane, height, width, fill)
    else:
        _copy_with_border(source, view, top, plane, height, width, mode)


@inlined
def _prefetch_pages(views: Array, channels: int) -> None:
    """Prefetch both ends of some images. A prefetch waits while its page is looked up, and these wait together."""
    for sample in range(len(views)):
        view = views[sample]
        prefetch(view["address"])
        prefetch(
            view["address"] + (view["height"] - 1) * view["row_step"] + (channels - 1) * view["channel_step"]
        )


@helper
def _prefetch_share(view: Record, channel: int, channels: int) -> None:
    """Prefetch one channel's share of a small image. Asking for all of it at once would stall the processor."""
    down, across = (view["height"] - 1) * view["row_step"], (view["width"] - 1) * view["pixel_step"]
    first, span = view["address"] + min(down, 0) + min(across, 0), abs(down) + abs(across)
    if span < _MAX_PREFETCHED:
        interleaved = abs(view["channel_step"]) == 1
        span = span // channels if interleaved else span
        first += channel * (span if interleaved else view["channel_step"])
        for offset in range(0, span + CACHE_LINE, CACHE_LINE):
            prefetch(first + offset)


@helper
def find_overlap(start: int, length: int, size: int) -> tuple[int, int]:
    """Return the offset and length of the part of a window at `start` that lies inside `size`."""
    first = min(max(-start, 0), length)
    return first, max(min(size - start, length) - first, 0)


@helper
def _copy_with_fill(
    source: int, view: Record, top: int, plane: int, height: int, width: int, fill: int
) -> None:
    y, rows = find_overlap(top, height, view["height"])
    x, columns = find_overlap(view["left"], width, view["width"])
    if rows < height or columns < width:
        memset(plane, fill, height * width)
    source += (top + y) * view["row_step"] + (view["left"] + x) * view["pixel_step"]
    copy_block(source, view["row_step"], view["pixel_step"], plane + y * width + x, width, rows, columns)


@helper
def _copy_with_border(
    source: int, view: Record, top: int, plane: int, height: int, width: int, mode: int
) -> None:
    first, columns = find_overlap(view["left"], width, view["width"])
    for y in range(height):
        row = source + fold_index(top + y, view["height"], mode) * view["row_step"]
        start = row + (view["left"] + first) * view["pixel_step"]
        copy_block(start, width, view["pixel_step"], plane + y * width + first, width, 1, columns)
        for border in range(width - columns):
            x = border if border < first else border + columns
            pixel = load_byte(row + fold_index(view["left"] + x, view["width"], mode) * view["pixel_step"])
            store(plane + y * width + x, pixel)


@helper
def fold_index(index: int, size: int, mode: int) -> int:
    """Return the index inside `size` whose pixel a border shows at `index`."""
    if mode == _EDGE or size == 1:
        return min(max(index, 0), size - 1)
    repeated = 1 if mode == _SYMMETRIC else 0
    while not 0 <= index < size:
        index = -index - repeated if index < 0 else 2 * (size - 1) + repeated - index
    return index


@helper
def _scale(out: Array, tile: int, area: int, scale: Array, shift: Array, planar: bool) -> None:
    channels = len(scale)
    if not planar and channels == 3:
        reds, greens, blues = bytes_at(tile), bytes_at(tile + area), bytes_at(tile + 2 * area)
        scales, shifts = (scale[0], scale[1], scale[2]), (shift[0], shift[1], shift[2])
        for index in range(area):
            out[np.uint64(3 * index)] = reds[index] * scales[0] + shifts[0]
            out[np.uint64(3 * index + 1)] = greens[index] * scales[1] + shifts[1]
            out[np.uint64(3 * index + 2)] = blues[index] * scales[2] + shifts[2]
        return
    for channel in range(channels):
        pixels, factor, offset = bytes_at(tile + channel * area), scale[channel], shift[channel]
        first, step = (channel * area, 1) if planar else (channel, channels)
        for index in range(area):
            out[np.uint64(first + index * step)] = pixels[index] * factor + offset


@helper
def _scale_to_floats(
    target: int, source: int, count: int, factor: float, offset: float, streams: bool
) -> None:
    """Convert bytes to floats a cache line at a time. Waiting for the writes is most of what a small image costs."""
    start = min(-target % CACHE_LINE // 4, count)
    stop = count - (count - start) % LANES
    for index in range(start, stop, LANES):
        values = to_float32(to_int32(load_bytes(source + index))) * factor + offset
        if streams:
            store_streaming(target + 4 * index, values)
        else:
            prefetch(target + 4 * index + _WRITE_AHEAD)
            store(target + 4 * index, values)
    for leftover in range(start + count - stop):
        index = leftover if leftover < start else leftover - start + stop
        store(target + 4 * index, np.float32(load_byte(source + index)) * factor + offset)


@helper
def _look_up(out: Array, tile: int, area: int, table: Array, planar: bool) -> None:
    for channel in range(len(table)):
        first, step = (channel * area, 1) if planar else (channel, len(table))
        for index in range(area):
            out[np.uint64(first + index * step)] = table[channel, load_byte(tile + channel * area + index)]


@helper
def _erase(out: Array, box: Record, fill: Array, height: int, width: int, planar: bool) -> None:
    step, plane = (1, height * width) if planar else (len(fill), 1)
    rows, columns, size = box["height"], box["width"], out.itemsize
    for channel in range(len(fill)):
        corner, value = (box["top"] * width + box["left"]) * step + channel * plane, fill[channel]
        if step == 1 and columns >= _RUN and not box["noise"]:
            first, line = address_of(out) + corner * size, splat(value)
            if columns >= LANES:
                for x in range(0, columns, LANES):  # the last run overlaps the one before it
                    _fill_column(first + min(x, columns - LANES) * size, width * size, rows, line)
            else:
                for x in range(0, columns, _RUN):
                    _fill_column(
                        first + min(x, columns - _RUN) * size, width * size, rows, _first_run(line, line)
                    )
            continue
        for y in range(rows):
            for x in range(columns):
                index = np.uint64(corner + (y * width + x) * step)
                if box["noise"]:
                    out[index] = noise_at(box, channel, y, x)
                else:
                    out[index] = value


@inlined
def _fill_column(address: int, row_step: int, rows: int, run: Any) -> None:
    for y in range(rows):
        store(address + y * row_step, run)
