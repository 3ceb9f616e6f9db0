"""The plain route: making moves on NHWC arrays of any dtype. The fused one repeats its arithmetic."""

from collections.abc import Sequence
from typing import assert_never

import numpy as np

from feedline.core.errors import renumbering
from feedline.core.spec import Array, Spec
from feedline.kernels.pixels.edits import EDIT, FILTERS, Kind
from feedline.steps.arguments import PILLOW_NUMBERS, Filter
from feedline.transforms.colour.program import edit_batch, fill_of, require_grey_or_rgb
from feedline.transforms.geometry.frame import (
    CropMove,
    FlipMove,
    Move,
    PadMove,
    ResizeMove,
    TransposeMove,
    WarpMove,
    is_uniform,
)


def moved(images: Array, moves: Sequence[Move]) -> Array | list[Array]:
    """A list if the sizes may differ."""
    if all(map(is_uniform, moves)):
        for move in moves:
            images = _moved(images, move)
        return images
    results = []
    for row in range(len(images)):
        with renumbering([row]):
            results.append(moved(images[row : row + 1], [move.of_sample(row) for move in moves])[0])
    return np.stack(results) if np.ndim(moves[-1].height) == np.ndim(moves[-1].width) == 0 else results


def _moved(images: Array, move: Move) -> Array:
    count, height, width, channels = images.shape
    size = int(move.height), int(move.width)
    match move:
        case PadMove(top=top, left=left) if move.mode != "constant":
            borders = (0, 0), (top, size[0] - height - top), (left, size[1] - width - left), (0, 0)
            return np.pad(images, np.array(borders), move.mode)
        case PadMove(top=top, left=left):
            padded = np.empty((count, *size, channels), images.dtype)
            padded[...] = move.fill
            padded[:, top : top + height, left : left + width] = images
            return padded
        case CropMove():
            windows = np.lib.stride_tricks.sliding_window_view(images, size, axis=(1, 2))
            return np.asarray(windows[np.arange(count), move.top, move.left]).transpose(0, 2, 3, 1)
        case FlipMove():
            return _where(move.chosen, np.flip(images, 2 - move.vertical), images)
        case TransposeMove():
            return _where(move.chosen, images.swapaxes(1, 2), images)
        case ResizeMove():
            return np.stack([_resized(image, *size, move.filter) for image in images], dtype=images.dtype)
        case WarpMove():
            require_grey_or_rgb(Spec(images.dtype, (*size, channels)), floats=True)
            edits, out = np.zeros((1, count), EDIT), np.empty((count, *size, channels), images.dtype)
            write_warp(edits[0], move)
            edit_batch(out, images, edits)
            return out
    assert_never(move)


def _where(chosen: Array, changed: Array, images: Array) -> Array:
    if chosen.all() or not chosen.any():
        return changed if chosen[0] else images
    return np.where(chosen[:, None, None, None], changed, images)


def write_warp(edits: Array, move: WarpMove) -> None:
    """Fill in a blank edit for each sample."""
    edits["kind"], edits["filter"] = move.chosen * Kind.WARP, FILTERS.index(move.filter)
    edits["fill"], edits["matrix"][:, : move.matrices.shape[1]] = fill_of(move.fill), move.matrices


def _resized(image: Array, height: int, width: int, interpolation: Filter) -> Array:
    from PIL import Image

    def resize(plane: Array, height: int, width: int) -> Array:
        # Two calls fix the order of the passes, which Pillow chooses by the shape since version 13.
        number = PILLOW_NUMBERS[interpolation]
        return np.asarray(
            Image.fromarray(plane).resize((width, len(plane)), number).resize((width, height), number)
        )

    if interpolation == "nearest":  # choosing rows and columns serves every dtype
        rows, columns = (
            resize(np.arange(old, dtype=np.int32)[None], 1, new)[0]
            for old, new in zip(image.shape, (height, width), strict=False)
        )
        return np.asarray(image[rows[:, None], columns])
    if image.dtype == np.uint8 and image.shape[2] == 3:
        return resize(image, height, width)
    planes = np.moveaxis(image if image.dtype == np.uint8 else image.astype(np.float32), 2, 0)
    return np.stack([resize(plane, height, width) for plane in planes], axis=2)
