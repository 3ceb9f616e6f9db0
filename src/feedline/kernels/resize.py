"""Resizing views into uint8 planes, with Pillow's arithmetic and its filters or OpenCV's.

Blending whole lines vectorises, and blending neighbours in a line does not. So for the horizontal pass, a strip of
rows is transposed, blended line by line as in the vertical pass, and transposed back. A tap is one input of a
filter, with its weight.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.blocks import BLOCK_HEIGHT, BLOCK_WIDTH, can_vectorize, copy_block, split_rgb, transpose
from feedline.kernels.jit import Record, by_rows, helper, inlined, with_gil
from feedline.kernels.simd import (
    CACHE_LINE,
    address_of,
    as_int16,
    clamp,
    dot_pairs,
    ints_at,
    load_byte,
    load_int16,
    load_int32,
    make_loader,
    make_shuffler,
    memcpy,
    prefetch,
    store,
    to_int16,
    to_int32,
    to_uint8,
)
from feedline.kernels.views import broadcast_item

FILTERS = (
    *("nearest", "nearest-floor"),
    *("bilinear", "bicubic", "lanczos", "box"),  # Pillow's, which widen when they shrink an image
    *("plain-bilinear", "plain-bicubic", "plain-lanczos", "area"),  # OpenCV's
)
_NEAREST, _FLOOR, _BILINEAR, _BICUBIC, _LANCZOS, _BOX, _PLAIN_BILINEAR, _PLAIN_BICUBIC, _PLAIN_LANCZOS = (
    range(9)
)
_AREA, _TWO_TAP_AREA = 9, 10
_RADII = 0.0, 0.0, 1.0, 2.0, 3.0, 0.5, 1.0, 2.0, 4.0, 0.5, 0.5
FRACTION_BITS, _LOW_BITS = 22, 15
_LOW_MASK, _HALF = (1 << _LOW_BITS) - 1, 1 << FRACTION_BITS - 1 - _LOW_BITS

JOB = np.dtype([(field, np.int64) for field in ("height", "width", "top", "left", "rows", "columns")])
"""The size that an image is resized to, and the window of the result that is wanted."""

ROW_MULTIPLE = _STRIP = BLOCK_WIDTH  # rows in a strip, and so bytes in a vector
_load_line = make_loader(np.uint8, _STRIP)
_load_two_weights, _load_line_as_uint16 = make_loader(np.int16, 2), make_loader(np.uint16, _STRIP // 2)
_repeat = make_shuffler([0, 1] * (_STRIP // 2))
# Interleaving within each half of a vector is one instruction on AVX2, so pixels are summed in the order that gives.
_ORDER = [half + four + lane for four in (0, 4) for half in (0, 8) for lane in range(4)]
_pair_lines = make_shuffler(lane + line for lane in _ORDER for line in (0, _STRIP // 2))
_join_high_halves = make_shuffler(
    2 * _ORDER.index(lane) + 1 + side for lane in range(_STRIP // 2) for side in (0, _STRIP)
)


class _Taps(NamedTuple):
    """The table that `_fill_taps` wrote for one axis, the bytes in each entry, and how many weights are needed."""

    address: int
    stride: int
    needed: int


@with_gil
def fill_jobs(jobs: Array, heights: Array, widths: Array, windows: Array) -> None:
    """Fill in a job for each image, from the size that it is resized to and the window that is wanted."""
    for sample in range(len(jobs)):
        job, window = jobs[sample], windows[sample]
        job["height"] = broadcast_item(heights, sample)
        job["width"] = broadcast_item(widths, sample)
        job["top"], job["left"], job["rows"], job["columns"] = window[0], window[1], window[2], window[3]


@with_gil
def narrow_to_inputs(needed: Array, views: Array, jobs: Array, filter: int) -> None:
    """Write into `needed` the part of each view that its job reads."""
    for sample in range(len(jobs)):
        part, view, job = needed[sample], views[sample], jobs[sample]
        top, part["height"] = _find_inputs(filter, view["height"], job["height"], job["top"], job["rows"])
        left, part["width"] = _find_inputs(filter, view["width"], job["width"], job["left"], job["columns"])
        part["address"] = view["address"] + top * view["row_step"] + left * view["pixel_step"]
        part["row_step"], part["pixel_step"] = view["row_step"], view["pixel_step"]
        part["channel_step"], part["top"], part["left"] = view["channel_step"], 0, 0


@with_gil
def measure_scratch(views: Array, jobs: Array, filter: int, channels: int) -> tuple[int, int]:
    """Return the sizes that `resample` needs: the bytes of `scratch`, and the length of a row of `taps`."""
    scratch = taps = 0
    for sample in range(len(jobs)):
        view, job = views[sample], jobs[sample]
        rows = _round_up(_find_inputs(filter, view["height"], job["height"], job["top"], job["rows"])[1])
        columns, step = _round_up(view["width"]), _round_up(job["columns"])
        y_taps = count_max_taps(filter, view["height"], job["height"])
        x_taps = count_max_taps(filter, view["width"], job["width"])
        overrun = _STRIP * x_taps + y_taps * step  # lines past the last, which are read with a weight of 0
        scratch = max(scratch, _STRIP * (4 * columns + step) + channels * rows * step + overrun)
        taps = max(taps, job["rows"] * (1 + y_taps), job["columns"] * (1 + x_taps))
    return scratch, taps


@by_rows
def resample(
    start: int,
    stop: int,
    results: Array,
    needed: Array,
    views: Array,
    jobs: Array,
    asked: int,
    channels: int,
    scratch: Array,
    taps: Array,
    exact: Array,
) -> None:
    """Resize each job's window into `results`, which are planes whose rows take a multiple of `ROW_MULTIPLE` bytes.

    `taps` has a row for each axis.
    Pixels come from `needed`, the parts that `narrow_to_inputs` gave. Only the sizes of the whole `views` are read.
    """
    for sample in range(start, stop):
        part, view, job, target = needed[sample], views[sample], jobs[sample], results[sample]["address"]
        filter = choose_filter(asked, view["height"], view["width"], job["height"], job["width"])
        x_taps = _Taps(
            address_of(taps[0]),
            4 * (1 + count_max_taps(filter, view["width"], job["width"])),
            _fill_taps(taps[0], exact, filter, view["width"], job["width"], job["left"], job["columns"]),
        )
        y_taps = _Taps(
            address_of(taps[1]),
            4 * (1 + count_max_taps(filter, view["height"], job["height"])),
            _fill_taps(taps[1], exact, filter, view["height"], job["height"], job["top"], job["rows"]),
        )
        top, height = _find_inputs(filter, view["height"], job["height"], job["top"], job["rows"])
        left, width = _find_inputs(filter, view["width"], job["width"], job["left"], job["columns"])
        step = _round_up(job["columns"])
        if filter <= _FLOOR:
            offsets = ints_at(x_taps.address)
            for x in range(job["columns"]):
                offsets[x] = (offsets[x] - left) * part["pixel_step"]
            for channel in range(channels):
                source = part["address"] - top * part["row_step"] + channel * part["channel_step"]
                _resize_nearest(source, part["row_step"], target, step, offsets, ints_at(y_taps.address), job)
                target += job["rows"] * step
            continue

        rows, strip = address_of(scratch), _STRIP * _round_up(width)
        columns, blended = rows + 3 * strip, rows + 4 * strip
        is_rgb = channels == part["pixel_step"] == 3 and part["channel_step"] == 1 and width >= BLOCK_WIDTH
        middle, middle_plane = blended + _STRIP * step, _round_up(height) * step
        for y in range(0, height, _STRIP):
            corner = part["address"] + y * part["row_step"]
            count, is_last = min(height - y, _STRIP), y + _STRIP >= height
            next_part, next_y = needed[min(sample + is_last, len(jobs) - 1)], 0 if is_last else y + _STRIP
            if is_rgb:
                split_rgb(corner, part["row_step"], rows, _round_up(width), strip, count, width)
            for channel in range(channels):
                source = corner + channel * part["channel_step"]
                if is_rgb:
                    transpose(rows + channel * strip, _round_up(width), columns, _STRIP, count, width)
                else:
                    _load_columns(source, part, count, width, rows, columns)
                ahead = _plan_prefetch(next_part, next_y, channel, channels)
                _blend_strip(columns - left * _STRIP, blended, x_taps, job["columns"], ahead)
                transpose(
                    blended, _STRIP, middle + channel * middle_plane + y * step, step, job["columns"], count
                )
        for channel in range(channels):
            _blend_lines(middle + channel * middle_plane - top * step, target, step, y_taps, job["rows"])
            target += job["rows"] * step


@inlined
def choose_filter(filter: int, height: int, width: int, out_height: int, out_width: int) -> int:
    """Return the filter for one image. OpenCV averages whole areas only if neither side grows."""
    return _TWO_TAP_AREA if filter == _AREA and (out_height > height or out_width > width) else filter


@helper
def _find_inputs(filter: int, in_size: int, out_size: int, first: int, count: int) -> tuple[int, int]:
    """Return the start and length of a range of inputs that holds all those of `count` outputs from `first`."""
    scale = in_size / out_size
    support = _compute_support(filter, scale) + 1
    start = max(int(first * scale - support), 0)
    return start, min(int((first + count) * scale + support) + 1, in_size) - start


@helper
def count_max_taps(filter: int, in_size: int, out_size: int) -> int:
    """Return the most taps that an output may have, rounded up to a whole number of pairs."""
    return 2 * math.ceil(_compute_support(filter, in_size / out_size)) + 2


@helper
def _fill_taps(
    taps: Array, exact: Array, filter: int, in_size: int, out_size: int, first: int, count: int
) -> int:
    """Write the first input and `count_max_taps` weights, the last of them 0, for `count` outputs from `first`.

    Each two weights are four int16, for `dot_pairs`: the `_LOW_BITS` of both, then the rest of both.
    Returns how many weights are needed. That is 2 only if they always add up to 1, and otherwise 3 or more.
    For the nearest pixel, only the inputs are written.
    """
    scale, needed = in_size / out_size, 2
    if filter <= _FLOOR:
        center, step = scale * 0.5, 1 / (out_size / in_size)
        for output in range(first + count):
            source = center if filter == _NEAREST else output * step
            taps[np.uint64(max(output - first, 0))] = min(int(source), in_size - 1)
            center += scale  # a product would round differently
        return 1
    max_taps = count_max_taps(filter, in_size, out_size)
    for output in range(count):
        start, length, total = fill_weights(exact, filter, in_size, scale, first + output)
        total = total or 1.0  # rounding can leave a box with no input
        at = output * (1 + max_taps)
        taps[np.uint64(at)] = start
        for tap in range(max_taps - 2, -1, -2):
            even = to_fixed_point(exact[np.uint64(tap)] / total) if tap < length else 0
            odd = to_fixed_point(exact[np.uint64(tap + 1)] / total) if tap + 1 < length else 0
            taps[np.uint64(at + 1 + tap)] = even & _LOW_MASK | (odd & _LOW_MASK) << 16
            taps[np.uint64(at + 2 + tap)] = even >> _LOW_BITS & 0xFFFF | odd >> _LOW_BITS << 16
        needed = max(needed, length, 2 if min(even, odd) >= 0 and even + odd == 1 << FRACTION_BITS else 3)
    return needed


@inlined
def fill_weights(
    weights: Array, filter: int, in_size: int, scale: float, output: int
) -> tuple[int, int, float]:
    """Write one output's weights, and return its first input, how many inputs it has, and the weights' sum."""
    if filter >= _AREA:
        return _fill_area_weights(weights, filter, in_size, scale, output)
    if filter >= _PLAIN_BILINEAR:
        return _fill_plain_weights(weights, filter, in_size, (output + 0.5) * scale - 0.5)
    support, narrowing = _compute_support(filter, scale), 1.0 / max(scale, 1.0)
    center = (output + 0.5) * scale
    start = max(int(center - support + 0.5), 0)
    length = min(int(center + support + 0.5), in_size) - start
    total = 0.0
    for tap in range(length):
        weights[np.uint64(tap)] = weight = _evaluate_filter(filter, (tap + start - center + 0.5) * narrowing)
        total += weight
    return start, length, total


@helper
def _fill_plain_weights(weights: Array, filter: int, in_size: int, center: float) -> tuple[int, int, float]:
    """Do as `fill_weights` does, for a filter of fixed width. Taps beyond the image read the pixel at its edge."""
    count = 2 * int(_RADII[filter])
    first = math.floor(center) + 1 - count // 2
    start, last, total = max(first, 0), min(first + count, in_size) - 1, 0.0
    for tap in range(last + 1 - start):
        weights[tap] = 0.0
    for source in range(first, first + count):
        weight = _evaluate_filter(filter, source - center)
        weights[min(max(source, start), last) - start] += weight
        total += weight
    return start, last + 1 - start, total


@helper
def _fill_area_weights(
    weights: Array, filter: int, in_size: int, scale: float, output: int
) -> tuple[int, int, float]:
    """Do as `fill_weights` does, weighing each input by how much of it the output covers."""
    low, high = output * scale, min((output + 1) * scale, in_size)
    start = min(int(low), in_size - 1)
    if filter == _TWO_TAP_AREA and scale > 1:
        weights[1] = max(output + 1 - (start + 1) * (1 / scale), 0.0) % 1 if start + 1 < in_size else 0.0
        weights[0] = 1 - weights[1]
        return start, min(2, in_size - start), 1.0
    length = math.ceil(high) - start
    for tap in range(length):
        weights[tap] = min(high, start + tap + 1) - max(low, start + tap)
    return start, length, high - low


@inlined
def to_fixed_point(weight: float) -> int:
    return int(weight * (1 << FRACTION_BITS) + math.copysign(0.5, weight))


@inlined
def _compute_support(filter: int, scale: float) -> float:
    """Return how far from an output's centre its inputs may lie, in input pixels."""
    return _RADII[filter] * (1.0 if _PLAIN_BILINEAR <= filter <= _PLAIN_LANCZOS else max(scale, 1.0))


@inlined
def _evaluate_filter(filter: int, offset: float) -> float:
    if filter == _BOX:
        return 1.0 if -0.5 < offset <= 0.5 else 0.0
    distance = abs(offset)
    if distance >= _RADII[filter]:
        return 0.0
    if filter in (_BILINEAR, _PLAIN_BILINEAR):
        return 1.0 - distance
    if filter in (_BICUBIC, _PLAIN_BICUBIC):
        a = -0.5 if filter == _BICUBIC else -0.75
        if distance < 1.0:
            return ((a + 2) * distance - (a + 3)) * distance * distance + 1
        return (((distance - 5) * distance + 8) * distance - 4) * a
    near, far = distance * math.pi, distance / _RADII[filter] * math.pi
    return math.sin(near) / near * (math.sin(far) / far) if distance else 1.0


@helper
def _round_up(length: int) -> int:
    return (length + _STRIP - 1) // _STRIP * _STRIP


@helper
def _resize_nearest(
    source: int, row_step: int, target: int, step: int, offsets: Any, rows: Any, job: Record
) -> None:
    """Copy the nearest pixels, eight to a store. A row that repeats is copied whole."""
    width = job["columns"]
    for y in range(job["rows"]):
        line, row = target + y * step, source + rows[y] * row_step
        if y and rows[y] == rows[y - 1]:
            memcpy(line, line - step, width)
            continue
        for x in range(0, width - 7, 8):
            word = np.uint64(0)
            for index in range(8):
                word |= np.uint64(load_byte(row + offsets[x + index])) << np.uint64(8 * index)
            store(line + x, word)
        for x in range(width - width % 8, width):
            store(line + x, load_byte(row + offsets[x]))


@helper
def _plan_prefetch(view: Record, y: int, channel: int, channels: int) -> tuple[int, int, int]:
    """Return a channel's share of the strip at row `y`: its first byte, the step between rows, and their length."""
    across = (view["width"] - 1) * view["pixel_step"]
    first, span = view["address"] + y * view["row_step"] + min(across, 0), abs(across)
    if abs(view["channel_step"]) == 1:
        return first + channel * span // channels, view["row_step"], span // channels
    return first + channel * view["channel_step"], view["row_step"], span


@helper
def _load_columns(source: int, view: Record, count: int, width: int, rows: int, columns: int) -> None:
    """Transpose a strip of one channel into lines of `_STRIP` bytes, one for each column."""
    is_direct = view["pixel_step"] == 1 and width >= BLOCK_WIDTH and count >= BLOCK_HEIGHT
    if can_vectorize(view["pixel_step"]) and not is_direct:
        copy_block(source, view["row_step"], view["pixel_step"], rows, _round_up(width), count, width)
        transpose(rows, _round_up(width), columns, _STRIP, count, width)
    else:  # a plane is transposed where it lies, and one that EXIF turns on its side needs only a copy
        copy_block(source, view["pixel_step"], view["row_step"], columns, _STRIP, width, count)


@helper
def _blend_lines(source: int, target: int, step: int, taps: _Taps, lines: int) -> None:
    """Make each line of the target a weighted sum of lines of the source. All lines are `step` bytes long."""
    for line in range(lines):
        entry = taps.address + line * taps.stride
        first = source + load_int32(entry) * step
        for x in range(0, step, _STRIP):
            store(target + line * step + x, _sum_lines(first + x, step, entry + 4, taps.needed))


@helper
def _blend_strip(source: int, target: int, taps: _Taps, lines: int, ahead: tuple[int, int, int]) -> None:
    """Do as `_blend_lines` does, for lines of one vector, which setting up a loop would slow by half.

    Meanwhile it prefetches the next strip, whose rows are too short for the processor to see them coming.
    """
    first, row_step, span = ahead
    entry = taps.address
    for start in range(0, lines, _STRIP):
        upcoming = first + min(start // _STRIP * CACHE_LINE, span)
        for line in range(start, min(start + _STRIP, lines)):
            prefetch(upcoming)
            store(
                target + line * _STRIP,
                _sum_lines(source + load_int32(entry) * _STRIP, _STRIP, entry + 4, taps.needed),
            )
            entry, upcoming = entry + taps.stride, upcoming + row_step


@inlined
def _sum_lines(first: int, step: int, weights: int, count: int) -> Any:
    """Return the weighted sum of `count` lines, for one vector of pixels."""
    if count == 2:
        return _interpolate(_load_line(first), _load_line(first + step), weights)
    even, odd = _pair_up(first, step)
    more_even, more_odd = _pair_up(first + 2 * step, step)
    even, odd = _dot(even, more_even, weights), _dot(odd, more_odd, weights)
    for tap in range(4, count, 2):
        more_even, more_odd = _pair_up(first + tap * step, step)
        low, high = _load_weights(weights + 4 * tap), _load_weights(weights + 4 * tap + 4)
        even = even + (dot_pairs(more_even, high) << _LOW_BITS) + dot_pairs(more_even, low)
        odd = odd + (dot_pairs(more_odd, high) << _LOW_BITS) + dot_pairs(more_odd, low)
    return to_uint8(clamp(_join_high_halves(as_int16(even), as_int16(odd)) >> FRACTION_BITS - 16, 0, 255))


@inlined
def _pair_up(first: int, step: int) -> tuple[Any, Any]:
    """Return the even and the odd pixels of two lines, in pairs of int16. In 32 bits sums would take twice as long."""
    pairs = _pair_lines(_load_line_as_uint16(first), _load_line_as_uint16(first + step))
    return as_int16(pairs & 255), as_int16(pairs >> 8)


@inlined
def _dot(pairs: Any, more_pairs: Any, weights: int) -> Any:
    """Return the weighted sum of four lines, plus a half for rounding."""
    high = dot_pairs(pairs, _load_weights(weights + 4)) + _HALF
    high = high + dot_pairs(more_pairs, _load_weights(weights + 12))
    low = (high << _LOW_BITS) + dot_pairs(pairs, _load_weights(weights))
    return low + dot_pairs(more_pairs, _load_weights(weights + 8))


@inlined
def _load_weights(address: int) -> Any:
    two = _load_two_weights(address)
    return _repeat(two, two)


@inlined
def _interpolate(first: Any, second: Any, weights: int) -> Any:
    """Return the weighted sum of two lines whose weights add up to 1, in 16 bits. It needs only the second weight."""
    start = to_int16(first)
    rise = to_int16(second) - start
    fine = to_int16(to_int32(rise + rise) * to_int32((start & 0) + load_int16(weights + 2)) >> 16)
    return to_uint8(start + (rise * load_int16(weights + 6) + fine + 64 >> 7))
