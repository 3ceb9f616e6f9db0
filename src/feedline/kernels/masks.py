"""Counting and mapping the classes of masks, and converting between polygons and pixels."""

import math

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, kernel, with_gil
from feedline.kernels.simd import address_of, set_bytes

# A pixel is inside if its centre is. These lie just off it, so that no edge at a round angle meets one.
_CENTRE_X, _CENTRE_Y = 0.5 + 1.1e-6, 0.5 + 1.7e-6


@kernel
def look_up(out: Array, pixels: Array, keys: Array, classes: Array) -> int:
    """`pixels` has a column for each channel, and `keys` are sorted. The first pixel with no key, or -1."""
    last, found = -1, 0
    for place in range(len(pixels)):
        key = 0
        for channel in range(pixels.shape[1]):
            key = key << 8 | pixels[place, channel]
        if key != last:  # which is seldom, as classes come in runs
            last, found = key, int(np.searchsorted(keys, key))
            if found == len(keys) or keys[found] != key:
                return place
        out[place] = classes[found]
    return -1


@kernel
def largest_share(window: Array, ignored: int, counts: Array) -> float:
    """Of the pixels that are not `ignored`, or 1 if all are. `counts` has room for any value."""
    counts[:] = 0
    for row in window:
        for value in row:
            counts[value] += 1
    if 0 <= ignored < len(counts):
        counts[ignored] = 0
    return float(counts.max() / counts.sum()) if counts.any() else 1.0


@helper
def _first_past(place: float, centre: float, length: int) -> int:
    return min(max(math.ceil(place - centre), 0), length)


@kernel
def of_rings(points: Array, rings: Array, firsts: Array, sizes: Array) -> tuple[Array, Array]:
    """Each object has the rings from `firsts` and an image of `sizes`. A ring is filled by the even-odd rule."""
    lines, crossings, tallest = np.empty(len(points), np.int64), 0, 0
    for number in range(len(sizes)):
        tallest = max(tallest, sizes[number, 0])
        for ring in range(firsts[number], firsts[number + 1]):
            for at in range(rings[ring], rings[ring + 1]):
                lines[at] = _first_past(points[at, 1], _CENTRE_Y, sizes[number, 0])
            for at in range(rings[ring], rings[ring + 1]):
                crossings += abs(lines[at] - lines[at - 1 if at > rings[ring] else rings[ring + 1] - 1])
    runs, starts = np.empty((crossings // 2, 3), np.int32), np.empty(len(sizes) + 1, np.int64)
    xs, begins, ends = (
        np.empty(crossings, np.int64),
        np.empty(tallest + 1, np.int64),
        np.empty(tallest, np.int64),
    )
    count = starts[0] = 0
    for number in range(len(sizes)):
        for ring in range(firsts[number], firsts[number + 1]):
            own = slice(rings[ring], rings[ring + 1])
            top, bottom = _cross(xs, begins, ends, points[own], lines[own], sizes[number, 1])
            for y in range(top, bottom):
                for at in range(begins[y], ends[y], 2):
                    runs[count, 0], runs[count, 1], runs[count, 2] = y, xs[at], xs[at + 1]
                    count += xs[at] < xs[at + 1]
        starts[number + 1] = count
    return runs[:count], starts


@helper
def _cross(xs: Array, begins: Array, ends: Array, ring: Array, lines: Array, width: int) -> tuple[int, int]:
    """Put where a ring crosses each line in `xs`, sorted, from `begins` to `ends`. Returns its range of lines."""
    top, bottom = len(ends), 0
    for line in lines:
        top, bottom = min(top, line), max(bottom, line)
    for y in range(top, bottom + 1):
        begins[y] = 0
    for at in range(len(ring)):
        begins[min(lines[at - 1], lines[at])] += 1
        begins[max(lines[at - 1], lines[at])] -= 1
    edges = total = 0
    for y in range(top, bottom):
        edges += begins[y]
        begins[y] = ends[y] = total
        total += edges
    for at in range(len(ring)):
        upper, lower = (at - 1, at) if lines[at - 1] < lines[at] else (at, at - 1)
        slope = (ring[lower, 0] - ring[upper, 0]) / (ring[lower, 1] - ring[upper, 1])
        for y in range(lines[upper], lines[lower]):
            x = _first_past(ring[upper, 0] + (y + _CENTRE_Y - ring[upper, 1]) * slope, _CENTRE_X, width)
            place = ends[y]
            while place > begins[y] and xs[place - 1] > x:
                xs[place] = xs[place - 1]
                place -= 1
            xs[place] = x
            ends[y] += 1
    return top, bottom


@kernel
def of_numbers(numbers: Array) -> tuple[Array, Array]:
    """The runs of each number but 0 in one image, from the top, and the number of each."""
    count = 0
    for row in numbers:
        for x in range(len(row)):
            count += row[x] != 0 and (x == 0 or row[x] != row[x - 1])
    runs, owners, count = np.empty((count, 3), np.int32), np.empty(count, np.int64), 0
    for y, row in enumerate(numbers):
        first = 0
        for x in range(1, len(row) + 1):
            if x == len(row) or row[x] != row[first]:
                if row[first] != 0:
                    runs[count, 0], runs[count, 1], runs[count, 2], owners[count] = y, first, x, row[first]
                    count += 1
                first = x
    return runs, owners


@kernel
def of_counts(counts: Array, firsts: Array, heights: Array) -> tuple[Array, Array]:
    """From COCO's counts, from `firsts` for each object, which go down columns and begin with background."""
    runs, starts = np.empty((0, 3), np.int32), np.zeros(len(heights) + 1, np.int64)
    for writes in (False, True):
        if writes:
            runs = np.empty((starts[-1], 3), np.int32)
        count = 0
        for number, height in enumerate(heights):
            latest, reached, place = np.empty(height, np.int64), np.full(height, -1), 0
            for at in range(firsts[number], firsts[number + 1]):
                x, y = divmod(place, max(height, 1))
                place += counts[at]
                for _ in range(counts[at] if (at - firsts[number]) & 1 else 0):
                    if reached[y] != x:
                        latest[y], count = count, count + 1
                        if writes:
                            runs[latest[y], 0], runs[latest[y], 1] = y, x
                    reached[y] = x + 1
                    if writes:
                        runs[latest[y], 2] = x + 1
                    x, y = (x, y + 1) if y + 1 < height else (x + 1, 0)
            starts[number + 1] = count
    return runs, starts


@with_gil
def measure(runs: Array, starts: Array) -> tuple[Array, Array]:
    """The area of each group, and the box round it, which is all 0 if it is empty."""
    areas, boxes = np.empty(len(starts) - 1, np.int64), np.empty((len(starts) - 1, 4), np.float32)
    for number in range(len(areas)):
        area, left, top, right, bottom = 0, 2**31, 2**31, 0, 0
        for at in range(starts[number], starts[number + 1]):
            area += runs[at, 2] - runs[at, 1]
            left, right = min(left, runs[at, 1]), max(right, runs[at, 2])
            top, bottom = min(top, runs[at, 0]), max(bottom, runs[at, 0] + 1)
        areas[number], box = area, boxes[number]
        box[0], box[1], box[2], box[3] = min(left, right), min(top, bottom), right, bottom
    return areas, boxes


@kernel
def paint(out: Array, strokes: Array, runs: Array, starts: Array) -> None:
    """Clear the flat `out`, and paint groups in turn. A stroke is a group, its image's start and width, and a value."""
    set_bytes(address_of(out), 0, len(out) * out.itemsize)
    for stroke in range(len(strokes)):
        number, origin, width, value = (
            strokes[stroke, 0],
            strokes[stroke, 1],
            strokes[stroke, 2],
            strokes[stroke, 3],
        )
        for run in range(starts[number], starts[number + 1]):
            line = origin + runs[run, 0] * width
            for at in range(line + runs[run, 1], line + runs[run, 2]):
                out[np.uint64(at)] = value
