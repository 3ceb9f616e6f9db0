"""Mapping a model's predictions from delivered images back to the originals."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feedline.batch.user_values import as_array
from feedline.core.checks import require_pair
from feedline.core.spec import Array
from feedline.ops.apply_moves import apply_moves
from feedline.ops.moves import WarpMove
from feedline.ops.targets import Objects

_KINDS = "boxes", "keypoints", "masks"


def to_original(
    boxes: Any,
    matrix: Any,
    size: Any = None,
    *,
    image_size: Sequence[int] | None = None,
    flip_pairs: Sequence[tuple[int, int]] | None = None,
) -> Any:
    """Map boxes, keypoints or masks from a delivered image back to its original, as for scoring predictions.

    Args:
        boxes: An array or tensor, in the pixels of the delivered image. Its last axis tells what it holds: 4 for boxes
            as (x1, y1, x2, y2), and 2 or 3 for points as (x, y) or (x, y, score). Otherwise its last two axes are the
            height and width of a mask, of a stack of masks or of logits. It may also be a dict with any of `boxes`,
            `keypoints` and `masks`, whose other entries are kept. For a batch, give a list or array with one of these
            for each image.
        matrix: The image's 3 x 3 value from a `Matrix` column, or the batch's values.
        size: For masks, the original's (height, width), or one for each image of a batch. See
            `Matrix(size_column=...)`.
        image_size: The delivered image's (height, width), if the masks have another size, as a model's often do.
        flip_pairs: The pairs of keypoints to swap back where the image was mirrored, or () for none. A mirrored
            image's keypoints need it.

    Returns:
        NumPy arrays, arranged as they were given. A batch of masks is a list, since their sizes may differ. Boxes and
        points are float32, and a box is the smallest upright one round its four mapped corners. Masks keep their
        dtype. Floats are interpolated, others take the nearest pixel, and what the image did not show is 0.

    Notes:
        Boxes are not clipped to the original. A dict's other entries, such as `area`, are left as they are.

        Map logits before you threshold them. The matrix counts from the corner of a pixel and `cv2.warpAffine` from
        its centre, so that function would shift masks by up to half a pixel.
    """
    values, matrix = boxes, as_array(matrix).astype(np.float64)
    if matrix.shape[-2:] != (3, 3) or matrix.ndim > 3:
        raise ValueError(
            f"to_original takes one 3 x 3 matrix or a batch of them, not the shape {matrix.shape}"
        )
    sides = None if image_size is None else require_pair("image_size", as_array(image_size), least=1)
    pairs = Objects("xyxy", flip_pairs=flip_pairs).flip_pairs

    def map_one(values: Any, matrix: Array, size: Any, kind: str | None = None) -> Any:
        if isinstance(values, Mapping):
            mapped = {key: map_one(values[key], matrix, size, key) for key in _KINDS if key in values}
            return {**values, **mapped}
        array = as_array(values)
        if kind == "masks" or (not kind and array.shape[-1:] > (4,)):
            return _map_masks(array, matrix, size, sides)
        return _map_coordinates(array, matrix, pairs)

    if matrix.ndim == 2:
        return map_one(values, matrix, size)
    if isinstance(values, Mapping):
        raise TypeError("to_original takes a batch as a list of dicts, one for each image")
    sizes = [None] * len(matrix) if size is None else as_array(size).reshape(-1, 2)
    if len(values) != len(matrix) or len(sizes) not in (1, len(matrix)):
        raise ValueError(
            f"to_original has {len(matrix)} matrices, but values for {len(values)} images and {len(sizes)} sizes. "
            "For one image, give its own matrix"
        )
    results = [map_one(values[row], matrix[row], sizes[row % len(sizes)]) for row in range(len(matrix))]
    return np.stack(results) if results and hasattr(values, "shape") and values.shape[-1] <= 4 else results


def _map_coordinates(
    values: Any, matrix: Array, flip_pairs: Sequence[tuple[int, int]] | None = None
) -> Array:
    coordinates = np.asarray(values, np.float64)
    if coordinates.shape == (0,):
        return np.empty((0, 4), np.float32)
    if coordinates.shape[-1:] == (4,):
        is_inverted = (coordinates[..., 2:] < coordinates[..., :2]).any(axis=-1)
        if 2 * np.count_nonzero(is_inverted) > is_inverted.size:
            raise ValueError(
                "to_original takes boxes as (x1, y1, x2, y2) in the delivered image's pixels, but most of these end "
                "before they begin. Convert them from cxcywh or xywh first"
            )
        corners = _map_points(
            np.stack([coordinates[..., [0, 2, 2, 0]], coordinates[..., [1, 1, 3, 3]]], -1), matrix
        )
        return np.concatenate([corners.min(axis=-2), corners.max(axis=-2)], axis=-1, dtype=np.float32)
    if coordinates.shape[-1:] not in ((2,), (3,)):
        raise ValueError(
            f"to_original takes boxes of 4 numbers or points of 2 or 3, not the shape {coordinates.shape}"
        )
    if np.linalg.det(matrix) < 0 and coordinates.shape[-2:-1] > (1,):
        if flip_pairs is None:
            raise ValueError(
                "to_original: the image was mirrored, so its left keypoints are the original's right ones. "
                "Pass flip_pairs, such as [(1, 2), (3, 4)], or () if there are none"
            )
        order = np.arange(coordinates.shape[-2])
        for left, right in flip_pairs:
            order[[left, right]] = right, left
        coordinates = coordinates[..., order, :]
    points = _map_points(coordinates[..., :2], matrix)
    return np.concatenate([points, coordinates[..., 2:]], axis=-1, dtype=np.float32)


def _map_points(points: Array, matrix: Array) -> Array:
    mapped = points @ matrix[:, :2].T + matrix[:, 2]
    return np.asarray(mapped[..., :2] / mapped[..., 2:])


def _map_masks(masks: Array, matrix: Array, size: Any, image_size: Sequence[int] | None) -> Array:
    if size is None:
        raise ValueError(
            f"to_original takes the shape {masks.shape} for masks, which need the original's size. "
            "See Matrix(size_column=...)"
        )
    sides = require_pair("size", as_array(size), least=1)
    if masks.ndim < 2 or 0 in masks.shape[-2:]:
        raise ValueError(f"to_original takes masks with a height and a width, not the shape {masks.shape}")
    if image_size:
        matrix = matrix * [image_size[1] / masks.shape[-1], image_size[0] / masks.shape[-2], 1]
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
