"""Mapping a model's predictions from delivered images back to the originals."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.user_values import as_array
from feedline.core.checks import require_pair
from feedline.core.spec import Array
from feedline.ops.apply_moves import apply_moves
from feedline.ops.moves import WarpMove


def to_original(boxes: Any, matrix: Any, size: Any = None) -> Any:
    """Map boxes, keypoints or masks from a delivered image back to its original, as for scoring predictions.

    Args:
        boxes: An array or tensor, in the pixels of the delivered image. Without `size`, its last axis holds boxes as
            (x1, y1, x2, y2), or points as (x, y) or (x, y, score). With `size`, its last two axes are the height and
            width of the delivered image, as those of a mask, a stack of masks or logits are. It may also be a dict
            with any of `boxes`, `keypoints` and `masks`, whose other entries are kept. For a batch, give a list or
            array with one of these for each image.
        matrix: The image's 3 x 3 value from a `Matrix` column, or the batch's values.
        size: The original's (height, width), or one for each image of a batch. See `Matrix(size_column=...)`.

    Returns:
        NumPy arrays, arranged as they were given. A batch of masks is a list, since their sizes may differ. Boxes and
        points are float32, and a box is the smallest upright one round its four mapped corners. Masks keep their
        dtype. Floats are interpolated, others take the nearest pixel, and what the image did not show is 0.
    """
    values, matrix = boxes, as_array(matrix).astype(np.float64)
    if matrix.shape[-2:] != (3, 3) or matrix.ndim > 3:
        raise ValueError(
            f"to_original takes one 3 x 3 matrix or a batch of them, not the shape {matrix.shape}"
        )
    if matrix.ndim == 2:
        return _map_one(values, matrix, size)
    if isinstance(values, Mapping):
        raise TypeError("to_original takes a batch as a list of dicts, one for each image")
    sizes = [None] * len(matrix) if size is None else as_array(size).reshape(-1, 2)
    if len(values) != len(matrix) or len(sizes) not in (1, len(matrix)):
        raise ValueError(
            f"to_original has {len(matrix)} matrices, but values for {len(values)} images and {len(sizes)} sizes. "
            "For one image, give its own matrix"
        )
    results = [_map_one(values[row], matrix[row], sizes[row % len(sizes)]) for row in range(len(matrix))]
    return np.stack(results) if results and size is None and hasattr(values, "shape") else results


def _map_one(values: Any, matrix: Array, size: Any) -> Any:
    if not isinstance(values, Mapping):
        return _map_coordinates(values, matrix) if size is None else _map_masks(values, matrix, size)
    if "masks" in values and size is None:
        raise ValueError("to_original needs the original's size for masks. See Matrix(size_column=...)")
    mapped = {key: _map_coordinates(values[key], matrix) for key in ("boxes", "keypoints") if key in values}
    masks = {"masks": _map_masks(values["masks"], matrix, size)} if "masks" in values else {}
    return {**values, **mapped, **masks}


def _map_coordinates(values: Any, matrix: Array) -> Array:
    coordinates = as_array(values).astype(np.float64)
    if coordinates.shape == (0,):
        return np.empty((0, 4), np.float32)
    if coordinates.shape[-1:] == (4,):
        corners = _map_points(
            np.stack([coordinates[..., [0, 2, 2, 0]], coordinates[..., [1, 1, 3, 3]]], -1), matrix
        )
        return np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1, dtype=np.float32)
    if coordinates.shape[-1:] not in ((2,), (3,)):
        raise ValueError(
            f"to_original takes boxes of 4 numbers or points of 2 or 3, not the shape {coordinates.shape}. "
            "For masks, give the original's size"
        )
    points = _map_points(coordinates[..., :2], matrix)
    return np.concatenate([points, coordinates[..., 2:]], axis=-1, dtype=np.float32)


def _map_points(points: Array, matrix: Array) -> Array:
    mapped = points @ matrix[:, :2].T + matrix[:, 2]
    return np.asarray(mapped[..., :2] / mapped[..., 2:])


def _map_masks(values: Any, matrix: Array, size: Sequence[int]) -> Array:
    masks, sides = as_array(values), require_pair("size", as_array(size), least=1)
    if masks.ndim < 2 or 0 in masks.shape[-2:]:
        raise ValueError(f"to_original takes masks with a height and a width, not the shape {masks.shape}")
    planes = masks.reshape(-1, *masks.shape[-2:], 1)
    out = np.zeros((*masks.shape[:-2], *sides), masks.dtype)
    # A tile covers little of its original, so only the hull of the delivered image is resampled.
    hull = (
        _map_coordinates([0, 0, *planes.shape[2:0:-1]], matrix)
        if not matrix[2, :2].any()
        else [0, 0, *sides[::-1]]
    )
    left, top = np.floor(hull[:2]).clip(0, sides[::-1]).astype(int).tolist()
    right, bottom = np.ceil(hull[2:]).clip(0, sides[::-1]).astype(int).tolist()
    if len(planes) and right > left and bottom > top:
        inverse = np.linalg.inv(matrix) @ [[1, 0, left], [0, 1, top], [0, 0, 1]]
        entries = (inverse / inverse[2, 2]).ravel()[: 8 if matrix[2, :2].any() else 6]
        move = WarpMove(
            bottom - top,
            right - left,
            "bilinear" if masks.dtype.kind == "f" else "nearest",
            np.tile(entries, (len(planes), 1)),
            np.ones(len(planes), bool),
            keeps_size=False,
            fill=0,
        )
        warped = np.asarray(apply_moves(planes.view(np.uint8) if masks.dtype == bool else planes, [move]))
        out[..., top:bottom, left:right] = warped.reshape(*out.shape[:-2], bottom - top, right - left)
    return out
