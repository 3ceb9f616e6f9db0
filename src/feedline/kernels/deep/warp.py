"""Warps by a matrix or by a field of displacements. Places and filters are those of `kernels.pixels.warp`."""

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.deep.rounding import rounded
from feedline.kernels.jit import helper, inlined, kernel
from feedline.kernels.pixels.edits import BILINEAR, NEAREST, Kind
from feedline.kernels.pixels.warp import is_slide, tabulate


@kernel
def warp(out: Array, images: Array, fill: Array, edits: Array) -> None:
    """Each image whose edit is a warp. The others' results are not written."""
    count, tall, wide, _ = out.shape
    across, down, xs, ys = np.empty((3, wide)), np.empty((3, tall)), np.empty(wide), np.empty(wide)
    for sample in range(count):
        edit = edits[sample]
        if edit["kind"] != Kind.WARP:
            continue
        tabulate(across.reshape(-1), wide, edit, 0)
        tabulate(down.reshape(-1), tall, edit, 1)
        for y in range(tall):
            right, below, further = down[0, y], down[1, y], down[2, y]
            for x in range(wide):
                divisor = across[2, x] + further
                xs[x], ys[x] = (across[0, x] + right) / divisor, (across[1, x] + below) / divisor
            for x in range(wide if is_slide(edit) else 0):
                xs[x] = np.floor(across[0, 0] + right) + x
            _sample(out[sample, y], images[sample], xs, ys, edit["filter"], fill)


@kernel
def displace(out: Array, images: Array, fill: Array, fields: Array, filter: int) -> None:
    """`fields` says how far right and how far down each pixel's source lies: (samples, 2, height, width)."""
    count, height, width, _ = out.shape
    xs, ys = np.empty(width), np.empty(width)
    for sample in range(count):
        for y in range(height):
            for x in range(width):
                xs[x], ys[x] = x + 0.5 + fields[sample, 0, y, x], y + 0.5 + fields[sample, 1, y, x]
            _sample(out[sample, y], images[sample], xs, ys, filter, fill)


@helper
def _sample(row: Array, image: Array, xs: Array, ys: Array, filter: int, fill: Array) -> None:
    height, width, channels = image.shape
    for place in range(len(row)):
        x, y = xs[place], ys[place]
        if not (0 <= x < width and 0 <= y < height):
            for channel in range(channels):
                row[place, channel] = fill[channel]
        elif filter == NEAREST:
            for channel in range(channels):
                row[place, channel] = image[np.uint64(int(y)), np.uint64(int(x)), channel]
        elif filter == BILINEAR:
            (_, left, right, _), across = _neighbours(x, width)
            (_, top, bottom, _), down = _neighbours(y, height)
            for channel in range(channels):
                above = image[top, left, channel] * (1 - across) + image[top, right, channel] * across
                below = image[bottom, left, channel] * (1 - across) + image[bottom, right, channel] * across
                row[place, channel] = rounded(above * (1 - down) + below * down, row.dtype)
        else:
            (columns, across), (rows, down) = _neighbours(x, width), _neighbours(y, height)
            wide, tall = _cubic(across), _cubic(down)
            for channel in range(channels):
                total = 0.0
                for step in range(4):
                    line = 0.0
                    for tap in range(4):
                        line += image[rows[step], columns[tap], channel] * wide[tap]
                    total += line * tall[step]
                row[place, channel] = rounded(total, row.dtype)


@inlined
def _neighbours(place: float, length: int) -> tuple[tuple[np.uint64, ...], float]:
    """The four pixels around a place inside the image, and how far it is past the second."""
    after, last = int(place + 0.5), length - 1
    before = np.uint64(max(after - 2, 0)), np.uint64(max(after - 1, 0))
    beyond = np.uint64(min(after, last)), np.uint64(min(after + 1, last))
    return before + beyond, place + 0.5 - after


@inlined
def _cubic(past: float) -> tuple[float, ...]:
    """Keys's weights with a = -1."""
    short = 1 - past
    bend = past * short
    return -bend * short, short + bend * short, past + bend * past, -bend * past
