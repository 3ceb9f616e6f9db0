"""Moving and clipping boxes, keypoints and polygons, and choosing crops by them.

Each sample has a 3x3 matrix from old coordinates to new, and its new (height, width) in `sizes`.
"""

from typing import Any

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.jit import helper, with_gil
from feedline.kernels.random import integer_below, uniform

_TOLERANCE = 1e-3  # pixels by which a point on the edge may miss it
_MAX_ROUNDS = 100  # torchvision would go on for ever, unless "leave it" is among the thresholds


@with_gil
def move_boxes(boxes: Array, visible: Array, starts: Array, matrices: Array, sizes: Array) -> None:
    """Replace each box by the clipped hull of its moved corners, and multiply `visible` by the fraction kept."""
    for sample in range(len(sizes)):
        height, width = sizes[sample, 0], sizes[sample, 1]
        for index in range(starts[sample], starts[sample + 1]):
            box = boxes[index]
            left, top, right, bottom = np.inf, np.inf, -np.inf, -np.inf
            for corner in range(4):
                x, y = _transform_point(
                    matrices[sample], float(box[corner & 2]), float(box[1 + 2 * (corner & 1)])
                )
                left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
            box[0], box[2] = min(max(left, 0.0), width), min(max(right, 0.0), width)
            box[1], box[3] = min(max(top, 0.0), height), min(max(bottom, 0.0), height)
            # A degenerate warp gives NaN, which fails this test too.
            if not (box[2] - box[0] > _TOLERANCE and box[3] - box[1] > _TOLERANCE):
                visible[index] = 0
            elif min(left, top, width - right, height - bottom) < -_TOLERANCE:
                visible[index] *= (box[2] - box[0]) * (box[3] - box[1]) / ((right - left) * (bottom - top))


@with_gil
def move_keypoints(keypoints: Array, starts: Array, matrices: Array, sizes: Array) -> None:
    """Move keypoints in place. One that is unlabelled or lands outside becomes (0, 0, 0), as in COCO."""
    for sample in range(len(sizes)):
        for index in range(starts[sample], starts[sample + 1]):
            for slot in range(keypoints.shape[1]):
                point = keypoints[index, slot]
                x, y = _transform_point(matrices[sample], float(point[0]), float(point[1]))
                if point[2] > 0 and min(x, y, sizes[sample, 1] - x, sizes[sample, 0] - y) >= -_TOLERANCE:
                    point[0], point[1] = x, y
                else:
                    point[0] = point[1] = point[2] = 0


@with_gil
def move_rings(points: Array, rings: Array, starts: Array, matrices: Array, sizes: Array) -> Array:
    """Move and clip the rings of polygons, and return their new points.

    `rings` says where each ring starts in `points`, and `starts` where each sample starts in `rings`.
    Both `points` and `rings` are overwritten.
    """
    for sample in range(len(sizes)):
        for at in range(rings[starts[sample]], rings[starts[sample + 1]]):
            points[at, 0], points[at, 1] = _transform_point(matrices[sample], points[at, 0], points[at, 1])
    for side in range(4):
        points = _clip_rings(points, rings, starts, sizes, side & 1, side >> 1)
    return points


@with_gil
def invert_matrices(matrices: Array, mirrored: Array) -> None:
    """Invert each matrix in place, up to a factor, and toggle `mirrored` where it is a reflection."""
    for sample in range(len(matrices)):
        original, matrix = matrices[sample].copy(), matrices[sample]
        for row in range(3):
            for column in range(3):
                first, second = original[(column + 1) % 3], original[(column + 2) % 3]
                matrix[row, column] = (
                    first[(row + 1) % 3] * second[(row + 2) % 3]
                    - first[(row + 2) % 3] * second[(row + 1) % 3]
                )
        mirrored[sample] ^= matrix[2, 2] < 0


@with_gil
def draw_iou_crops(
    windows: Array,
    kept: Array,
    streams: Array,
    boxes: Array,
    starts: Array,
    thresholds: Array,
    limits: tuple[float, float, float, float],
    trials: int,
) -> None:
    """Draw RandomIoUCrop's windows, and mark the boxes whose centres they keep.

    `windows` must begin as the whole images, and `kept` as all true. `limits` bound the scale, then the aspect ratio.
    """
    for sample in range(len(windows)):
        window = windows[sample]
        stream = streams[sample]
        in_sample = slice(starts[sample], starts[sample + 1])
        height, width, threshold = window[2], window[3], 1.0
        for trial in range(_MAX_ROUNDS * trials if len(boxes[in_sample]) else 0):
            if trial % trials == 0:
                threshold = thresholds[integer_below(stream, 5 * trial, len(thresholds))]
            if threshold >= 1:
                break
            columns = int(width * (limits[0] + (limits[1] - limits[0]) * uniform(stream, 5 * trial + 1)))
            rows = int(height * (limits[0] + (limits[1] - limits[0]) * uniform(stream, 5 * trial + 2)))
            left = integer_below(stream, 5 * trial + 3, width - columns)
            top = integer_below(stream, 5 * trial + 4, height - rows)
            if not (columns and rows and limits[2] <= columns / rows <= limits[3]):
                continue
            best = -1.0
            for box in boxes[in_sample]:
                best = max(best, _compute_iou(box, left, top, left + columns, top + rows))
            if best >= threshold:
                window[0], window[1], window[2], window[3] = top, left, rows, columns
                for index in range(starts[sample], starts[sample + 1]):
                    kept[index] = _compute_iou(boxes[index], left, top, left + columns, top + rows) >= 0
                break


@helper
def _transform_point(matrix: Any, x: float, y: float) -> tuple[float, float]:
    depth = matrix[2, 0] * x + matrix[2, 1] * y + matrix[2, 2]
    new_x = matrix[0, 0] * x + matrix[0, 1] * y + matrix[0, 2]
    return new_x / depth, (matrix[1, 0] * x + matrix[1, 1] * y + matrix[1, 2]) / depth


@helper
def _clip_rings(points: Array, rings: Array, starts: Array, sizes: Array, axis: int, far: int) -> Array:
    """Clip rings at one side of the image, by Sutherland and Hodgman. A ring round the image becomes the image."""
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


@helper
def _compute_iou(box: Any, left: int, top: int, right: int, bottom: int) -> float:
    """Return the intersection over the union, or -1 if the box's centre is outside the window."""
    if not (left < (box[0] + box[2]) / 2 < right and top < (box[1] + box[3]) / 2 < bottom):
        return -1.0
    shared = (min(box[2], right) - max(box[0], left)) * (min(box[3], bottom) - max(box[1], top))
    return float(shared / ((box[2] - box[0]) * (box[3] - box[1]) + (right - left) * (bottom - top) - shared))
