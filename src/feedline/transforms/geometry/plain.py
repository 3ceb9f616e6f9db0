"""The plain route: making moves on NHWC arrays of any dtype. The fused one repeats its arithmetic."""

from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

import numpy as np

from feedline import kernels
from feedline.core.errors import renumbering
from feedline.core.spec import Array
from feedline.kernels.pixels.edits import EDIT, FILTERS, Kind
from feedline.steps.arguments import PILLOW_NUMBERS, Filter
from feedline.transforms import deep
from feedline.transforms.colour.program import edit_batch, edited_planes, fill_of
from feedline.transforms.geometry.frame import (
    CropMove,
    DisplaceMove,
    FlipMove,
    Move,
    PadMove,
    ResizeMove,
    TransposeMove,
    WarpMove,
    is_uniform,
)

_MOST_DISPLACED = 1 << 20  # pixels whose fields are held at once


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
            padded[...] = np.full((size[1], channels), move.fill, images.dtype)  # a row at a time
            padded[:, top : top + height, left : left + width] = images
            return padded
        case CropMove():
            windows = np.lib.stride_tricks.sliding_window_view(images, size, axis=(1, 2))
            return np.asarray(windows[np.arange(count), move.top, move.left]).transpose(0, 2, 3, 1)
        case FlipMove():
            return deep.flipped(images, move.chosen, move.vertical)
        case TransposeMove():
            return deep.transposed(images, move.chosen)
        case ResizeMove() if move.filter != "nearest" and images.dtype == np.uint8 and channels in (1, 3):
            return np.stack([_by_pillow(image, *size, move.filter) for image in images])
        case ResizeMove():
            return deep.resized(images, size, move.filter)
        case WarpMove():
            return _warped(images, size, move)
        case DisplaceMove():
            return _displaced(images, move)
    assert_never(move)


def write_warp(edits: Array, move: WarpMove) -> None:
    """Fill in a blank edit for each sample."""
    edits["kind"], edits["filter"] = move.chosen * Kind.WARP, FILTERS.index(move.filter)
    edits["fill"], edits["matrix"][:, : move.matrices.shape[1]] = fill_of(move.fill), move.matrices


def _by_pillow(image: Array, height: int, width: int, filter: Filter) -> Array:
    """So that a first look at a photo waits for no compiler."""
    from PIL import Image

    picture, number = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image), PILLOW_NUMBERS[filter]
    # Two calls fix the order of the passes, which Pillow chooses by the shape since version 13.
    return np.atleast_3d(
        np.asarray(picture.resize((width, len(image)), number).resize((width, height), number))
    )


def _warped(images: Array, size: tuple[int, int], move: WarpMove) -> Array:
    count, channels = len(images), images.shape[3]
    if images.dtype == np.uint8 and channels in (1, 3):
        edits, out = np.zeros((1, count), EDIT), np.empty((count, *size, channels), np.uint8)
        write_warp(edits[0], move)
        edit_batch(out, images, edits)
        return out
    edits, fill = np.zeros((channels, 1, count), EDIT), np.full(channels, move.fill, images.dtype)
    write_warp(edits[0, 0], replace(move, fill=0))
    if images.dtype != np.uint8 or move.filter == "nearest":
        return deep.warped(images, size, edits[0, 0], fill)
    edits[1:] = edits[0]  # uint8 rounds as Pillow does, however many channels it has
    edits["fill"] = fill[:, None, None, None]
    return edited_planes(images, size, list(edits))


def _displaced(images: Array, move: DisplaceMove) -> Array:
    out, fill = np.empty(images.shape, images.dtype), np.full(images.shape[3], move.fill, images.dtype)
    step = max(_MOST_DISPLACED // (images.shape[1] * images.shape[2]), 1)
    for rows in (slice(start, start + step) for start in range(0, len(images), step)):
        fields = displacements(replace(move, seeds=move.seeds[rows]))
        out[rows] = deep.displaced(images[rows], fields, move.filter, fill)
    return out


def displacements(move: DisplaceMove) -> Array:
    """How far right and down each pixel's source lies, as (samples, 2, height, width). They are torchvision's."""
    count, height, width = len(move.seeds), int(move.height), int(move.width)
    fields = np.empty((count, 2, height // move.scale, width // move.scale), np.float32)
    first, second = (int(8 * sigma + 1) // 2 for sigma in move.sigma)
    kernels.deep.blur.smooth_noise(fields, move.seeds, move.sigma, (first, second))
    fields *= np.array(move.alpha, np.float32)[:, None, None] * (move.scale / 2)
    if move.scale > 1:
        fields = deep.resized(fields.reshape(-1, *fields.shape[2:], 1), (height, width), "bilinear")
    return fields.reshape(count, 2, height, width)
