"""The formats of boxes. Inside feedline they are always corners in pixels."""

import numpy as np

from feedline.core.spec import Array, BoxFormat


def as_corners(boxes: Array, box_format: BoxFormat) -> Array:
    if box_format == "xyxy":
        return boxes
    anchors, sides = boxes[:, :2], boxes[:, 2:]
    first = anchors if box_format == "xywh" else anchors - sides / 2
    return np.hstack([first, first + sides])


def in_format(corners: Array, box_format: BoxFormat) -> Array:
    if box_format == "xyxy":
        return corners
    first, last = corners[:, :2], corners[:, 2:]
    return np.hstack([first if box_format == "xywh" else (first + last) / 2, last - first])
