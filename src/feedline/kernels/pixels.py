"""The kernel behind color transforms, warps and policies: each image runs its own list of edits.

An image is copied into a tile of planes, edited there while it is in the cache, and written out once. A target
that is planes serves as the tile where it can.
"""

import math
from typing import NamedTuple

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.blocks import copy_block
from feedline.kernels.color import (
    SCRATCH_BYTES,
    blur,
    level,
    planes_at,
    recolor,
    sharpen,
)
from feedline.kernels.edits import IN_OUTPUT_KINDS, ORDERS, POLICY_WARPS, Kind
from feedline.kernels.jit import Record, helper, kernel, with_gil
from feedline.kernels.simd import address_of, bytes_at, copy_run, floats_at
from feedline.kernels.views import is_dense, of_sample
from feedline.kernels.warp import warp


class Room(NamedTuple):
    """Scratch memory. Pages that no edit touches cost nothing."""

    stride: int
    """From one plane of a tile to the next."""
    tiles: Array
    """Three tiles of bytes, then one of floats."""
    scratch: Array


@with_gil
def extent(targets: Array, views: Array) -> tuple[int, int, int]:
    """The greatest height, width and area."""
    height = width = area = 0
    for sample in range(len(views)):
        for view in (views[sample], targets[sample]):
            height, width = max(height, view["height"]), max(width, view["width"])
            area = max(area, view["height"] * view["width"])
    return height, width, area


@with_gil
def fits(targets: Array, views: Array, channels: int, edits: Array) -> bool:
    """Whether `run` can take these."""
    if not (len(targets) == len(views) == edits.shape[1] and (channels == 1 or channels == 3)):
        return False
    for sample in range(len(views)):
        view, target = views[sample], targets[sample]
        resized = view["height"] != target["height"] or view["width"] != target["width"]
        if not is_dense(target, channels) or (
            resized and (len(edits) != 1 or edits[0, sample]["kind"] != Kind.WARP)
        ):
            return False
        for step in range(len(edits)):
            radius = edits[step, sample]["radius"]
            if not (0 <= radius[0] < view["width"] and 0 <= radius[1] < view["height"]):
                return False
    return True


def room_for(height: int, width: int, area: int, channels: int) -> Room:
    """Enough for images and results that exceed none of these."""
    stride = (area + 127) & -64
    rimmed = channels * (area + 4 * height + 8 * width + 32)
    scratch = SCRATCH_BYTES + 64 * (height + width) + rimmed
    return Room(stride, np.empty(7 * channels * stride + 64, np.uint8), np.empty(scratch, np.uint8))


@kernel
def run(targets: Array, views: Array, channels: int, edits: Array, room: Room) -> None:
    """`edits` has a column for each view. `targets` are views of contiguous images, HWC or CHW.

    A target has the size of its view, unless the only edit is a warp. A view that is planes may be its own target.
    """
    first, scratch = (address_of(room.tiles) + 63) & -64, address_of(room.scratch)
    kept, sums = first + 2 * channels * room.stride, first + 3 * channels * room.stride
    for sample in range(len(views)):
        view, target = views[sample], targets[sample]
        size, out_size = (view["height"], view["width"]), (target["height"], target["width"])
        tile, stride, spare = first, room.stride, first + channels * room.stride
        if target["pixel_step"] == 1 and _only_recolour(edits, sample):
            tile, stride = target["address"], size[0] * size[1]
        if view["address"] != tile:
            _read(tile, stride, channels, view)
        for step in range(len(edits)):
            edit = edits[step, sample]
            kind = edit["kind"]
            if kind == Kind.WARP:
                warp(spare, out_size, tile, size, stride, channels, edit, scratch)
                tile, spare = spare, tile
            elif kind == Kind.BLUR or kind == Kind.SHARPNESS:
                _convolve(spare, tile, stride, channels, size, edit, scratch)
                tile, spare = spare, tile
            elif kind == Kind.PERMUTE:
                for channel in range(channels):
                    source = ORDERS[int(edit["amount"])][channel] if channels == 3 else 0
                    copy_run(spare + channel * stride, tile + source * stride, size[0] * size[1])
                tile, spare = spare, tile
            elif kind == Kind.FORK or kind == Kind.MIX or kind == Kind.JOIN:
                _mix(tile, kept, sums, channels * stride, kind, np.float32(edit["amount"]))
            elif kind != Kind.NOTHING:
                recolor(tile, stride, channels, size[0] * size[1], edit, scratch)
        if target["address"] != tile:
            _write(target, tile, stride, channels)


@helper
def _only_recolour(edits: Array, sample: int) -> bool:
    """Whether they need no second tile, and touch nothing past a plane."""
    for step in range(len(edits)):  # noqa: SIM110 (Numba has no `all`)
        if edits[step, sample]["kind"] not in IN_OUTPUT_KINDS:
            return False
    return True


@helper
def _read(tile: int, stride: int, channels: int, view: Record) -> None:
    source, height, width = view["address"], view["height"], view["width"]
    row_step, pixel_step, channel_step = view["row_step"], view["pixel_step"], view["channel_step"]
    if row_step == width * pixel_step:
        height, width = 1, height * width
    if height == 1 and channels == 3 and pixel_step == 3 and channel_step == 1:
        pixels, (reds, greens, blues) = bytes_at(source), planes_at(tile, stride)
        for at in range(width):
            reds[at], greens[at], blues[at] = pixels[3 * at], pixels[3 * at + 1], pixels[3 * at + 2]
        return
    for channel in range(channels):
        plane = tile + channel * stride
        copy_block(source + channel * channel_step, row_step, pixel_step, plane, width, height, width)


@helper
def _write(target: Record, tile: int, stride: int, channels: int) -> None:
    out, area = target["address"], target["height"] * target["width"]
    if channels == 3 and target["channel_step"] == 1:
        pixels, (reds, greens, blues) = bytes_at(out), planes_at(tile, stride)
        for at in range(area):
            pixels[3 * at], pixels[3 * at + 1], pixels[3 * at + 2] = reds[at], greens[at], blues[at]
    else:
        for channel in range(channels):
            copy_run(out + channel * area, tile + channel * stride, area)


@helper
def _convolve(
    out: int, tile: int, stride: int, channels: int, size: tuple[int, int], edit: Record, scratch: int
) -> None:
    across, down = edit["radius"]
    for channel in range(channels):
        plane, result = tile + channel * stride, out + channel * stride
        if edit["kind"] == Kind.BLUR:
            blur(result, plane, size[0], size[1], edit["amount"], across, down, scratch)
        else:
            sharpen(result, plane, size[0], size[1], np.float32(edit["amount"]))


@helper
def _mix(tile: int, kept: int, sums: int, length: int, kind: int, weight: np.float32) -> None:
    pixels, originals, totals = bytes_at(tile), bytes_at(kept), floats_at(sums)
    if kind == Kind.FORK:
        for at in range(length):
            totals[at], originals[at] = weight * np.float32(pixels[at]), pixels[at]
    elif kind == Kind.MIX:
        for at in range(length):
            totals[at], pixels[at] = totals[at] + weight * np.float32(pixels[at]), originals[at]
    else:
        for at in range(length):
            pixels[at] = level(totals[at])


@with_gil
def write(
    edits: Array, kinds: Array, amounts: Array, filters: Array, fill: Array, heights: Array, widths: Array
) -> None:
    """Fill in a blank edit for each sample. Filters and sides are one for all, or one for each."""
    for sample in range(len(edits)):
        edit, kind, amount = edits[sample], kinds[sample], amounts[sample]
        edit["kind"], edit["amount"] = kind, amount
        if kind not in POLICY_WARPS:
            continue
        edit["kind"] = Kind.WARP.value
        height, width = of_sample(heights, sample), of_sample(widths, sample)
        edit["filter"] = of_sample(filters, sample)
        for channel in range(3):
            edit["fill"][channel] = fill[channel]
        matrix = edit["matrix"]
        matrix[0] = matrix[4] = 1.0
        if kind == Kind.ROTATE:
            cos, sin = _tidy(math.cos(math.radians(amount))), _tidy(math.sin(math.radians(amount)))
            matrix[0], matrix[1], matrix[2] = cos, -sin, (sin * height - cos * width + width) / 2
            matrix[3], matrix[4], matrix[5] = sin, cos, (-sin * width - cos * height + height) / 2
        elif kind == Kind.SHEAR_X:
            matrix[1] = amount
        elif kind == Kind.SHEAR_Y:
            matrix[3] = amount
        elif kind == Kind.SHIFT_X:
            matrix[2] = amount
        elif kind == Kind.SHIFT_Y:
            matrix[5] = amount
        elif kind == Kind.SLIDE_X:
            matrix[2] = math.trunc(_tidy(amount * width))
        elif kind == Kind.SLIDE_Y:
            matrix[5] = math.trunc(_tidy(amount * height))


@helper
def _tidy(value: float) -> float:
    """Without the rounding error that would leave a whole number just short."""
    return round(value) if abs(value - round(value)) < 1e-9 else value
