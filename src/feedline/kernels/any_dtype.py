"""Writing views of any dtype into a batch: copied, resized or normalised.

A batch has the axes (sample, plane, row, column, channel of that plane), which suit both CHW and HWC. If it has
just one sample, every view is written there.
"""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.convolve import round_to
from feedline.kernels.generic import Taps, make_taps
from feedline.kernels.jit import Record, by_rows, by_rows_with_alloc, helper, inlined
from feedline.kernels.paint import find_overlap, fold_index
from feedline.kernels.resize import choose_filter
from feedline.kernels.simd import address_of, load_float_pixel, memcpy, pointer_like, store

_SPARE = 4  # values after a line, which the vector of its last pixel may touch


@by_rows
def copy(start: int, stop: int, out: Array, views: Array, mode: int, fill: Array) -> None:
    """Copy each view's window, with its border. `mode` is an index into `PADDING_MODES`, of which 0 uses `fill`."""
    _, planes, height, width, channels = out.shape
    for sample in range(start, stop):
        view = views[sample]
        first, columns = find_overlap(view["left"], width, view["width"])
        for plane in range(planes):
            for y in range(height):
                line, top = out[min(sample, len(out) - 1), plane, y], view["top"] + y
                is_inside = 0 <= top < view["height"] or mode != 0
                source = view["address"] + plane * view["channel_step"]
                source += fold_index(top, view["height"], mode) * view["row_step"] if is_inside else 0
                count = columns if is_inside else 0
                _copy_run(line[first:], source + (view["left"] + first) * view["pixel_step"], view, count)
                for border in range(width - count):
                    x = border if border < first else border + count
                    column = fold_index(view["left"] + x, view["width"], mode) if mode else 0
                    for channel in range(channels):
                        at = source + column * view["pixel_step"] + channel * view["channel_step"]
                        line[x, channel] = pointer_like(out, at)[0] if mode else fill[plane + channel]


@by_rows
def normalize(start: int, stop: int, out: Array, mean: Array, std: Array) -> None:
    """Normalise in place. Here `out` has flat rows, and `mean` and `std` have such a row for each plane."""
    for sample in range(start, stop):
        for plane in range(out.shape[1]):
            for y in range(out.shape[2]):
                line, offsets, divisors = out[min(sample, len(out) - 1), plane, y], mean[plane], std[plane]
                for at in range(len(line)):
                    line[at] = (line[at] - offsets[at]) / divisors[at]


@by_rows_with_alloc
def resize(start: int, stop: int, out: Array, views: Array, like: Array, table: Array, asked: int) -> None:
    """Resize each view's image vertically and then horizontally, a line at a time, in the float dtype of `table`.

    The pixels have the dtype of `like`. If `table` has rows, they hold what each level of each channel stands for.
    """
    _, planes, height, width, _ = out.shape
    channels, to_float = planes * out.shape[4], table.dtype.type
    sums = np.empty(width * channels + _SPARE, table.dtype)
    for sample in range(start, stop):
        view = views[sample]
        filter = choose_filter(asked, view["height"], view["width"], height, width)
        starts, lengths, weights = make_taps(filter, view["width"], width, False)
        x_taps = starts, lengths, weights.astype(table.dtype)
        y_starts, y_lengths, y_weights = make_taps(filter, view["height"], height, False)
        # The latest source lines.
        ring = np.empty((y_weights.shape[1], view["width"] * channels), table.dtype)
        line, loaded = np.empty(ring.shape[1] + _SPARE, table.dtype), 0
        is_packed = not len(table) and view["pixel_step"] == channels * like.itemsize
        is_packed &= channels == 1 or view["channel_step"] == like.itemsize
        for y in range(height):
            for top in range(max(loaded, y_starts[y]), 0 if is_packed else y_starts[y] + y_lengths[y]):
                _load_line(ring[top % len(ring)], view, top, channels, like, table)
                loaded = top + 1
            for at in range(len(line)):
                line[at] = 0
            for tap in range(y_lengths[y]):
                top, weight = y_starts[y] + tap, to_float(y_weights[y, tap])
                if is_packed:
                    _add_line(line, pointer_like(like, view["address"] + top * view["row_step"]), weight)
                else:
                    _add_line(line, pointer_like(ring, address_of(ring[top % len(ring)])), weight)
            _resize_line(sums, line, channels, x_taps)
            for plane in range(planes):
                target = pointer_like(out, address_of(out[min(sample, len(out) - 1), plane, y]))
                if planes == 1:
                    for at in range(width * channels):
                        target[at] = round_to(sums[at], out.dtype)
                for x in range(width if planes > 1 else 0):
                    target[x] = round_to(sums[np.uint64(x * channels + plane)], out.dtype)


@inlined
def _copy_run(line: Array, source: int, view: Record, count: int) -> None:
    channels, size, step = line.shape[1], line.itemsize, view["pixel_step"]
    target, values = pointer_like(line, address_of(line)), pointer_like(line, source)
    if step == channels * size and (channels == 1 or view["channel_step"] == size):
        memcpy(address_of(line), source, count * step)
    elif step == -size and channels == 1:
        for x in range(count):
            target[x] = values[-x]
    else:
        for channel in range(channels):
            at = source + channel * view["channel_step"]
            for x in range(count):
                target[x * channels + channel] = pointer_like(line, at + x * step)[0]


@inlined
def _add_line(line: Array, source: Any, weight: float) -> None:
    for at in range(len(line) - _SPARE):
        line[at] += line.dtype.type(source[at]) * weight


@helper
def _load_line(out: Array, view: Record, y: int, channels: int, like: Any, table: Array) -> None:
    """Read one row of a view, with its channels interleaved."""
    source, step, channel_step = (
        view["address"] + y * view["row_step"],
        view["pixel_step"],
        view["channel_step"],
    )
    for channel in range(channels):
        for x in range(view["width"]):
            value = pointer_like(like, source + x * step + channel * channel_step)[0]
            out[np.uint64(x * channels + channel)] = table[channel, np.uint8(value)] if len(table) else value


@helper
def _resize_line(out: Array, line: Array, channels: int, taps: Taps) -> None:
    """Resize a line of pixels, as vectors if they are float32 and fit one. Both lines have four values to spare."""
    starts, lengths, weights = taps
    for x in range(np.uint64(len(starts))):
        if line.itemsize == 4 and channels <= 4:
            source = address_of(line) + 4 * channels * starts[x]
            pixel = load_float_pixel(source) * weights[x, 0]
            for tap in range(1, lengths[x]):
                pixel = pixel + load_float_pixel(source + 4 * channels * tap) * weights[x, np.uint64(tap)]
            store(address_of(out) + 4 * channels * np.int64(x), pixel)
            continue
        for channel in range(channels):
            total = 0.0
            for tap in range(lengths[x]):
                total += line[(starts[x] + tap) * channels + channel] * weights[x, tap]
            out[np.int64(x) * channels + channel] = total
