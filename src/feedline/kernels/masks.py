"""Counting and mapping the classes of masks, and converting between polygons, runs and pixels.

A run is (y, first x, last x + 1). The `*_to_runs` kernels return the runs of all masks, and their `starts`.
"""

import math

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, kernel, with_gil
from feedline.kernels.simd import address_of, memset

# A pixel is inside if its centre is. These lie just off it, so that no edge at a round angle meets one.
_CENTRE_X, _CENTRE_Y = 0.5 + 1.1e-6, 0.5 + 1.7e-6


@kernel
def map_to_classes(out: Array, pixels: Array, keys: Array, classes: Array) -> int:
    """Write each pixel's class, and return the first pixel whose value is not in `keys`, or -1.

    `pixels` has a column for each channel, and a key packs them a byte each. `keys` are sorted.
    """
    last_key, key_index = -1, 0
    for index in range(len(pixels)):
        key = 0
        for channel in range(pixels.shape[1]):
            key = key << 8 | pixels[index, channel]
        if key != last_key:  # which is seldom, as classes come in runs
            last_key, key_index = key, int(np.searchsorted(keys, key))
            if key_index == len(keys) or keys[key_index] != key:
                return index
        out[index] = classes[key_index]
    return -1


@kernel
def measure_largest_class(window: Array, ignored: int, counts: Array) -> float:
    """Return the commonest class's share of the pixels that are not `ignored`, or 1 if all are.

    `counts` is scratch, with an element for every possible value.
    """
    counts[:] = 0
    for row in window:
        for value in row:
            counts[value] += 1
    if 0 <= ignored < len(counts):
        counts[ignored] = 0
    return float(counts.max() / counts.sum()) if counts.any() else 1.0


@kernel
def rings_to_runs(points: Array, rings: Array, firsts: Array, sizes: Array) -> tuple[Array, Array]:
    """Rasterise polygons by the even-odd rule. `firsts` has each object's first ring, and `sizes` its image's size."""
    lines, crossings, tallest = np.empty(len(points), np.int64), 0, 0
    for mask in range(len(sizes)):
        tallest = max(tallest, sizes[mask, 0])
        for ring in range(firsts[mask], firsts[mask + 1]):
            for at in range(rings[ring], rings[ring + 1]):
                lines[at] = _find_next_pixel(points[at, 1], _CENTRE_Y, sizes[mask, 0])
            for at in range(rings[ring], rings[ring + 1]):
                crossings += abs(lines[at] - lines[at - 1 if at > rings[ring] else rings[ring + 1] - 1])
    runs, starts = np.empty((crossings // 2, 3), np.int32), np.empty(len(sizes) + 1, np.int64)
    xs = np.empty(crossings, np.int64)
    begins, ends = np.empty(tallest + 1, np.int64), np.empty(tallest, np.int64)
    count = starts[0] = 0
    for mask in range(len(sizes)):
        for ring in range(firsts[mask], firsts[mask + 1]):
            in_ring = slice(rings[ring], rings[ring + 1])
            top, bottom = _find_crossings(xs, begins, ends, points[in_ring], lines[in_ring], sizes[mask, 1])
            for y in range(top, bottom):
                for at in range(begins[y], ends[y], 2):
                    runs[count, 0], runs[count, 1], runs[count, 2] = y, xs[at], xs[at + 1]
                    count += xs[at] < xs[at + 1]
        starts[mask + 1] = count
    return runs[:count], starts


@kernel
def rle_to_runs(counts: Array, firsts: Array, heights: Array) -> tuple[Array, Array]:
    """Convert COCO's RLE counts, which go down columns and begin with background. `firsts` has each object's first."""
    runs, starts = np.empty((0, 3), np.int32), np.zeros(len(heights) + 1, np.int64)
    for writes in (False, True):
        if writes:
            runs = np.empty((starts[-1], 3), np.int32)
        count = 0
        for mask, height in enumerate(heights):
            latest, reached, index = np.empty(height, np.int64), np.full(height, -1), 0
            for at in range(firsts[mask], firsts[mask + 1]):
                x, y = divmod(index, max(height, 1))
                index += counts[at]
                for _ in range(counts[at] if (at - firsts[mask]) & 1 else 0):
                    if reached[y] != x:
                        latest[y], count = count, count + 1
                        if writes:
                            runs[latest[y], 0], runs[latest[y], 1] = y, x
                    reached[y] = x + 1
                    if writes:
                        runs[latest[y], 2] = x + 1
                    x, y = (x, y + 1) if y + 1 < height else (x + 1, 0)
            starts[mask + 1] = count
    return runs, starts


@kernel
def find_runs(image: Array) -> tuple[Array, Array]:
    """Return the runs of equal nonzero values in one image, from the top, and the value of each."""
    count = 0
    for row in image:
        for x in range(len(row)):
            count += row[x] != 0 and (x == 0 or row[x] != row[x - 1])
    runs, values, count = np.empty((count, 3), np.int32), np.empty(count, np.int64), 0
    for y, row in enumerate(image):
        first = 0
        for x in range(1, len(row) + 1):
            if x == len(row) or row[x] != row[first]:
                if row[first] != 0:
                    runs[count, 0], runs[count, 1], runs[count, 2], values[count] = y, first, x, row[first]
                    count += 1
                first = x
    return runs, values


@with_gil
def measure_runs(runs: Array, starts: Array) -> tuple[Array, Array]:
    """Return the area of each mask, and the box round it, which is all 0 for an empty mask."""
    areas, boxes = np.empty(len(starts) - 1, np.int64), np.empty((len(starts) - 1, 4), np.float32)
    for mask in range(len(areas)):
        area, left, top, right, bottom = 0, 2**31, 2**31, 0, 0
        for at in range(starts[mask], starts[mask + 1]):
            area += runs[at, 2] - runs[at, 1]
            left, right = min(left, runs[at, 1]), max(right, runs[at, 2])
            top, bottom = min(top, runs[at, 0]), max(bottom, runs[at, 0] + 1)
        areas[mask], box = area, boxes[mask]
        box[0], box[1], box[2], box[3] = min(left, right), min(top, bottom), right, bottom
    return areas, boxes


@kernel
def paint_runs(out: Array, strokes: Array, runs: Array, starts: Array) -> None:
    """Clear the flat `out`, and paint masks in order. A stroke is a mask, its image's start and width, and a value."""
    memset(address_of(out), 0, len(out) * out.itemsize)
    for stroke in range(len(strokes)):
        mask, origin = strokes[stroke, 0], strokes[stroke, 1]
        width, value = strokes[stroke, 2], strokes[stroke, 3]
        for run in range(starts[mask], starts[mask + 1]):
            line = origin + runs[run, 0] * width
            for at in range(line + runs[run, 1], line + runs[run, 2]):
                out[np.uint64(at)] = value


@helper
def _find_next_pixel(position: float, center: float, length: int) -> int:
    """Return the first pixel whose centre is at or past a coordinate, from 0 to `length`."""
    return min(max(math.ceil(position - center), 0), length)


@helper
def _find_crossings(
    xs: Array, begins: Array, ends: Array, ring: Array, lines: Array, width: int
) -> tuple[int, int]:
    """Write where a ring crosses each row y, sorted, into `xs[begins[y] : ends[y]]`, and return its range of rows.

    `lines` has the next row of pixel centres for each point of the ring.
    """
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
            x = _find_next_pixel(ring[upper, 0] + (y + _CENTRE_Y - ring[upper, 1]) * slope, _CENTRE_X, width)
            index = ends[y]
            while index > begins[y] and xs[index - 1] > x:
                xs[index] = xs[index - 1]
                index -= 1
            xs[index] = x
            ends[y] += 1
    return top, bottom
