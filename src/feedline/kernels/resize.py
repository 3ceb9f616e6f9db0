"""Resizing views into uint8 planes, with Pillow's arithmetic.

Blending whole lines vectorises, and blending neighbours in a line does not. So for the pass across, a strip of
rows is transposed, blended line by line like the pass down, and transposed back.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.blocks import WIDE, copy_block, is_quick, split_rgb, transpose
from feedline.kernels.jit import Record, helper, inlined, kernel, with_gil
from feedline.kernels.simd import (
    CACHE_LINE,
    address_of,
    as_int16,
    as_uint8,
    clamp,
    copy_run,
    dot_pairs,
    ints_at,
    load_byte,
    load_int16,
    load_int32,
    loader,
    prefetch,
    shuffler,
    store,
    to_int16,
    to_int32,
    to_uint8,
)
from feedline.kernels.views import of_sample

FILTERS = ("nearest", "bilinear", "bicubic", "lanczos")
"""A filter's number is also its radius."""
_NEAREST, _BILINEAR, _BICUBIC, _LANCZOS = range(4)
FRACTION_BITS, LOW_BITS = 22, 15
_LOW = (1 << LOW_BITS) - 1

JOB = np.dtype([(field, np.int64) for field in ("height", "width", "top", "left", "tall", "wide")])
"""The size that an image is resized to, and the window of the result that is wanted."""

_STRIP = WIDE
_load_line = loader(np.uint8, _STRIP)
_load_two, _load_twins = loader(np.int16, 2), loader(np.uint16, _STRIP // 2)
_repeat = shuffler([0, 1] * (_STRIP // 2))
# Interleaving within each half of a vector is one instruction on AVX2, so pixels are summed in the order that gives.
_ORDER = [half + four + lane for four in (0, 4) for half in (0, 8) for lane in range(4)]
_paired = shuffler(lane + line for lane in _ORDER for line in (0, _STRIP // 2))
_in_order = shuffler(map(_ORDER.index, range(_STRIP // 2)))


@helper
def reach(radius: int, old: int, new: int, first: int, count: int) -> tuple[int, int]:
    """The start and length of a run of inputs that holds all those of `count` outputs from `first`."""
    scale = old / new
    support = radius * max(scale, 1.0) + 1
    start = max(int(first * scale - support), 0)
    return start, min(int((first + count) * scale + support) + 1, old) - start


@helper
def most_taps(radius: int, old: int, new: int) -> int:
    """Rounded up to pairs."""
    return 2 * math.ceil(radius * max(old / new, 1.0)) + 2


@helper
def fill_taps(taps: Array, exact: Array, radius: int, old: int, new: int, first: int, count: int) -> int:
    """For each of `count` outputs from `first`: its first input, then `most_taps` weights, the last of them 0.

    Each two weights are four int16, for `dot_pairs`: the `LOW_BITS` of both, then the rest of both.
    Returns how many weights are needed. That is 2 only if they always add up to 1, and otherwise 3 or more.
    For the nearest pixel there are only the inputs.
    """
    scale, needed = old / new, 2
    if radius == _NEAREST:
        centre = scale * 0.5
        for output in range(first + count):
            taps[np.uint64(max(output - first, 0))] = min(int(centre), old - 1)
            centre += scale  # a product would round differently
        return 1
    most = most_taps(radius, old, new)
    for output in range(count):
        start, length, total = weigh(exact, radius, old, scale, first + output)
        at = output * (1 + most)
        taps[np.uint64(at)] = start
        for tap in range(most - 2, -1, -2):
            one = fixed_point(exact[np.uint64(tap)] / total) if tap < length else 0
            other = fixed_point(exact[np.uint64(tap + 1)] / total) if tap + 1 < length else 0
            taps[np.uint64(at + 1 + tap)] = one & _LOW | (other & _LOW) << 16
            taps[np.uint64(at + 2 + tap)] = one >> LOW_BITS & 0xFFFF | other >> LOW_BITS << 16
        needed = max(needed, length, 2 if min(one, other) >= 0 and one + other == 1 << FRACTION_BITS else 3)
    return needed


@inlined
def weigh(weights: Array, radius: int, old: int, scale: float, output: int) -> tuple[int, int, float]:
    """Write one output's weights. Returns its first input, how many it has, and the weights' sum."""
    support, narrowing = radius * max(scale, 1.0), 1.0 / max(scale, 1.0)
    centre = (output + 0.5) * scale
    start = max(int(centre - support + 0.5), 0)
    length = min(int(centre + support + 0.5), old) - start
    total = 0.0
    for tap in range(length):
        weights[np.uint64(tap)] = weight = _weight(radius, (tap + start - centre + 0.5) * narrowing)
        total += weight
    return start, length, total


@inlined
def fixed_point(weight: float) -> int:
    return int(weight * (1 << FRACTION_BITS) + math.copysign(0.5, weight))


@helper
def _weight(radius: int, offset: float) -> float:
    distance = abs(offset)
    if distance >= radius:
        return 0.0
    if radius == _BILINEAR:
        return 1.0 - distance
    if radius == _BICUBIC:
        if distance < 1.0:
            return (1.5 * distance - 2.5) * distance * distance + 1
        return (((distance - 5) * distance + 8) * distance - 4) * -0.5
    near, far = distance * math.pi, distance / 3 * math.pi
    return math.sin(near) / near * (math.sin(far) / far) if distance else 1.0


class _Taps(NamedTuple):
    """What `fill_taps` wrote for one axis."""

    address: int
    stride: int
    needed: int


@helper
def _padded(length: int) -> int:
    return (length + _STRIP - 1) // _STRIP * _STRIP


@with_gil
def describe(jobs: Array, heights: Array, widths: Array, windows: Array) -> None:
    for sample in range(len(jobs)):
        job, window = jobs[sample], windows[sample]
        job["height"] = of_sample(heights, sample)
        job["width"] = of_sample(widths, sample)
        job["top"], job["left"], job["tall"], job["wide"] = window[0], window[1], window[2], window[3]


@with_gil
def narrow(needed: Array, views: Array, jobs: Array, radius: int) -> None:
    """The part of each view that its job reads."""
    for sample in range(len(jobs)):
        part, view, job = needed[sample], views[sample], jobs[sample]
        top, part["height"] = reach(radius, view["height"], job["height"], job["top"], job["tall"])
        left, part["width"] = reach(radius, view["width"], job["width"], job["left"], job["wide"])
        part["address"] = view["address"] + top * view["row_step"] + left * view["pixel_step"]
        part["row_step"], part["pixel_step"] = view["row_step"], view["pixel_step"]
        part["channel_step"], part["top"], part["left"] = view["channel_step"], 0, 0


@with_gil
def measure(views: Array, jobs: Array, radius: int, channels: int) -> tuple[int, int, int]:
    """The bytes of all results, the bytes of scratch, and the numbers in the longest list of taps."""
    results = scratch = taps = 0
    for sample in range(len(jobs)):
        view, job = views[sample], jobs[sample]
        tall = _padded(reach(radius, view["height"], job["height"], job["top"], job["tall"])[1])
        wide, step = _padded(view["width"]), _padded(job["wide"])
        results += channels * job["tall"] * step
        down, across = (
            most_taps(radius, view["height"], job["height"]),
            most_taps(radius, view["width"], job["width"]),
        )
        unweighed = _STRIP * across + down * step  # lines past the last, which are read with a weight of 0
        scratch = max(scratch, _STRIP * (4 * wide + step) + channels * tall * step + unweighed)
        taps = max(taps, job["tall"] * (1 + down), job["wide"] * (1 + across))
    return results, scratch, taps


@kernel
def resample(
    results: Array,
    out: Array,
    needed: Array,
    views: Array,
    jobs: Array,
    radius: int,
    channels: int,
    scratch: Array,
    taps: Array,
    exact: Array,
) -> None:
    """Write each job's window into `out`, and a view of it into `results`. `taps` has a row for each axis.

    Pixels come from `needed`, the parts that `narrow` gave. Only the sizes of the whole `views` are read.
    """
    target = address_of(out)
    for sample in range(len(jobs)):
        part, view, job, result = needed[sample], views[sample], jobs[sample], results[sample]
        across = _Taps(
            address_of(taps[0]),
            4 * (1 + most_taps(radius, view["width"], job["width"])),
            fill_taps(taps[0], exact, radius, view["width"], job["width"], job["left"], job["wide"]),
        )
        down = _Taps(
            address_of(taps[1]),
            4 * (1 + most_taps(radius, view["height"], job["height"])),
            fill_taps(taps[1], exact, radius, view["height"], job["height"], job["top"], job["tall"]),
        )
        top, tall = reach(radius, view["height"], job["height"], job["top"], job["tall"])
        left, wide = reach(radius, view["width"], job["width"], job["left"], job["wide"])
        step = _padded(job["wide"])
        result["address"], result["height"], result["width"] = target, job["tall"], job["wide"]
        result["row_step"], result["pixel_step"], result["channel_step"] = step, 1, job["tall"] * step
        if radius == 0:
            offsets = ints_at(across.address)
            for x in range(job["wide"]):
                offsets[x] = (offsets[x] - left) * part["pixel_step"]
            for channel in range(channels):
                source = part["address"] - top * part["row_step"] + channel * part["channel_step"]
                _pick(source, part["row_step"], target, step, offsets, ints_at(down.address), job)
                target += job["tall"] * step
            continue

        rows, strip = address_of(scratch), _STRIP * _padded(wide)
        columns, blended = rows + 3 * strip, rows + 4 * strip
        is_rgb = channels == part["pixel_step"] == 3 and part["channel_step"] == 1 and wide >= WIDE
        middle, middle_plane = blended + _STRIP * step, _padded(tall) * step
        for y in range(0, tall, _STRIP):
            corner = part["address"] + y * part["row_step"]
            count, is_last = min(tall - y, _STRIP), y + _STRIP >= tall
            after, later = needed[min(sample + is_last, len(jobs) - 1)], 0 if is_last else y + _STRIP
            if is_rgb:
                split_rgb(corner, part["row_step"], rows, _padded(wide), strip, count, wide)
            for channel in range(channels):
                source = corner + channel * part["channel_step"]
                if is_rgb:
                    transpose(rows + channel * strip, _padded(wide), columns, _STRIP, count, wide)
                else:
                    _load_columns(source, part, count, wide, rows, columns)
                ahead = _share_of(after, later, channel, channels)
                _blend_strip(columns - left * _STRIP, blended, across, job["wide"], ahead)
                transpose(
                    blended, _STRIP, middle + channel * middle_plane + y * step, step, job["wide"], count
                )
        for channel in range(channels):
            _blend(middle + channel * middle_plane - top * step, target, step, down, job["tall"])
            target += job["tall"] * step


@helper
def _pick(source: int, row_step: int, target: int, step: int, offsets: Any, rows: Any, job: Record) -> None:
    """The nearest pixels, eight to a store. A row that repeats is copied."""
    wide = job["wide"]
    for y in range(job["tall"]):
        line, row = target + y * step, source + rows[y] * row_step
        if y and rows[y] == rows[y - 1]:
            copy_run(line, line - step, wide)
            continue
        for x in range(0, wide - 7, 8):
            word = np.uint64(0)
            for place in range(8):
                word |= np.uint64(load_byte(row + offsets[x + place])) << np.uint64(8 * place)
            store(line + x, word)
        for x in range(wide - wide % 8, wide):
            store(line + x, load_byte(row + offsets[x]))


@helper
def _share_of(view: Record, y: int, channel: int, channels: int) -> tuple[int, int, int]:
    """A channel's share of the strip from row `y`: its first byte, the step between its rows, and their length."""
    across = (view["width"] - 1) * view["pixel_step"]
    first, span = view["address"] + y * view["row_step"] + min(across, 0), abs(across)
    if abs(view["channel_step"]) == 1:
        return first + channel * span // channels, view["row_step"], span // channels
    return first + channel * view["channel_step"], view["row_step"], span


@helper
def _load_columns(source: int, view: Record, count: int, wide: int, rows: int, columns: int) -> None:
    """A strip of one channel, as lines of `_STRIP` bytes: one for each column."""
    if is_quick(view["pixel_step"]):
        copy_block(source, view["row_step"], view["pixel_step"], rows, _padded(wide), count, wide)
        transpose(rows, _padded(wide), columns, _STRIP, count, wide)
    else:  # as when EXIF turns a picture on its side
        copy_block(source, view["pixel_step"], view["row_step"], columns, _STRIP, wide, count)


@helper
def _blend(source: int, target: int, step: int, taps: _Taps, lines: int) -> None:
    """Each line of the target is a weighted sum of lines of the source. All are `step` bytes long."""
    for line in range(lines):
        own = taps.address + line * taps.stride
        first = source + load_int32(own) * step
        for x in range(0, step, _STRIP):
            store(target + line * step + x, _weighed(first + x, step, own + 4, taps.needed))


@helper
def _blend_strip(source: int, target: int, taps: _Taps, lines: int, ahead: tuple[int, int, int]) -> None:
    """The same for lines of one vector, which setting up a loop would slow by half.

    Meanwhile it asks for the next strip, whose rows are too short for the processor to see them coming.
    """
    first, row_step, span = ahead
    for line in range(lines):
        prefetch(first + line % _STRIP * row_step + min(line // _STRIP * CACHE_LINE, span))
        own = taps.address + line * taps.stride
        store(
            target + line * _STRIP,
            _weighed(source + load_int32(own) * _STRIP, _STRIP, own + 4, taps.needed),
        )


@inlined
def _weighed(first: int, step: int, weights: int, count: int) -> Any:
    if count == 2:
        return _between(_load_line(first), _load_line(first + step), weights)
    even, odd = _two_weighed(first, step, weights)
    more_even, more_odd = _two_weighed(first + 2 * step, step, weights + 8)
    even, odd = even + more_even, odd + more_odd
    for tap in range(4, count, 2):
        more_even, more_odd = _two_weighed(first + tap * step, step, weights + 4 * tap)
        even, odd = even + more_even, odd + more_odd
    return as_uint8(_rounded(even) | _rounded(odd) << 8)


@inlined
def _two_weighed(first: int, step: int, weights: int) -> tuple[Any, Any]:
    """The sums for the even and the odd pixels of two lines. Multiplying in 32 bits would take twice as long."""
    pairs = _paired(_load_twins(first), _load_twins(first + step))
    return _dot(as_int16(pairs & 255), weights), _dot(as_int16(pairs >> 8), weights)


@inlined
def _dot(pairs: Any, weights: int) -> Any:
    low, high = _load_two(weights), _load_two(weights + 4)
    return dot_pairs(pairs, _repeat(low, low)) + (dot_pairs(pairs, _repeat(high, high)) << LOW_BITS)


@inlined
def _rounded(sums: Any) -> Any:
    levels = to_int16(sums + (1 << FRACTION_BITS - 1) >> FRACTION_BITS)
    return clamp(_in_order(levels, levels), 0, 255)


@inlined
def _between(one: Any, other: Any, weights: int) -> Any:
    """The same sum for two weights that add up to 1, in 16 bits. It needs only the second."""
    start = to_int16(one)
    rise = to_int16(other) - start
    fine = to_int16(to_int32(rise + rise) * to_int32((start & 0) + load_int16(weights + 2)) >> 16)
    return to_uint8(start + (rise * load_int16(weights + 6) + fine + 64 >> 7))
