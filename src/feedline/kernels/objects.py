"""Moving and clipping boxes, keypoints and polygons, and choosing crops by them."""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, with_gil
from feedline.kernels.random import below, unit

_ROUNDING = 1e-3  # pixels by which a point on the edge may miss it

_MAX_ROUNDS = 100  # torchvision would go on for ever, unless "leave it" is among the thresholds


@helper
def _mapped(matrix: Any, x: float, y: float) -> tuple[float, float]:
    depth = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2]
    across = matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2]
    return across / depth, (matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2]) / depth


@with_gil
def move_boxes(boxes: Array, visible: Array, starts: Array, matrices: Array, sizes: Array) -> None:
    """Each becomes the hull of its corners. `visible` is multiplied by the share of that which is kept."""
    for sample in range(len(sizes)):
        height, width = sizes[sample, 0], sizes[sample, 1]
        for number in range(starts[sample], starts[sample + 1]):
            box = boxes[number]
            left, top, right, bottom = np.inf, np.inf, -np.inf, -np.inf
            for corner in range(4):
                x, y = _mapped(matrices[sample], float(box[corner & 2]), float(box[1 + 2 * (corner & 1)]))
                left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
            box[0], box[2] = min(max(left, 0.0), width), min(max(right, 0.0), width)
            box[1], box[3] = min(max(top, 0.0), height), min(max(bottom, 0.0), height)
            if not (
                box[2] - box[0] > _ROUNDING and box[3] - box[1] > _ROUNDING
            ):  # or NaN, if a warp was flat
                visible[number] = 0
            elif min(left, top, width - right, height - bottom) < -_ROUNDING:
                visible[number] *= (box[2] - box[0]) * (box[3] - box[1]) / ((right - left) * (bottom - top))


@with_gil
def move_keypoints(keypoints: Array, starts: Array, matrices: Array, sizes: Array) -> None:
    """One that is unlabelled or outside becomes (0, 0, 0), as in COCO."""
    for sample in range(len(sizes)):
        for number in range(starts[sample], starts[sample + 1]):
            for slot in range(keypoints.shape[1]):
                point = keypoints[number, slot]
                x, y = _mapped(matrices[sample], float(point[0]), float(point[1]))
                if point[2] > 0 and min(x, y, sizes[sample, 1] - x, sizes[sample, 0] - y) >= -_ROUNDING:
                    point[0], point[1] = x, y
                else:
                    point[0] = point[1] = point[2] = 0


@with_gil
def move_rings(points: Array, rings: Array, starts: Array, matrices: Array, sizes: Array) -> Array:
    """The new points. `points` and `rings`, where each ring starts, are overwritten. `starts` count rings."""
    for sample in range(len(sizes)):
        for at in range(rings[starts[sample]], rings[starts[sample + 1]]):
            points[at, 0], points[at, 1] = _mapped(matrices[sample], points[at, 0], points[at, 1])
    for side in range(4):
        points = _clipped(points, rings, starts, sizes, side & 1, side >> 1)
    return points


@helper
def _clipped(points: Array, rings: Array, starts: Array, sizes: Array, axis: int, far: int) -> Array:
    """Sutherland and Hodgman's step for one side. It cuts edges, so a ring round the image becomes the image."""
    out, count, first = np.empty((2 * len(points), 2), np.float64), 0, 0
    for sample in range(len(sizes)):
        limit, inward = float(far * sizes[sample, 1 - axis]), 1 - 2 * far
        for ring in range(starts[sample], starts[sample + 1]):
            stop = rings[ring + 1]
            for at in range(first, stop):
                before = at - 1 if at > first else stop - 1
                depth, earlier = (points[at, axis] - limit) * inward, (points[before, axis] - limit) * inward
                if depth * earlier < 0:
                    start, end = points[before, 1 - axis], points[at, 1 - axis]
                    out[count, axis] = limit
                    out[count, 1 - axis] = start + (end - start) * earlier / (earlier - depth)
                    count += 1
                if depth >= 0:
                    out[count, 0], out[count, 1] = points[at, 0], points[at, 1]
                    count += 1
            first, rings[ring + 1] = stop, count
    return out[:count]


@with_gil
def invert(matrices: Array, mirrored: Array) -> None:
    """In place, up to a factor, and turn over `mirrored` where one is a mirror."""
    for sample in range(len(matrices)):
        given, matrix = matrices[sample].copy(), matrices[sample]
        for row in range(3):
            for column in range(3):
                one, other = given[(column + 1) % 3], given[(column + 2) % 3]
                matrix[row, column] = (
                    one[(row + 1) % 3] * other[(row + 2) % 3] - one[(row + 2) % 3] * other[(row + 1) % 3]
                )
        mirrored[sample] ^= matrix[2, 2] < 0


@with_gil
def draw_windows(
    windows: Array,
    kept: Array,
    streams: Array,
    boxes: Array,
    starts: Array,
    thresholds: Array,
    limits: tuple[float, float, float, float],
    trials: int,
) -> None:
    """`windows` begin as the whole images, and `kept` as all true. `limits` bound the scale, then the aspect."""
    for sample in range(len(windows)):
        window, stream, own = windows[sample], streams[sample], slice(starts[sample], starts[sample + 1])
        height, width, threshold = window[2], window[3], 1.0
        for trial in range(_MAX_ROUNDS * trials if len(boxes[own]) else 0):
            if trial % trials == 0:
                threshold = thresholds[below(stream, 5 * trial, len(thresholds))]
            if threshold >= 1:
                break
            wide = int(width * (limits[0] + (limits[1] - limits[0]) * unit(stream, 5 * trial + 1)))
            tall = int(height * (limits[0] + (limits[1] - limits[0]) * unit(stream, 5 * trial + 2)))
            left, top = (
                below(stream, 5 * trial + 3, width - wide),
                below(stream, 5 * trial + 4, height - tall),
            )
            if not (wide and tall and limits[2] <= wide / tall <= limits[3]):
                continue
            best = -1.0
            for box in boxes[own]:
                best = max(best, _overlap(box, left, top, left + wide, top + tall))
            if best >= threshold:
                window[0], window[1], window[2], window[3] = top, left, tall, wide
                for number in range(starts[sample], starts[sample + 1]):
                    kept[number] = _overlap(boxes[number], left, top, left + wide, top + tall) >= 0
                break


@helper
def _overlap(box: Any, left: int, top: int, right: int, bottom: int) -> float:
    """The intersection over the union, or -1 if the box's centre is outside the window."""
    if not (left < (box[0] + box[2]) / 2 < right and top < (box[1] + box[3]) / 2 < bottom):
        return -1.0
    shared = (min(box[2], right) - max(box[0], left)) * (min(box[3], bottom) - max(box[1], top))
    return float(shared / ((box[2] - box[0]) * (box[3] - box[1]) + (right - left) * (bottom - top) - shared))
