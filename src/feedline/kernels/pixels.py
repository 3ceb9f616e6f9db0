"""The kernel behind colour transforms, warps and policies: each image runs its own list of edits.

An image is copied into a tile (one plane for each channel), edited there while it is in the CPU's cache, and
written out once. A CHW target serves as the tile itself, where the edits allow.
"""

import math
from typing import NamedTuple

import numpy as np

from feedline.core.spec import Array
from feedline.kernels.blocks import copy_block
from feedline.kernels.color import SCRATCH_BYTES, blur, clip_to_byte, get_blend, planes_at, recolor, sharpen
from feedline.kernels.edits import CHANNEL_ORDERS, IN_OUTPUT_KINDS, POLICY_WARPS, Kind
from feedline.kernels.extras import is_extra, run_edit
from feedline.kernels.jit import Record, by_rows_with_alloc, helper, with_gil
from feedline.kernels.maps import is_plain_warp
from feedline.kernels.simd import CACHE_LINE, address_of, bytes_at, floats_at, memcpy, prefetch
from feedline.kernels.views import broadcast_item, is_contiguous
from feedline.kernels.warp import SCRATCH_PER_LINE, warp


class Scratch(NamedTuple):
    """The working memory of `run`. Pages that no edit touches cost nothing."""

    stride: int
    """The bytes from one plane of a tile to the next."""
    tiles: Array
    """Three tiles of bytes, then one of floats."""
    temporary: Array
    """The tables and padded copies that single edits need."""


@by_rows_with_alloc
def run(
    start: int, stop: int, targets: Array, views: Array, channels: int, edits: Array, memory: Scratch
) -> None:
    """Apply column n of `edits` to `views[n]`, and write the result to `targets[n]`, a contiguous HWC or CHW image.

    A target has the size of its view, unless the only edit is a warp. A planar view may be its own target.
    """
    _run(start, stop, targets, views, channels, edits, memory, None)


@by_rows_with_alloc
def extended_run(
    start: int, stop: int, targets: Array, views: Array, channels: int, edits: Array, memory: Scratch
) -> None:
    """Do as `run` does, also for edits that `needs_extras`. Only pipelines that have those wait for it to compile."""
    _run(start, stop, targets, views, channels, edits, memory, True)


@with_gil
def needs_extras(edits: Array) -> bool:
    for step in range(len(edits)):
        for edit in edits[step]:
            if is_extra(edit) or (edit["kind"] == Kind.WARP and not is_plain_warp(edit)):
                return True
    return False


@helper
def _run(
    start: int,
    stop: int,
    targets: Array,
    views: Array,
    channels: int,
    edits: Array,
    memory: Scratch,
    extras: bool | None,
) -> None:
    """Numba drops the branches for `extras` if that is None."""
    first_tile, scratch = (address_of(memory.tiles) + 63) & -64, address_of(memory.temporary)
    original, sums = first_tile + 2 * channels * memory.stride, first_tile + 3 * channels * memory.stride
    for sample in range(start, stop):
        view, target = views[sample], targets[sample]
        size, out_size = (view["height"], view["width"]), (target["height"], target["width"])
        tile, stride, spare = first_tile, memory.stride, first_tile + channels * memory.stride
        if target["pixel_step"] == 1 and _can_edit_in_output(edits, sample):
            tile, stride = target["address"], size[0] * size[1]
        if view["address"] != tile:
            _load_tile(tile, stride, channels, view)
        for step in range(len(edits)):
            edit = edits[step, sample]
            kind = edit["kind"]
            for line in range(0, edits.itemsize, CACHE_LINE):
                prefetch(address_of(edits[step]) + (sample + 1) * edits.itemsize + line)
            if kind == Kind.WARP:
                warp(spare, out_size, tile, size, stride, channels, edit, scratch, extras)
                tile, spare = spare, tile
            elif extras is not None and is_extra(edit):
                if run_edit(spare, tile, stride, channels, size, edit, scratch):
                    tile, spare = spare, tile
            elif kind == Kind.BLUR or kind == Kind.SHARPNESS:
                _convolve(spare, tile, stride, channels, size, edit, scratch)
                tile, spare = spare, tile
            elif kind == Kind.PERMUTE:
                for channel in range(channels):
                    source = CHANNEL_ORDERS[int(edit["amount"])][channel] if channels == 3 else 0
                    memcpy(spare + channel * stride, tile + source * stride, size[0] * size[1])
                tile, spare = spare, tile
            elif kind == Kind.FORK or kind == Kind.MIX or kind == Kind.JOIN:
                _mix(tile, original, sums, channels * stride, kind, np.float32(edit["amount"]))
            elif kind != Kind.NOTHING:
                recolor(tile, stride, channels, size[0] * size[1], edit, scratch)
        if target["address"] != tile:
            _store_tile(target, tile, stride, channels)


@with_gil
def can_run(targets: Array, views: Array, channels: int, edits: Array) -> bool:
    """Return whether these arguments are safe to pass to `run`."""
    if not (len(targets) == len(views) == edits.shape[1] and (channels == 1 or channels == 3)):
        return False
    for sample in range(len(views)):
        view, target = views[sample], targets[sample]
        resized = view["height"] != target["height"] or view["width"] != target["width"]
        if not is_contiguous(target, channels) or (
            resized and (len(edits) != 1 or edits[0, sample]["kind"] != Kind.WARP)
        ):
            return False
        for step in range(len(edits)):
            edit = edits[step, sample]
            radius = edit["radius"]
            if edit["kind"] == Kind.BLUR and not (
                0 <= radius[0] < view["width"] and 0 <= radius[1] < view["height"]
            ):
                return False
    return True


@with_gil
def measure_largest(targets: Array, views: Array) -> tuple[int, int, int]:
    """Return the greatest height, width and area among the inputs and the targets."""
    height = width = area = 0
    for sample in range(len(views)):
        for view in (views[sample], targets[sample]):
            height, width = max(height, view["height"]), max(width, view["width"])
            area = max(area, view["height"] * view["width"])
    return height, width, area


def allocate_scratch(height: int, width: int, area: int, channels: int) -> Scratch:
    """Allocate the working memory for images that exceed none of these sizes."""
    stride = (area + 127) & -64
    padded = 4 * (2 * area + 8 * (height + width) + 128)
    temporary = SCRATCH_BYTES + SCRATCH_PER_LINE * (height + width) + padded
    return Scratch(stride, np.empty(7 * channels * stride + 64, np.uint8), np.empty(temporary, np.uint8))


@with_gil
def write_policy_edits(
    edits: Array, kinds: Array, amounts: Array, filters: Array, fill: Array, heights: Array, widths: Array
) -> None:
    """Fill in a blank edit for each sample, turning the `POLICY_WARPS` into matrices.

    `filters`, `heights` and `widths` each hold one value for all samples, or one for each.
    """
    for sample in range(len(edits)):
        edit, kind, amount = edits[sample], kinds[sample], amounts[sample]
        edit["kind"], edit["amount"] = kind, amount
        if kind not in POLICY_WARPS:
            continue
        edit["kind"] = Kind.WARP.value
        height, width = broadcast_item(heights, sample), broadcast_item(widths, sample)
        edit["filter"] = broadcast_item(filters, sample)
        for channel in range(3):
            edit["fill"][channel] = fill[channel]
        matrix = edit["matrix"]
        matrix[0] = matrix[4] = 1.0
        if kind == Kind.ROTATE:
            cos = _snap_to_integer(math.cos(math.radians(amount)))
            sin = _snap_to_integer(math.sin(math.radians(amount)))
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
            matrix[2] = math.trunc(_snap_to_integer(amount * width))
        elif kind == Kind.SLIDE_Y:
            matrix[5] = math.trunc(_snap_to_integer(amount * height))


@helper
def _can_edit_in_output(edits: Array, sample: int) -> bool:
    for step in range(len(edits)):  # noqa: SIM110 (Numba has no `all`)
        if edits[step, sample]["kind"] not in IN_OUTPUT_KINDS:
            return False
    return True


@helper
def _load_tile(tile: int, stride: int, channels: int, view: Record) -> None:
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
def _store_tile(target: Record, tile: int, stride: int, channels: int) -> None:
    out, area = target["address"], target["height"] * target["width"]
    if channels == 3 and target["channel_step"] == 1:
        pixels, (reds, greens, blues) = bytes_at(out), planes_at(tile, stride)
        for at in range(area):
            pixels[3 * at], pixels[3 * at + 1], pixels[3 * at + 2] = reds[at], greens[at], blues[at]
    else:
        for channel in range(channels):
            memcpy(out + channel * area, tile + channel * stride, area)


@helper
def _convolve(
    out: int, tile: int, stride: int, channels: int, size: tuple[int, int], edit: Record, scratch: int
) -> None:
    """Blur or sharpen a tile into `out`."""
    x_radius, y_radius = edit["radius"]
    for channel in range(channels):
        plane, result = tile + channel * stride, out + channel * stride
        if edit["kind"] == Kind.BLUR:
            blur(result, plane, size[0], size[1], edit["amount"], x_radius, y_radius, scratch)
        else:
            sharpen(result, plane, size[0], size[1], get_blend(edit))


@helper
def _mix(tile: int, original: int, sums: int, length: int, kind: int, weight: np.float32) -> None:
    """Do one step of AugMix's weighted sum: FORK, MIX or JOIN."""
    pixels, originals, totals = bytes_at(tile), bytes_at(original), floats_at(sums)
    if kind == Kind.FORK:
        for at in range(length):
            totals[at], originals[at] = weight * np.float32(pixels[at]), pixels[at]
    elif kind == Kind.MIX:
        for at in range(length):
            totals[at], pixels[at] = totals[at] + weight * np.float32(pixels[at]), originals[at]
    else:
        for at in range(length):
            pixels[at] = clip_to_byte(totals[at])


@helper
def _snap_to_integer(value: float) -> float:
    """Remove the rounding error that would leave a value just short of a whole number."""
    return round(value) if abs(value - round(value)) < 1e-9 else value
