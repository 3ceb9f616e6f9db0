"""Moving and blurring NHWC batches of any dtype and channels, through `kernels.deep`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline import kernels
from feedline.batch.views import require
from feedline.core.errors import DataError
from feedline.core.spec import Array, Spec
from feedline.kernels.pixels.edits import FILTERS, NEAREST, Kind
from feedline.steps.arguments import Filter


def require_blendable(spec: Spec, remedy: str) -> None:
    """bool and 64-bit integers are masks and class numbers, and a float64 cannot hold all of the latter."""
    if spec.dtype.kind == "b" or (spec.dtype.kind in "iu" and spec.dtype.itemsize == 8):
        raise DataError(f"it blends floats and integers of up to 32 bits, not {spec}. {remedy}")


def resized(images: Array, size: tuple[int, int], filter: Filter) -> Array:
    count, height, width, channels = images.shape
    if filter == "nearest":
        return _gathered(
            images, np.ones(count, bool), _nearest(height, size[0]) * width, _nearest(width, size[1])
        )
    source = _for_kernels(images, blends=True)
    out, middle = (
        np.empty((count, *size, channels), source.dtype),
        np.empty((height, size[1], channels), source.dtype),
    )
    radius = kernels.geometry.taps.FILTERS.index(filter)
    kernels.deep.resize.resize(out, source, middle, radius, images.dtype == np.uint8)
    return _restored(out, images.dtype, blends=True)


def _nearest(old: int, new: int) -> Array:
    """By repeated sums, as in Pillow: a product would round differently."""
    steps = np.full(new, old / new)
    steps[0] /= 2
    return np.minimum(steps.cumsum().astype(np.int64), old - 1)


def flipped(images: Array, chosen: Array, vertical: bool) -> Array:
    rows, columns = np.arange(images.shape[1]) * images.shape[2], np.arange(images.shape[2])
    return _gathered(images, chosen, *((rows[::-1], columns) if vertical else (rows, columns[::-1])))


def transposed(images: Array, chosen: Array) -> Array:
    """They are square, unless all or none are chosen."""
    return _gathered(images, chosen, np.arange(images.shape[2]), np.arange(images.shape[1]) * images.shape[2])


def _gathered(images: Array, chosen: Array, rows: Array, columns: Array) -> Array:
    """Each pixel of a chosen result is the one whose number is the sum of its row's and its column's."""
    (count, height, width, channels), size = images.shape, (len(rows), len(columns))
    if not chosen.any():
        return images
    if channels > 1 and (planes := images.transpose(0, 3, 1, 2)).flags.c_contiguous:
        out = _gathered(planes.reshape(-1, height, width, 1), chosen.repeat(channels), rows, columns)
        return out.reshape(count, channels, *size).transpose(0, 2, 3, 1)
    require(len(chosen) == count and (size == (height, width) or chosen.all()))
    source = _for_kernels(images, blends=False)
    out, words = np.empty((count, *size, source.shape[3]), source.dtype), source.shape[3]
    offsets = rows * words, (columns[:, None] * words + np.arange(words)).ravel()
    kernels.deep.gather.gather(
        out.reshape(count, -1), source.reshape(count, -1), chosen, *(each.view(np.uint64) for each in offsets)
    )
    return _restored(out, images.dtype, blends=False)


def warped(images: Array, size: tuple[int, int], edits: Array, fill: Array) -> Array:
    """`edits` has one for each image, all with one filter. `fill` is a pixel."""
    blends = bool(edits[0]["filter"] != NEAREST)
    source, fill = _for_kernels(images, blends), _for_kernels(fill, blends)
    require(len(edits) == len(source) and fill.shape == source.shape[3:])
    out = np.empty((len(source), *size, len(fill)), source.dtype)
    kernels.deep.warp.warp(out, source, fill, edits)
    if (left_alone := edits["kind"] != Kind.WARP).any():
        out[left_alone] = source[left_alone]
    return _restored(out, images.dtype, blends)


def displaced(images: Array, fields: Array, filter: Filter, fill: Array) -> Array:
    blends = filter != "nearest"
    source, fill = _for_kernels(images, blends), _for_kernels(fill, blends)
    require(fields.shape == (len(source), 2, *source.shape[1:3]) and fill.shape == source.shape[3:])
    out = np.empty(source.shape, source.dtype)
    kernels.deep.warp.displace(out, source, fill, fields, FILTERS.index(filter))
    return _restored(out, images.dtype, blends)


def blurred(images: Array, sigmas: Array, radii: Sequence[int]) -> Array:
    """`radii` are across, then down."""
    source = _for_kernels(images, blends=True)
    require(len(sigmas) == len(source))
    out = np.empty(source.shape, source.dtype)
    across, down = (np.empty(radius + 1, np.promote_types(source.dtype, np.float32)) for radius in radii)
    kernels.deep.blur.blur(out, source, sigmas.copy(), across, down)
    return _restored(out, images.dtype, blends=True)


def _for_kernels(values: Array, blends: bool) -> Array:
    """In a dtype that Numba computes with. What is only copied is seen as whole pixels' worth of words.

    Numba would compile a kernel again for an array that is read-only, so that is what all are.
    """
    if blends:
        kind, size = values.dtype.kind, values.dtype.itemsize
        values = np.ascontiguousarray(
            values, f"f{min(max(size, 4), 8)}" if kind == "f" else f"{kind}{size}"
        ).view()
    else:
        pixel = values.shape[-1] * values.dtype.itemsize
        values = np.ascontiguousarray(values).view(f"u{min(pixel & -pixel, 8)}")
    values = np.require(values, requirements="A")
    values.flags.writeable = False
    return values


def _restored(out: Array, dtype: np.dtype[Any], blends: bool) -> Array:
    return out.astype(dtype, copy=False) if blends else out.view(dtype)
