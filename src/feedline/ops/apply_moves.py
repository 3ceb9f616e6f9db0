"""Applying moves to NHWC arrays of any dtype, without fusion. The fused stages repeat this arithmetic."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, assert_never

import numpy as np

from feedline import kernels
from feedline.batch.buffers import allocate
from feedline.batch.calls import run_kernel
from feedline.batch.copying import make_read_only, to_contiguous
from feedline.batch.lazy import require, view_batch
from feedline.core.errors import DataError, renumber_errors
from feedline.core.spec import Array, Spec
from feedline.kernels.edits import EDIT, FILTERS, NEAREST, Border, Kind
from feedline.ops.arguments import NEAREST_FILTERS, OVERSHOOTING_FILTERS, PILLOW_FILTERS, Filter
from feedline.ops.image import to_pil
from feedline.ops.moves import (
    CropMove,
    DisplaceMove,
    FlipMove,
    Move,
    PadMove,
    ResizeMove,
    SamplingMove,
    TransposeMove,
    WarpMove,
    is_edit,
    is_uniform,
)
from feedline.ops.pixel_ops import edit_batch, edit_planes, to_edit_fill

_MAX_DISPLACED = 1 << 20  # pixels whose fields are held at once
_BLENDED_BY_PILLOW = PILLOW_FILTERS.keys() - NEAREST_FILTERS


def apply_moves(images: Array, moves: Sequence[Move]) -> Array | list[Array]:
    """Apply moves to a batch. The result is a list if the images' sizes may then differ."""
    if all(map(is_uniform, moves)):
        for move in moves:
            images = _apply_move(images, move)
        return images
    results = []
    stacked = (
        None
        if np.ndim(moves[-1].height) or np.ndim(moves[-1].width)
        else allocate(
            (len(images), int(moves[-1].height), int(moves[-1].width), images.shape[3]), images.dtype
        )
    )
    for row in range(len(images)):
        with renumber_errors([row]):
            (result,) = apply_moves(images[row : row + 1], [move.take_one(row) for move in moves])
        if stacked is None:
            results.append(result)
        else:
            stacked[row] = result
    return results if stacked is None else stacked


def _apply_move(images: Array, move: Move) -> Array:
    count, height, width, channels = images.shape
    size = int(move.height), int(move.width)
    match move:
        case PadMove(top=top, left=left) if move.mode != "constant":
            borders = (0, 0), (top, size[0] - height - top), (left, size[1] - width - left), (0, 0)
            return np.pad(images, np.array(borders), move.mode)
        case PadMove(top=top, left=left):
            padded = allocate((count, *size, channels), images.dtype)
            padded[...] = np.full((size[1], channels), move.fill, images.dtype)  # a row at a time
            padded[:, top : top + height, left : left + width] = images
            return padded
        case CropMove():
            windows = np.lib.stride_tricks.sliding_window_view(images, size, axis=(1, 2))
            return np.asarray(windows[np.arange(count), move.top, move.left]).transpose(0, 2, 3, 1)
        case FlipMove():
            return _flip(images, move.chosen, move.vertical)
        case TransposeMove():
            return _transpose(images, move.chosen)
        case ResizeMove() if (
            move.filter in _BLENDED_BY_PILLOW and images.dtype == np.uint8 and channels in (1, 3)
        ):
            return np.stack([_resize_with_pillow(image, *size, move.filter) for image in images])
        case ResizeMove():
            return _resize(images, size, move.filter)
        case WarpMove():
            return _warp(images, size, move)
        case DisplaceMove():
            return _warp(images, size, move) if is_edit(move) else _displace(images, move)
    assert_never(move)


def require_blendable(spec: Spec, remedy: str) -> None:
    """Raise `DataError` for bool and 64-bit integers, which are masks and class numbers, and do not fit a float64."""
    if spec.dtype.kind == "b" or (spec.dtype.kind in "iu" and spec.dtype.itemsize == 8):
        raise DataError(f"it blends floats and integers of up to 32 bits, not {spec}. {remedy}")


def blur_images(images: Array, edits: Array) -> Array:
    """Apply a BLUR edit to each image."""
    source = _to_kernel_dtype(images, blends=True)
    require(len(edits) == len(source))
    out, weights = (
        allocate(source.shape, source.dtype),
        np.empty(0, np.promote_types(source.dtype, np.float32)),
    )
    kernels.generic.blur(out, source, edits, weights)
    return _restore_dtype(out, images.dtype, blends=True)


def make_displacements(move: DisplaceMove) -> Array:
    """Return how far right and down each pixel's source lies, as (samples, 2, height, width)."""
    count, height, width = len(move.seeds), int(move.height), int(move.width)
    fields = np.empty((count, 2, height // move.scale, width // move.scale), np.float32)
    if move.map is None:
        alpha, (sigma_x, sigma_y) = move.options[:2], move.options[2:]
        radii = int(8 * sigma_x + 1) // 2, int(8 * sigma_y + 1) // 2
        kernels.generic.fill_smooth_noise(fields, move.seeds, (sigma_x, sigma_y), radii)
        fields *= np.array(alpha, np.float32)[:, None, None] * (move.scale / 2)
    else:
        edits = np.zeros(count, EDIT)
        write_warp(edits, replace(move, filter="bilinear", fill=0))
        kernels.generic.fill_shifts(fields, edits)
        fields *= move.scale
    if move.scale > 1:
        fields = _resize(fields.reshape(-1, *fields.shape[2:], 1), (height, width), "bilinear")
    return fields.reshape(count, 2, height, width)


def write_warp(edits: Array, move: WarpMove | DisplaceMove) -> None:
    """Write a warp, or a displacement that has a `map`, into a blank edit for each sample."""
    edits["filter"], edits["fill"] = FILTERS.index(move.filter), to_edit_fill(move.fill)
    edits["border"] = _get_border(move)
    if isinstance(move, WarpMove):
        edits["kind"], edits["matrix"][:, : move.matrices.shape[1]] = move.chosen * Kind.WARP, move.matrices
    else:
        edits["kind"], edits["matrix"][:, : len(move.options)] = Kind.WARP, move.options
        edits["map"], edits["seed"] = move.map, move.seeds.view(np.int64)


def _get_border(move: SamplingMove) -> int:
    if move.mode == "constant":
        return int(Border.FADING if move.like_opencv else Border.HARD)
    return int(Border[move.mode.upper()])


def _resize(images: Array, size: tuple[int, int], filter: Filter) -> Array:
    count, height, width, channels = images.shape
    if filter in NEAREST_FILTERS:
        rows, columns = _nearest_indices(height, size[0], filter), _nearest_indices(width, size[1], filter)
        return _gather_pixels(images, np.ones(count, bool), rows * width, columns)
    source = _to_kernel_dtype(images, blends=True)
    out = allocate((count, *size, channels), source.dtype)
    index, is_float = kernels.resize.FILTERS.index(filter), source.dtype.kind == "f"
    if (
        filter in OVERSHOOTING_FILTERS
        or source.dtype == np.float32
        or (is_float and filter not in PILLOW_FILTERS)
    ):
        views, no_table = view_batch(source), np.empty((0, 0), np.promote_types(source.dtype, np.float32))
        like = np.empty(0, source.dtype)
        run_kernel(kernels.any_dtype.resize, out[:, None], views.table, like, no_table, index, rows=count)
    else:
        resized_across = np.empty((height, size[1], channels), source.dtype)
        kernels.generic.resize(out, source, resized_across, index, images.dtype == np.uint8)
    return _restore_dtype(out, images.dtype, blends=True)


def _nearest_indices(old: int, new: int, filter: Filter) -> Array:
    """Return the source index of each output pixel, rounded at each step as OpenCV or Pillow rounds."""
    if filter == "nearest-floor":
        sources = np.arange(new) * (1 / (new / old))
    else:
        sources = np.cumsum([old / new / 2, *[old / new] * (new - 1)])
    return np.minimum(sources.astype(np.int64), old - 1)


def _flip(images: Array, chosen: Array, vertical: bool) -> Array:
    rows, columns = np.arange(images.shape[1]) * images.shape[2], np.arange(images.shape[2])
    return _gather_pixels(images, chosen, *((rows[::-1], columns) if vertical else (rows, columns[::-1])))


def _transpose(images: Array, chosen: Array) -> Array:
    """Transpose the chosen images, which are square unless all or none are chosen."""
    return _gather_pixels(
        images, chosen, np.arange(images.shape[2]), np.arange(images.shape[1]) * images.shape[2]
    )


def _gather_pixels(images: Array, chosen: Array, rows: Array, columns: Array) -> Array:
    """Rearrange the chosen images: output pixel (y, x) is input pixel `rows[y] + columns[x]`."""
    (count, height, width, channels), size = images.shape, (len(rows), len(columns))
    if not chosen.any():
        return images
    if channels > 1 and (planes := images.transpose(0, 3, 1, 2)).flags.c_contiguous:
        out = _gather_pixels(planes.reshape(-1, height, width, 1), chosen.repeat(channels), rows, columns)
        return out.reshape(count, channels, *size).transpose(0, 2, 3, 1)
    require(len(chosen) == count and (size == (height, width) or chosen.all()))
    source = _to_kernel_dtype(images, blends=False)
    out, words = allocate((count, *size, source.shape[3]), source.dtype), source.shape[3]
    offsets = rows * words, (columns[:, None] * words + np.arange(words)).ravel()
    kernels.generic.gather(
        out.reshape(count, -1),
        source.reshape(count, -1),
        chosen,
        *(offset.view(np.uint64) for offset in offsets),
    )
    return _restore_dtype(out, images.dtype, blends=False)


def _warp_any_dtype(images: Array, size: tuple[int, int], edits: Array, fill: Array) -> Array:
    """Warp each image by its edit. All edits have one filter, and `fill` is one pixel."""
    blends = bool(edits[0]["filter"] != NEAREST)
    source, fill = _to_kernel_dtype(images, blends), _to_kernel_dtype(fill, blends)
    require(len(edits) == len(source) and fill.shape == source.shape[3:])
    out = allocate((len(source), *size, len(fill)), source.dtype)
    kernels.generic.warp(out, source, fill, edits)
    if (left_alone := edits["kind"] != Kind.WARP).any():
        out[left_alone] = source[left_alone]
    return _restore_dtype(out, images.dtype, blends)


def _displace_by_fields(images: Array, fields: Array, move: DisplaceMove, fill: Array) -> Array:
    blends = move.filter != "nearest"
    source, fill = _to_kernel_dtype(images, blends), _to_kernel_dtype(fill, blends)
    require(fields.shape == (len(source), 2, *source.shape[1:3]) and fill.shape == source.shape[3:])
    out = allocate(source.shape, source.dtype)
    kernels.generic.displace(out, source, fill, fields, FILTERS.index(move.filter), _get_border(move))
    return _restore_dtype(out, images.dtype, blends)


def _to_kernel_dtype(values: Array, blends: bool) -> Array:
    """Return a read-only array in a dtype that Numba computes with. Pixels that are only copied become words."""
    values = to_contiguous(values)
    if blends:
        kind, size = values.dtype.kind, values.dtype.itemsize
        values = np.ascontiguousarray(
            values, f"f{min(max(size, 4), 8)}" if kind == "f" else f"{kind}{size}"
        ).view()
    else:
        pixel = values.shape[-1] * values.dtype.itemsize
        values = values.view(f"u{min(pixel & -pixel, 8)}")
    return make_read_only(np.require(values, requirements="A"))


def _restore_dtype(out: Array, dtype: np.dtype[Any], blends: bool) -> Array:
    return out.astype(dtype, copy=False) if blends else out.view(dtype)


def _resize_with_pillow(image: Array, height: int, width: int, filter: Filter) -> Array:
    """Resize one uint8 image with Pillow, the reference for the fused resize."""

    pil_image, resample = (
        to_pil(image),
        PILLOW_FILTERS[filter],
    )
    # Two calls fix the order of the passes, which Pillow chooses by the shape since version 13.
    return np.atleast_3d(
        np.asarray(pil_image.resize((width, len(image)), resample).resize((width, height), resample))
    )


def _warp(images: Array, size: tuple[int, int], move: WarpMove | DisplaceMove) -> Array:
    count, channels = len(images), images.shape[3]
    if images.dtype == np.uint8 and channels in (1, 3):
        edits, out = np.zeros((1, count), EDIT), allocate((count, *size, channels), np.uint8)
        write_warp(edits[0], move)
        edit_batch(out, images, edits)
        return out
    edits, fill = np.zeros((channels, 1, count), EDIT), np.full(channels, move.fill, images.dtype)
    write_warp(edits[0, 0], replace(move, fill=0))
    if images.dtype != np.uint8 or move.filter == "nearest":
        return _warp_any_dtype(images, size, edits[0, 0], fill)
    edits[1:] = edits[0]  # uint8 rounds as Pillow does, however many channels it has
    edits["fill"] = fill[:, None, None, None]
    return edit_planes(images, size, list(edits))


def _displace(images: Array, move: DisplaceMove) -> Array:
    out, fill = allocate(images.shape, images.dtype), np.full(images.shape[3], move.fill, images.dtype)
    step = max(_MAX_DISPLACED // (images.shape[1] * images.shape[2]), 1)
    for rows in (slice(start, start + step) for start in range(0, len(images), step)):
        fields = make_displacements(move.take(rows))
        out[rows] = _displace_by_fields(images[rows], fields, move, fill)
    return out
